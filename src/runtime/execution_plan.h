#pragma once

#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "index/numbers.h"
#include "runtime/host.h"

namespace fusile {

using StorageId = int;

/// A plan with all that can be decided before a call decided: where each storage comes from, when it is freed, and
/// every number that does not depend on a symbolic size.
struct ExecutionPlan {
  /// A Place, as the tensor that a library call or the caller sees.
  struct Tensor {
    StorageId storage = -1;
    DType dtype = DType::Opaque;
    Numbers numbers;  ///< the sizes, the strides, and the offset in bytes
    /// It is the very tensor that holds the storage, so it needs no view.
    bool whole = false;

    /// Its geometry, which may lie in `room`, and its offset in bytes.
    std::pair<Geometry, int64_t> locate(std::span<const int64_t> sizes, std::vector<int64_t>& room) const {
      const std::span<const int64_t> values = numbers.get(sizes, room);
      const size_t rank = values.size() / 2;
      return {{dtype, values.first(rank), values.subspan(rank, rank)}, values.back()};
    }
  };

  struct Memory {
    enum class Source : uint8_t {
      Given,   ///< by the caller or by a library call
      Host,    ///< allocated as `holder`
      Pooled,  ///< a CPU temporary, or anything whose place the host has planned
    };
    Source source = Source::Given;
    Device device;
    Expr elements;  ///< of the dtype of `holder`
    Tensor holder;
    bool used_by_kernels = false;
    bool written = false;
    bool viewed = false;       ///< as a tensor that is not `whole`
    bool is_constant = false;  ///< an input that no step writes
    int donor = -1;            ///< the position of an input whose memory it takes over, if the host gives that up
  };

  struct Launch {
    int kernel;
    std::vector<StorageId> buffers;
    Numbers byte_offsets;
    Numbers sizes;
    std::string name;  ///< for profilers
  };

  struct Call {
    std::string name;
    std::shared_ptr<const LibraryCall> callee;
    LibraryCall::Traits traits;
    std::vector<Tensor> operands;
    std::vector<std::pair<int, Tensor>> results;  ///< those that are used, with their positions
  };

  struct Step {
    std::variant<Launch, Call> work;
    std::vector<StorageId> allocates = {};            ///< before the work
    std::vector<StorageId> frees = {};                ///< after it
    std::vector<RuntimeAssert> asserts = {};          ///< of the sizes that it binds
    std::vector<std::pair<int, Tensor>> probes = {};  ///< what it has written, by the numbers of the signature
    /// Before `frees`: a storage among those, and the one of the next step that takes its memory over.
    std::vector<std::pair<StorageId, StorageId>> recycled = {};
  };

  std::vector<Memory> storages;
  std::vector<StorageId> inputs;       ///< by position; -1 if nothing reads it
  std::vector<RuntimeAssert> asserts;  ///< of the sizes that are known from the start
  /// Inputs that the program writes, and those that it only reads. Nothing keeps a caller from passing overlapping
  /// ones.
  std::vector<StorageId> mutated_inputs;
  std::vector<StorageId> read_inputs;
  std::vector<Step> steps;
  /// Storages of outputs that no step touches, such as empty ones.
  std::vector<StorageId> allocates_last;
  std::vector<Tensor> outputs;

  bool reads(size_t input) const { return input < inputs.size() && inputs[input] >= 0; }
};

}  // namespace fusile
