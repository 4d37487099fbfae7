#pragma once

#include "kernel/schedule/decisions.h"
#include "kernel/target.h"

namespace fusile {

constexpr std::string_view kChangeSeparator = "; ";

/// A kernel or a bundle with the assumptions of one variant built in. All that it lacks is a schedule.
///
/// A tuned schedule is kept as the *changes* that lead to it from the heuristic's, such as "stream=0; unroll=4". Each
/// must be one that the target offers at that point, so no text can make a schedule illegal.
struct Instance {
  Bundle bundle;
  std::vector<Assumptions> assumptions;  ///< by family
  std::shared_ptr<const Target> target;

  /// The id of the decision on its schedule.
  std::string id() const;
  /// The changes that were decided on, if they are on offer.
  std::string changes_in(const Decisions& decisions) const;
  /// Nothing if one of the changes is not on offer.
  std::optional<Schedule> schedule(std::string_view changes = {}) const;
  /// `changes` followed by each further one that is on offer.
  std::vector<std::string> further_changes(const std::string& changes) const;
  std::unique_ptr<Kernel> compile(const Schedule& schedule) const;
};

}  // namespace fusile
