#pragma once

#include <memory>
#include <vector>

#include "graph/builder.h"
#include "lower.h"

namespace fusile::test {

/// Builds float32 graphs for the CPU, and plans them for a machine that has only a cost model.
class Planning : public GraphBuilder {
 public:
  ValueId input(const Shape& sizes) {
    return GraphBuilder::input(inputs_++, DType::Float32, {}, sizes, contiguous_strides(sizes));
  }

  /// Broadcasts `right` to the sizes of `left`.
  ValueId binary(ScalarOp op, ValueId left, ValueId right) {
    return apply(op, {left, broadcast(right, Shape((*this)[left].sizes))});
  }

  ValueId softmax(ValueId x, int dim) {
    const ValueId exps = apply(ScalarOp::Exp, {binary(ScalarOp::Sub, x, reduce(ScalarOp::Max, x, {dim}))});
    return binary(ScalarOp::Div, exps, reduce(ScalarOp::Add, exps, {dim}));
  }

  /// A library call whose result has the sizes of its operand.
  ValueId library(ValueId x) {
    const Shape sizes = (*this)[x].sizes;
    const ValueId made = call({.name = "library", .operand_strides = {contiguous_strides(sizes)}}, {x});
    return result(made, DType::Float32, {}, sizes, {0, contiguous_strides(sizes)});
  }

  void output(ValueId value) { output(value, contiguous_strides((*this)[value].sizes)); }
  void output(ValueId value, const Shape& strides) {
    signature().outputs.push_back({value, static_cast<int>(signature().outputs.size()), {strides, 0}});
  }

  Plan plan() {
    return make_plan(std::move(*this).finish(), {[](Device) { return std::make_shared<CostsOnly>(); }});
  }

 private:
  struct CostsOnly : Target {
    CostsOnly()
        : Target({.core_cache_bytes = 512 << 10,
                  .launch_seconds = 1e-6,
                  .bytes_per_second = 4e10,
                  .additions_per_second = 1e11,
                  .wide_alignment = 64,
                  .shuffles_lanes = true}) {}
    Schedule choose(const Bundle&) const override { return {}; }
    std::vector<Schedule> neighbours(const Bundle&, const Schedule&) const override { return {}; }
    KernelImage compile(const Bundle&, const Schedule&) const override { return {}; }
    std::unique_ptr<Kernel> load(KernelImage) const override { return nullptr; }
  };

  int inputs_ = 0;
};

inline std::vector<Plan::KernelStep> kernels(const Plan& plan) {
  std::vector<Plan::KernelStep> result;
  for (const Plan::Step& step : plan.steps) {
    if (const auto* kernel = std::get_if<Plan::KernelStep>(&step)) result.push_back(*kernel);
  }
  return result;
}

inline int allocations(const Plan& plan) {
  int count = 0;
  for (const Storage& storage : plan.storages) count += storage.kind == Storage::Kind::Allocated ? 1 : 0;
  return count;
}

}  // namespace fusile::test
