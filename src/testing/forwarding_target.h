#pragma once

#include "kernel/target.h"

namespace fusile {

/// Does as another target does, for a test double to override a part of.
class ForwardingTarget : public Target {
 public:
  ForwardingTarget(std::shared_ptr<const Target> target, TargetInfo info)
      : Target(std::move(info)), inner(std::move(target)) {}
  explicit ForwardingTarget(const std::shared_ptr<const Target>& target) : ForwardingTarget(target, target->info()) {}

  Schedule choose(const Bundle& kernel) const override { return inner->choose(kernel); }
  std::vector<Schedule> neighbours(const Bundle& kernel, const Schedule& schedule) const override {
    return inner->neighbours(kernel, schedule);
  }
  KernelImage compile(const Bundle& kernel, const Schedule& schedule) const override {
    return inner->compile(kernel, schedule);
  }
  std::unique_ptr<Kernel> load(KernelImage image) const override { return inner->load(std::move(image)); }

  const std::shared_ptr<const Target> inner;
};

}  // namespace fusile
