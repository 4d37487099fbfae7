#pragma once

#include "frontend/torch/function.h"

namespace fusile::torch {

/// One CUDA graph of a call, with the memory that it reads its inputs from and leaves its results in.
class Recording {
 public:
  /// Reads the inputs at `copied` from buffers of its own, and the others at the addresses that they have now.
  Recording(const Program& program, const Signature& signature, Device device, std::vector<nb::object> arguments,
            std::span<const size_t> copied, std::vector<int64_t> sizes);

  /// Whether the results of the last replay are gone. If so, the current stream waits for those that read them.
  bool claim() const { return nb::cast<bool>(lease_.attr("renew")()); }
  /// Returns the outputs. `tensors` are the `arguments` that are tensors, by position.
  std::vector<nb::object> replay(std::span<const nb::object> arguments, std::span<const RawTensor> tensors,
                                 std::span<const Handle> inputs, std::vector<int64_t>& sizes) const;

 private:
  struct Output {
    enum class Source : uint8_t { Constant, Input, Copied, Lent } source;
    nb::object recorded = {};
    size_t input = 0;
  };

  const ExecutionPlan& plan_;
  std::shared_ptr<std::vector<int64_t>> sizes_;  ///< with those that the run computes
  std::map<size_t, Handle> buffers_;
  nb::object launch_;
  std::vector<Output> outputs_;
  nb::object lease_;
};

/// From the tensor's first element to its last.
int64_t elements_spanned(const Footprint& tensor);

}  // namespace fusile::torch
