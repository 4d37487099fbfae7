#include "backend/cpu/schedules/neighbours.h"

#include "backend/cpu/schedules/choose.h"
#include "backend/cpu/schedules/matmul/matmul.h"
#include "backend/cpu/schedules/transpose/transpose.h"
#include "kernel/patterns/axis_order.h"
#include "kernel/patterns/online_softmax.h"
#include "kernel/patterns/stages.h"
#include "kernel/schedule/neighbours.h"
#include "kernel/schedule/tiles.h"

namespace fusile::cpu {
namespace {

/// Below this, a kernel's data stays in a core's own caches.
constexpr double kCachedPoints = 1 << 15;
/// Below this, the next kernel would find the output in a cache, which a kernel that is timed alone does not show.
/// Above it, timed repeats find more of their data in the last-level cache than a program will, and so favour doing
/// without streaming and prefetching. Those are only ever turned on there.
constexpr double kUncachedPoints = 1 << 21;

bool has_online_sum(const Body& body, const Stages& stages) {
  for (size_t i = 1; i < stages.passes.size(); ++i) {
    if (find_online_sum(body, stages.passes[i - 1], stages.passes[i])) return true;
  }
  return false;
}

void vary_reduction(const Body& body, const Knobs& knobs, int lanes, Neighbours& neighbours) {
  const AxisOrder order = order_axes(body);
  const Stages stages = split_into_stages(body);
  if (body.totals_columns()) {
    neighbours.scale("parts", 4, 2, std::max<int64_t>(order.row_count.hint() / 4, 2));
  } else {
    if (!order.kept.empty()) neighbours.add(to_schedule(reduction_knobs(body, lanes, knobs.across == 0), body));
    if (order.row_length.hint() >= 256 && order.row_count.hint() < kCachedPoints) neighbours.scale("splits", 8, 1, 64);
  }
  if (knobs.across != 0) {
    neighbours.scale("rows", 2, 2, 64);
    neighbours.scale("columns", 4, 256, 4096);
    if (point_count(body, ~AxisSet{0}) >= kUncachedPoints) neighbours.set("prefetch_below", 1);
    return;
  }
  neighbours.scale("unroll", 2, 1, 8);
  if (knobs.splits > 1 || stages.passes.size() < 2) return;
  if (has_online_sum(body, stages)) neighbours.toggle("online");
  if (knobs.keep_bytes > 0) neighbours.set("keep_bytes", 0);
  for (int64_t pass = 0; pass <= std::ssize(stages.passes); ++pass) neighbours.set("prefetch_pass", pass);
}

}  // namespace

std::vector<Schedule> neighbours_of(const Body& body, const Schedule& schedule, int lanes) {
  Neighbours neighbours(schedule);
  const double points = point_count(body, ~AxisSet{0});
  const bool is_large = points >= kCachedPoints;
  // Either all threads or one.
  const bool is_threaded = points >= 2 * static_cast<double>(schedule.knobs.at("grain"));
  if (points < 8 * kCachedPoints) neighbours.set("grain", is_threaded ? static_cast<int64_t>(points) + 1 : 1);
  if (schedule.kind == Matmul::kKind) {
    neighbours.add(
        choose_matmul(body, find_gemm(body).value(), lanes, schedule.knobs.at("packed") == 0 ? 1 : 0).schedule());
    neighbours.toggle("shared");
    neighbours.toggle("prefetch");
    neighbours.scale("rows", 2, 24, 288);
    neighbours.scale("columns", 2, 32, 128);
    neighbours.scale("depth", 2, 64, 768);
    return std::move(neighbours).finish();
  }
  if (points >= kUncachedPoints && !body.is_ordered()) neighbours.set("stream", 1);

  if (schedule.kind == Tiles::kKind) {
    neighbours.add(to_schedule(choose_knobs(body, lanes), body));
    if (points < kUncachedPoints) neighbours.toggle("prefetch");
    vary_tiles(body, schedule, kTileBytes, neighbours);
    return std::move(neighbours).finish();
  }
  const Knobs knobs = to_knobs(schedule, body);
  if (body.is_ordered()) return std::move(neighbours).finish();
  // Vectors wider than a register interleave their instructions, which hides the latency of long chains.
  neighbours.scale("lanes", 2, 4, 2 * lanes);
  if (is_large && knobs.across == 0)
    neighbours.set("prefetch", knobs.prefetch == 0 || points >= kUncachedPoints ? 1024 : 0);
  if (body.has_reduction()) {
    vary_reduction(body, knobs, lanes, neighbours);
  } else {
    neighbours.scale("unroll", 4, 1, 4);
    if (knobs.inner_axes < std::ssize(body.axes)) {
      Knobs flatter = knobs;
      ++flatter.inner_axes;
      flatter.lanes = lanes;
      neighbours.add(to_schedule(flatter, body));
    }
  }
  return std::move(neighbours).finish();
}

}  // namespace fusile::cpu
