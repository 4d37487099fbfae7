#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "kernel/body/bundle.h"
#include "runtime/kernel.h"

namespace fusile {

/// A back end for one device. The bundles that it is given are specialised. Every method may be called from many
/// threads at once.
class Target {
 public:
  explicit Target(TargetInfo info) : info_(std::make_shared<const TargetInfo>(std::move(info))) {}
  virtual ~Target() = default;

  const TargetInfo& info() const { return *info_; }
  const std::shared_ptr<const TargetInfo>& shared_info() const { return info_; }

  /// The heuristic's choice.
  virtual Schedule choose(const Bundle& kernel) const = 0;
  /// The legal schedules that are one change away from the heuristic's, or from one of these, and may be faster.
  virtual std::vector<Schedule> neighbours(const Bundle& kernel, const Schedule& schedule) const = 0;
  virtual KernelImage compile(const Bundle& kernel, const Schedule& schedule) const = 0;
  virtual std::unique_ptr<Kernel> load(KernelImage image) const = 0;

 private:
  std::shared_ptr<const TargetInfo> info_;
};

/// Finds the back end for a device.
using Targets = std::function<std::shared_ptr<const Target>(Device)>;

}  // namespace fusile
