#include "backend/gpu/schedules/neighbours.h"

#include "backend/gpu/schedules/choose.h"
#include "backend/gpu/schedules/reduction/choose.h"
#include "backend/gpu/schedules/transpose/transpose.h"
#include "kernel/patterns/axis_order.h"
#include "kernel/schedule/neighbours.h"
#include "kernel/schedule/tiles.h"

namespace fusile::gpu {
namespace {

constexpr int kMaxTunedUnroll = 16;

void vary_reduction(const Body& body, const Reduction& how, Neighbours& neighbours) {
  const AxisOrder order = order_axes(body);
  const int64_t steps = order.row_length.hint() / (how.across ? 1 : how.lanes);
  const int threads = how.team * how.teams;
  // A team of another size covers as much of the row at once.
  const auto resize_team = [&](int team, int unroll) {
    Reduction other = how;
    other.team = team;
    other.teams = std::max(1, threads / team);
    other.unroll = std::min(unroll, kMaxTunedUnroll);
    if (order.kept.empty()) other.teams = 1;
    neighbours.add(other.schedule());
  };
  if (how.team < kMaxBlockThreads && how.team < steps) resize_team(2 * how.team, (how.unroll + 1) / 2);
  if (how.team > 1) resize_team(how.team / 2, 2 * how.unroll);
  if (!order.kept.empty()) neighbours.scale("teams", 2, 1, kMaxBlockThreads / how.team);
  if (order.reduced.empty()) return;
  neighbours.scale("unroll", 2, 1, std::clamp<int64_t>(divide_up(steps, how.team), 1, kMaxTunedUnroll));
  if (body.totals_columns()) return neighbours.scale("blocks", 2, 1, std::max<int64_t>(order.row_count.hint(), 1));
  neighbours.scale("split", 4, 1, std::clamp<int64_t>(steps / how.team / how.unroll, 1, 512));
}

}  // namespace

std::vector<Schedule> neighbours_of(const Body& body, const Assumptions& assumptions, const Schedule& schedule,
                                    const GpuInfo& gpu) {
  Neighbours neighbours(schedule);
  if (schedule.kind == Reduction::kKind) {
    const Reduction how = Reduction::from(schedule);
    for (const Reduction& other : ways_to_align(body, assumptions, gpu)) {
      if (other.peel != how.peel) neighbours.add(other.schedule());
    }
    for (const Reduction& other : ways_to_hold(body, how, gpu)) neighbours.add(other.schedule());
    vary_reduction(body, how, neighbours);
  } else if (schedule.kind == Tiles::kKind) {
    neighbours.add(choose_untiled(body, assumptions, gpu).schedule());
    neighbours.scale("threads", 2, 64, 512);
    vary_tiles(body, schedule, kMaxTileBytes, neighbours);
  } else if (schedule.kind == Pointwise::kKind) {
    neighbours.scale("unroll", 2, 1, 8);
    neighbours.scale("threads", 2, 64, 512);
    Pointwise how = Pointwise::from(schedule);
    how.unroll = kMaxUnroll;
    if (how.column_axes > 0) {
      neighbours.set("column_axes", 0);
    } else if (const Pointwise other = by_columns(body, how); other.column_axes > 0) {
      neighbours.add(other.schedule());
    }
    // Fewer lanes are always legal, and more may not be.
    neighbours.scale("lanes", 2, 1, schedule.knobs.at("lanes"));
  } else {
    neighbours.scale("unroll", 2, 1, 8);
  }
  std::vector<Schedule> schedules = std::move(neighbours).finish();
  std::erase_if(schedules, [&](const Schedule& other) {
    return other.kind == Reduction::kKind && !is_legal(body, Reduction::from(other), gpu);
  });
  return schedules;
}

}  // namespace fusile::gpu
