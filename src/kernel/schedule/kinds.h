#pragma once

#include <algorithm>
#include <span>
#include <variant>

#include "kernel/schedule/neighbours.h"
#include "support/error.h"

namespace fusile {

/// A schedule, or why the next kind will do as well.
using Offer = std::variant<Schedule, Refusal>;

inline bool is_bundle(const Bundle& kernel) { return !kernel.is_single(); }
inline bool reduces(const Bundle& kernel) { return kernel.body().has_reduction(); }
inline bool is_attention(const Bundle& kernel) { return kernel.body().nested_axes() != 0; }
inline bool scans(const Bundle& kernel) { return kernel.body().scan() != kNoTerm; }

/// A target's kinds of schedule, a row each. `Hardware` describes the device, and `Lowered` is the target's loop IR.
template <class Hardware, class Lowered>
struct ScheduleKinds {
  struct Row {
    std::string_view name;
    /// Whether the kind is legal for the kernel.
    bool (*applies)(const Bundle& kernel);
    Offer (*choose)(const Bundle& kernel, const Hardware& hardware);
    /// Adds what the tuner should try next.
    void (*vary)(const Bundle& kernel, const Schedule& schedule, const Hardware& hardware, Neighbours& neighbours);
    Lowered (*lower)(const Bundle& kernel, const Schedule& schedule, const Hardware& hardware);
  };
  std::span<const Row> rows;

  /// The offer of the first row that makes one.
  Schedule choose(const Bundle& kernel, const Hardware& hardware) const {
    std::string remark;
    for (const Row& row : rows) {
      if (!row.applies(kernel)) continue;
      const Offer offer = row.choose(kernel, hardware);
      if (const auto* schedule = std::get_if<Schedule>(&offer)) return {schedule->kind, schedule->knobs, remark};
      remark = std::get<Refusal>(offer).reason;
    }
    FUSILE_FAIL("no schedule suits ", kernel);
  }

  std::vector<Schedule> neighbours(const Bundle& kernel, const Schedule& schedule, const Hardware& hardware) const {
    Neighbours found(schedule);
    row_of(kernel, schedule).vary(kernel, schedule, hardware, found);
    return std::move(found).finish();
  }

  Lowered lower(const Bundle& kernel, const Schedule& schedule, const Hardware& hardware) const {
    return row_of(kernel, schedule).lower(kernel, schedule, hardware);
  }

  const Row& row_of(const Bundle& kernel, const Schedule& schedule) const {
    const auto row =
        std::ranges::find_if(rows, [&](const Row& each) { return each.name == schedule.kind && each.applies(kernel); });
    FUSILE_CHECK(row != rows.end(), schedule, " does not suit ", kernel);
    return *row;
  }
};

}  // namespace fusile
