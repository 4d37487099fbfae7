#pragma once

#include "bufferize/place.h"
#include "kernel/schedule/decisions.h"
#include "kernel/target.h"

namespace fusile {

constexpr std::string_view kChangeSeparator = "; ";

/// A kernel with the assumptions of one variant built in. All that it lacks is a schedule.
///
/// A tuned schedule is kept as the *changes* that lead to it from the heuristic's, such as "stream=0; unroll=4". Each
/// must be one that the target offers at that point, so no text can make a schedule illegal.
struct Instance {
  Bundle bundle;
  std::shared_ptr<const Target> target;

  /// The id of the decision on its schedule.
  std::string id() const;
  /// The changes that were decided on, if they are on offer.
  std::string changes_in(const Decisions& decisions) const;
  /// Nothing if one of the changes is not on offer.
  std::optional<Schedule> schedule(std::string_view changes = {}) const;
  /// `changes` followed by each further one that is on offer.
  std::vector<std::string> further_changes(const std::string& changes) const;
  std::unique_ptr<Kernel> build(const Schedule& schedule) const {
    return target->load(target->compile(bundle, schedule));
  }
};

/// What the variant for `assumptions` is compiled from. Each family is scheduled for its largest member at `sizes`.
Instance instantiate(Bundle kernel, std::shared_ptr<const Target> target, const Assumptions& assumptions,
                     std::span<const int64_t> sizes);

KernelSignature kernel_signature(const Bundle& kernel);

/// What holds for a call if every storage is well aligned.
Assumptions expected_assumptions(const KernelSignature& signature, std::span<const Place> buffers,
                                 std::span<const int64_t> sizes);

}  // namespace fusile
