#pragma once

#include <deque>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "runtime/execution_plan.h"
#include "runtime/variants.h"
#include "support/parallel.h"

namespace fusile {

/// A compiled graph. It may be run from many threads at once.
class Program {
 public:
  /// What one step does for arguments like the example's.
  struct Step {
    const Variant* variant;  ///< owned by the program, or null for a library call
    std::vector<std::string> ops;
    std::vector<int> origins;
    std::set<size_t> follows = {};  ///< the steps that wrote what it reads
    Device device = {};
    double bytes = 0;
    /// Why it is left to a library. Empty for a kernel, and for the program's own bookkeeping.
    std::string reason = {};
  };

  /// Compiles the kernels that the hints of the sizes call for, in parallel. `inputs` are the graph's Input nodes.
  Program(
      const Plan& plan, std::span<const Node> inputs, const Targets& targets, const Interruption& interruption = [] {});

  /// Returns the outputs by position. Each input has the sizes and strides that it was compiled for, and is dropped
  /// after its last use. `sizes` holds every symbolic size by id; the run fills in those that depend on data.
  std::vector<Handle> run(Host& host, std::vector<Handle> inputs, std::span<int64_t> sizes) const;

  const std::vector<Step>& report() const { return report_; }
  const std::vector<RefusedFusion>& refusals() const { return refusals_; }
  const std::vector<Device>& devices() const { return devices_; }

 private:
  ExecutionPlan plan_;
  std::deque<Variants> kernels_;
  std::vector<Step> report_;
  std::vector<RefusedFusion> refusals_;
  std::vector<Device> devices_;
};

}  // namespace fusile
