#pragma once

#include <array>

#include "codegen/instance.h"
#include "fuse/plan/plan.h"

namespace fusile::autotune {

/// A kernel as a plan launches it when every size has its hint, or a library call that may stand in for one.
struct TimedKernel {
  std::shared_ptr<const Instance> instance;  ///< null for a library call
  std::string id;                            ///< the instance's
  std::string changes;
  std::vector<int64_t> sizes;
  std::vector<std::string> ops;  ///< of its first launch
  /// The buffers of each launch. All use the first one's temporaries, as the program's memory pool would have them do.
  std::vector<std::vector<Place>> launches = {};
  /// False if the hints of its sizes may not fit together, as when one depends on data, or for an unsafe call.
  bool can_be_timed = true;
  std::shared_ptr<const Plan::CallStep> library = {};

  int64_t count() const { return static_cast<int64_t>(launches.size()); }
  /// Equal for calls that do the same work.
  std::string key() const;
  /// What the cost model expects of one launch. It knows nothing of libraries, and gives them zero.
  double predicted_seconds() const;
};

/// Some of a plan's kernels, in the order of their first launches.
struct Candidate {
  std::vector<TimedKernel> calls;
  std::shared_ptr<const std::vector<Storage>> storages;

  double predicted_seconds() const;
};

/// Two ways to do the same work: the baseline, then its candidate.
using Comparison = std::array<Candidate, 2>;

/// All the kernels of a plan, with the schedules that were decided on.
Candidate kernels_of(const Plan& plan, const Targets& targets);

/// What differs between two plans' kernels. A difference that repeats, as in equal layers, is in it once.
Comparison comparison_between(const Candidate& baseline, const Candidate& candidate);

/// Equal for comparisons that are bound to end alike on one machine.
std::string to_text(const Comparison& comparison);

}  // namespace fusile::autotune
