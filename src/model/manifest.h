#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "index/expr.h"
#include "support/dtype.h"

// The JSON in a model's file. docs/reference/model-file.md gives the format.

namespace fusile::model {

constexpr int kModelVersion = 2;

/// A size that each call gives anew.
struct OpenSize {
  int64_t least;
  int64_t most;
  int64_t example;
};

/// `times * sizes[size] + plus`, or just `plus` if `size` is -1.
struct Extent {
  int size;
  int64_t times;
  int64_t plus;
};

struct Input {
  std::string name;
  DType dtype;
  std::vector<Extent> sizes;
  std::vector<int> order;  ///< of its dimensions in the memory that kernels read, outermost first
  bool is_written;
  std::optional<Extent> value;  ///< if it is an integer that stands for a size
};

struct Output {
  std::string name;
  DType dtype;
  std::vector<int64_t> sizes;  ///< -1 where it varies
};

/// Where one of the graph's inputs comes from.
struct Operand {
  enum class Kind : uint8_t { Unused, Input, Weight, State, Seeds };
  Kind kind = Kind::Unused;
  int64_t number = 0;  ///< among those of its kind, or how many seeds
};

/// A program for one target: what runs on each call, and what first lays weights out for it, if anything must. In the
/// manifest those are the names of members, and elsewhere their bytes.
struct Kernels {
  std::string program;
  std::string hoisted = {};
  std::vector<int> hoisted_operands = {};
  int first_hoisted = 0;  ///< the operand that the first result of `hoisted` is
};

/// One of the named programs.
struct Entry {
  std::string name;
  std::string graph;
  std::map<std::string, Kernels> kernels;  ///< by target
  std::vector<OpenSize> sizes;
  std::vector<Input> inputs;
  std::vector<Operand> operands;
  std::vector<Output> outputs;
  /// After its outputs, the graph gives a bool for each. The call fails with the message if that is false.
  std::vector<std::string> checks;
};

struct Buffer {
  int64_t bytes;
  int64_t weight;  ///< that it starts as, or -1 for zeros
};

struct Manifest {
  std::vector<std::string> weights;  ///< their names among the safetensors
  std::vector<Buffer> state;
  std::vector<Entry> programs;
  Device::Kind device = Device::Kind::Cpu;
};

/// Throws Error unless it is whole, and each number that refers to something is in range.
Manifest parse_manifest(std::string_view json);

/// The elements of each tensor in a safetensors file, by its name. Throws Error.
std::map<std::string, std::string_view> parse_safetensors(std::string_view file);

}  // namespace fusile::model
