#pragma once

#include <memory>
#include <vector>

#include "codegen/compiled_program.h"
#include "frontend/torch/host/observing_host.h"
#include "frontend/torch/host/python_call.h"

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

  /// A result in the memory of an argument or of an earlier result, which must share that one's version counter.
  struct Alias {
    size_t result;
    size_t source;  ///< counted through the arguments, then the results
    bool is_same;   ///< it is that very tensor
  };
  /// A tensor among the arguments that a call refuses if it overlaps another, and one of the two is written.
  struct Guarded {
    size_t input;
    bool is_written;
  };

  std::vector<Kind> inputs;                           ///< the arguments, then the constants
  std::vector<std::optional<Device>> tensor_devices;  ///< of those that are strided tensors, of any dtype
  std::vector<nb::object> constants;
  int size_count = 0;
  std::vector<Binding> bindings;
  std::vector<Kind> outputs;
  std::vector<Alias> aliases;
  std::vector<Guarded> guarded;
  /// Nothing has checked that the arguments are as they were traced. A hook may unpack a saved tensor in any layout.
  bool takes_saved_tensors = false;
  std::vector<LateCopy> late_copies;
  ArgumentTree results;  ///< its operands are the outputs
};

/// A call's inputs overlap, and it has done nothing.
class OverlapError : public Error {
 public:
  using Error::Error;
};

class Replayer;

/// A program as Python calls it.
class Function {
 public:
  Function(Signature signature, std::unique_ptr<const CompiledProgram> program);

  /// Empties `arguments`, so that each can be freed after its last use. What `hoist` gave comes last among them.
  nb::object call(nb::list arguments) const;
  /// The same, and calls `inspect(step, probe, tensor)` for each probe. Returns the results, and the seconds of each
  /// step.
  nb::tuple call_observed(nb::list arguments, nb::handle inspect) const;
  /// Computes what depends on invariant inputs alone, from a call's arguments.
  std::vector<nb::object> hoist(const nb::list& arguments) const;
  /// The positions of the arguments that `hoist` reads, each with whether calls read it too.
  std::map<size_t, bool> weights() const;
  /// From now on calls are replayed as CUDA graphs. Or else it says why they cannot be.
  std::optional<std::string> replay_calls(bool is_backward);

  const CompiledProgram& program() const { return *program_; }

 private:
  std::vector<nb::object> with_constants(const nb::list& arguments) const;
  nb::object run(nb::list arguments, Observation* observation) const;
  std::vector<nb::object> run_program(std::vector<nb::object> objects, std::vector<Handle> inputs,
                                      std::span<int64_t> sizes, Observation* observation) const;
  void conform_saved(std::span<nb::object> objects, std::span<Handle> inputs, std::span<const int64_t> sizes) const;
  void refuse_overlap(std::span<const nb::object> objects, std::span<const Handle> inputs) const;
  nb::object with_shared_versions(nb::handle results, std::span<const nb::object> viewed_inputs) const;
  std::vector<int64_t> read_sizes(std::span<const nb::object> objects, std::span<const Handle> inputs) const;

  Signature signature_;
  size_t argument_count_;  ///< without what is hoisted
  std::vector<Kind> hoisted_kinds_;
  std::vector<int> donors_;
  std::unique_ptr<const CompiledProgram> program_;
  std::shared_ptr<Replayer> replayer_;
};

}  // namespace fusile::torch
