#pragma once

#include <deque>

#include "runtime/execution_plan.h"
#include "runtime/variants.h"

namespace fusile {

/// A compiled graph. It may be run from many threads at once.
struct Program {
  ExecutionPlan plan;
  std::deque<Variants> kernels;  ///< by `ExecutionPlan::Launch::kernel`

  explicit Program(ExecutionPlan its_plan) : plan(std::move(its_plan)) {}
  Program(Program&&) = default;

  /// Returns the outputs by position. Each input has the sizes and strides that it was compiled for, and is dropped
  /// after its last use. `sizes` holds every symbolic size by id; the run fills in those that depend on data.
  /// Kernels may store over the inputs whose positions are `given_up`.
  std::vector<Handle> run(Host& host, std::vector<Handle> inputs, std::span<int64_t> sizes,
                          std::span<const int> given_up = {}) const;
  std::vector<Device> devices() const;
};

}  // namespace fusile
