#pragma once

#include <memory>

#include "programs/fenced_host.h"
#include "reference/tensor.h"
#include "runtime/program.h"

namespace fusile {

/// A graph compiled for one target, whatever device it names.
class CheckedProgram {
 public:
  CheckedProgram(Graph graph, const std::shared_ptr<const Target>& target);

  /// Runs the program on copies of `inputs` in the host's memory, and expects all that the caller can see to be as the
  /// reference evaluator and the contract say.
  void check(FencedHost& host, std::span<const reference::Tensor> inputs, reference::Numbers symbols = {}) const;

  const Plan& plan() const { return plan_; }

 private:
  std::string description() const;

  Graph graph_;
  Plan plan_;
  Program program_;
};

}  // namespace fusile
