#pragma once

#include <memory>
#include <vector>

#include "runtime/program.h"
#include "torch/observing_host.h"
#include "torch/python_call.h"

namespace fusile::torch {

/// How Python's arguments become a program's inputs and sizes, and its outputs Python's results.
struct Signature {
  /// Where a symbolic size is read from.
  struct Binding {
    enum class Source : uint8_t { Value, Size, Stride, Offset };
    int size;
    size_t input;
    Source source;
    size_t dim;
  };
  /// A mutation that no kernel can make, such as that of a complex tensor. PyTorch makes it after the program has run.
  struct LateCopy {
    size_t input;
    size_t output;
  };

  std::vector<Kind> inputs;  ///< the arguments, then the constants
  std::vector<nb::object> constants;
  int size_count = 0;
  std::vector<Binding> bindings;
  std::vector<Kind> outputs;
  /// Outputs that may come out as the very tensor that an earlier one is, though autograd must tell them apart.
  std::vector<size_t> twins;
  std::vector<LateCopy> late_copies;
  Template results;  ///< its operands are the outputs
};

/// A program as Python calls it.
class Function {
 public:
  Function(Signature signature, Graph graph, std::unique_ptr<const Program> program)
      : signature_(std::move(signature)), graph_(std::move(graph)), program_(std::move(program)) {}

  /// Empties `arguments`, so that each can be freed after its last use.
  nb::object call(nb::list arguments) const;
  /// The same, and calls `inspect(step, probe, tensor)` for each probe. Returns the results, and the seconds of each
  /// step.
  nb::tuple call_observed(nb::list arguments, nb::handle inspect) const;
  const Program& program() const { return *program_; }

 private:
  nb::object run(nb::list arguments, Observation* observation) const;
  std::vector<int64_t> read_sizes(std::span<const nb::object> objects, std::span<const Handle> inputs) const;

  Signature signature_;
  Graph graph_;  ///< for a reproduction, since variants are compiled during calls
  std::unique_ptr<const Program> program_;
};

}  // namespace fusile::torch
