#pragma once

#include <memory>
#include <vector>

#include "fuse/plan/plan.h"
#include "graph/builder.h"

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
    return make_plan(std::move(*this).finish(), [](Device) { return std::make_shared<CostsOnly>(); });
  }

 private:
  struct CostsOnly : Target {
    TargetInfo info() const override { return {1e-6, 4e10, 1e11, 64, false}; }
    Schedule choose(const Body&, const Assumptions&) const override { return {}; }
    std::vector<Schedule> alternatives(const Body&, const Assumptions&) const override { return {}; }
    std::unique_ptr<Kernel> compile(const Body&, const Assumptions&, const Schedule&) const override { return nullptr; }
    std::vector<Schedule> bundle_schedules(const Bundle&) const override { return {}; }
    std::unique_ptr<Kernel> compile_bundle(const Bundle&, std::span<const Assumptions>,
                                           const Schedule&) const override {
      return nullptr;
    }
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
