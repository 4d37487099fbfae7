#include "backend/cpu/schedules/knobs.h"

#include <bit>

#include "support/error.h"

namespace fusile::cpu {
namespace {

bool is_legal(const Knobs& knobs, const Body& body) {
  if (body.totals_columns() && (knobs.split > 1 || knobs.across != 0)) return false;
  for (const int64_t count : {knobs.inner_axes, knobs.rows, knobs.columns, knobs.grain, knobs.split, knobs.parts}) {
    if (count < 1) return false;
  }
  return std::has_single_bit<uint64_t>(knobs.lanes) && std::has_single_bit<uint64_t>(knobs.unroll) &&
         knobs.columns % (knobs.lanes * knobs.unroll) == 0;
}

}  // namespace

Schedule to_schedule(Knobs knobs, const Body& body) {
  knobs.kind = body.has_reduction() ? "reduction"
               : body.scatters()    ? "scatter"
               : body.is_ordered()  ? "scan"
                                    : "pointwise";
  return encode(knobs);
}

Knobs to_knobs(const Schedule& schedule, const Body& body) {
  const Knobs knobs = decode(schedule, Knobs{.kind = schedule.kind});
  require(is_legal(knobs, body), "'", schedule, "' is not a legal CPU schedule for this kernel");
  return knobs;
}

}  // namespace fusile::cpu
