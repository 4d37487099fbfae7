#pragma once

#include <memory>

#include "lower.h"
#include "programs/fenced_host.h"
#include "reference/tensor.h"

namespace fusile {

/// A graph compiled for one target, whatever device it names.
class CheckedProgram {
 public:
  CheckedProgram(Graph graph, const std::shared_ptr<const Target>& target, FusionPolicy policy = {},
                 Matmul matmul = Matmul::Auto);

  /// Tensors in the host's memory.
  struct Run {
    std::vector<reference::Tensor> arguments;
    std::vector<reference::Tensor> outputs;
  };
  /// Runs the program on copies of `inputs`.
  Run run(FencedHost& host, std::span<const reference::Tensor> inputs, reference::Numbers symbols = {}) const;
  /// The same, and expects all that the caller can see to be as the reference evaluator and the signature say.
  void check(FencedHost& host, std::span<const reference::Tensor> inputs, const reference::Numbers& symbols = {}) const;
  std::string description() const;

 private:
  Graph graph_;
  Plan plan_;
  CompiledProgram program_;
};

}  // namespace fusile
