#include "cuda/variations.h"

#include "cuda/choose.h"
#include "cuda/choose_reduction.h"
#include "cuda/transpose.h"
#include "kernel/axis_order.h"
#include "kernel/tiles.h"
#include "kernel/variations.h"

namespace fusile::cuda {
namespace {

constexpr int kMaxTunedUnroll = 16;

void vary_reduction(const Body& body, const Reduction& how, Variations& variations) {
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
    variations.add(other.schedule());
  };
  if (how.team < kMaxBlockThreads && how.team < steps) resize_team(2 * how.team, (how.unroll + 1) / 2);
  if (how.team > 1) resize_team(how.team / 2, 2 * how.unroll);
  if (!order.kept.empty()) variations.scale("teams", 2, 1, kMaxBlockThreads / how.team);
  if (order.reduced.empty()) return;
  variations.scale("unroll", 2, 1, std::clamp<int64_t>(divide_up(steps, how.team), 1, kMaxTunedUnroll));
  if (body.totals_columns()) return variations.scale("blocks", 2, 1, std::max<int64_t>(order.row_count.hint(), 1));
  variations.scale("split", 4, 1, std::clamp<int64_t>(steps / how.team / how.unroll, 1, 512));
}

}  // namespace

std::vector<Schedule> variations_of(const Body& body, const Facts& facts, const Schedule& schedule, const Gpu& gpu) {
  Variations variations(schedule);
  if (schedule.kind == Reduction::kKind) {
    const Reduction how = Reduction::from(schedule);
    for (const Reduction& other : ways_to_align(body, facts, gpu)) {
      if (other.peel != how.peel) variations.add(other.schedule());
    }
    for (const Reduction& other : ways_to_hold(body, how, gpu)) variations.add(other.schedule());
    vary_reduction(body, how, variations);
  } else if (schedule.kind == Tiles::kKind) {
    variations.add(choose_untiled(body, facts, gpu).schedule());
    variations.scale("threads", 2, 64, 512);
    vary_tiles(body, schedule, kMaxTileBytes, variations);
  } else if (schedule.kind == Pointwise::kKind) {
    variations.scale("unroll", 2, 1, 8);
    variations.scale("threads", 2, 64, 512);
    Pointwise how = Pointwise::from(schedule);
    how.unroll = kMaxUnroll;
    if (how.column_axes > 0) {
      variations.set("column_axes", 0);
    } else if (const Pointwise other = by_columns(body, how); other.column_axes > 0) {
      variations.add(other.schedule());
    }
    // Fewer lanes are always legal, and more may not be.
    variations.scale("lanes", 2, 1, schedule.knobs.at("lanes"));
  } else {
    variations.scale("unroll", 2, 1, 8);
  }
  std::vector<Schedule> schedules = std::move(variations).finish();
  std::erase_if(schedules, [&](const Schedule& other) {
    return other.kind == Reduction::kKind && !is_legal(body, Reduction::from(other), gpu);
  });
  return schedules;
}

}  // namespace fusile::cuda
