#include "backend/cpu/schedules/knobs.h"

#include <array>
#include <bit>

#include "support/error.h"

namespace fusile::cpu {
namespace {

struct Knob {
  const char* name;
  int64_t Knobs::*field;
  bool only_reductions = false;
};

constexpr std::array<Knob, 15> kKnobs{{{"lanes", &Knobs::lanes},
                                       {"inner_axes", &Knobs::inner_axes},
                                       {"rows", &Knobs::rows},
                                       {"columns", &Knobs::columns},
                                       {"unroll", &Knobs::unroll},
                                       {"grain", &Knobs::grain},
                                       {"stream", &Knobs::stream},
                                       {"prefetch", &Knobs::prefetch},
                                       {"prefetch_below", &Knobs::prefetch_below},
                                       {"along_kept", &Knobs::across, true},
                                       {"splits", &Knobs::splits, true},
                                       {"keep_bytes", &Knobs::keep_bytes, true},
                                       {"prefetch_pass", &Knobs::prefetch_pass, true},
                                       {"online", &Knobs::online, true},
                                       {"parts", &Knobs::parts, true}}};

bool is_legal(const Knobs& knobs, const Body& body) {
  if (body.totals_columns() && (knobs.splits > 1 || knobs.across != 0)) return false;
  for (const int64_t count : {knobs.inner_axes, knobs.rows, knobs.columns, knobs.grain, knobs.splits, knobs.parts}) {
    if (count < 1) return false;
  }
  return std::has_single_bit<uint64_t>(knobs.lanes) && std::has_single_bit<uint64_t>(knobs.unroll) &&
         knobs.columns % (knobs.lanes * knobs.unroll) == 0;
}

}  // namespace

Schedule to_schedule(const Knobs& knobs, const Body& body) {
  const bool reduces = body.has_reduction();
  Schedule schedule{reduces ? "reduction" : body.scatters() ? "scatter" : body.is_ordered() ? "scan" : "pointwise"};
  for (const Knob& knob : kKnobs) {
    if (reduces || !knob.only_reductions) schedule.knobs[knob.name] = knobs.*knob.field;
  }
  return schedule;
}

Knobs to_knobs(const Schedule& schedule, const Body& body) {
  Knobs knobs;
  for (const Knob& knob : kKnobs) {
    if (schedule.knobs.contains(knob.name)) knobs.*knob.field = schedule.knobs.at(knob.name);
  }
  if (!is_legal(knobs, body) || to_schedule(knobs, body) != schedule) {
    throw Error(text("'", schedule, "' is not a legal CPU schedule for this kernel"));
  }
  return knobs;
}

}  // namespace fusile::cpu
