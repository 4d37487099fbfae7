#include "cpu/variations.h"

#include "cpu/heuristics.h"
#include "cpu/matmul.h"
#include "cpu/transpose.h"
#include "kernel/axis_order.h"
#include "kernel/online.h"
#include "kernel/stages.h"
#include "kernel/tiles.h"
#include "kernel/variations.h"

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

void vary_reduction(const Body& body, const Knobs& knobs, int lanes, Variations& variations) {
  const AxisOrder order = order_axes(body);
  const Stages stages = split_into_stages(body);
  if (body.totals_columns()) {
    variations.scale("parts", 4, 2, std::max<int64_t>(order.row_count.hint() / 4, 2));
  } else {
    if (!order.kept.empty()) variations.add(to_schedule(reduction_knobs(body, lanes, knobs.along_kept == 0), body));
    if (order.row_length.hint() >= 256 && order.row_count.hint() < kCachedPoints) variations.scale("splits", 8, 1, 64);
  }
  if (knobs.along_kept != 0) {
    variations.scale("rows", 2, 2, 64);
    variations.scale("columns", 4, 256, 4096);
    if (point_count(body, ~AxisSet{0}) >= kUncachedPoints) variations.set("prefetch_below", 1);
    return;
  }
  variations.scale("unroll", 2, 1, 8);
  if (knobs.splits > 1 || stages.passes.size() < 2) return;
  if (has_online_sum(body, stages)) variations.toggle("online");
  if (knobs.keep_bytes > 0) variations.set("keep_bytes", 0);
  for (int64_t pass = 0; pass <= std::ssize(stages.passes); ++pass) variations.set("prefetch_pass", pass);
}

}  // namespace

std::vector<Schedule> variations_of(const Body& body, const Schedule& schedule, int lanes) {
  Variations variations(schedule);
  const double points = point_count(body, ~AxisSet{0});
  const bool is_large = points >= kCachedPoints;
  // Either all threads or one.
  const bool is_threaded = points >= 2 * static_cast<double>(schedule.knobs.at("grain"));
  if (points < 8 * kCachedPoints) variations.set("grain", is_threaded ? static_cast<int64_t>(points) + 1 : 1);
  if (schedule.kind == Matmul::kKind) {
    variations.add(
        choose_matmul(body, find_product(body).value(), lanes, schedule.knobs.at("packed") == 0 ? 1 : 0).schedule());
    variations.toggle("shared");
    variations.toggle("prefetch");
    variations.scale("rows", 2, 24, 288);
    variations.scale("columns", 2, 32, 128);
    variations.scale("depth", 2, 64, 768);
    return std::move(variations).finish();
  }
  if (points >= kUncachedPoints && !body.is_ordered()) variations.set("stream", 1);

  if (schedule.kind == Tiles::kKind) {
    variations.add(to_schedule(choose_knobs(body, lanes), body));
    if (points < kUncachedPoints) variations.toggle("prefetch");
    vary_tiles(body, schedule, kTileBytes, variations);
    return std::move(variations).finish();
  }
  const Knobs knobs = to_knobs(schedule, body);
  if (body.is_ordered()) return std::move(variations).finish();
  // Vectors wider than a register interleave their instructions, which hides the latency of long chains.
  variations.scale("lanes", 2, 4, 2 * lanes);
  if (is_large && knobs.along_kept == 0)
    variations.set("prefetch", knobs.prefetch == 0 || points >= kUncachedPoints ? 1024 : 0);
  if (body.has_reduction()) {
    vary_reduction(body, knobs, lanes, variations);
  } else {
    variations.scale("unroll", 4, 1, 4);
    if (knobs.inner_axes < std::ssize(body.axes)) {
      Knobs flatter = knobs;
      ++flatter.inner_axes;
      flatter.lanes = lanes;
      variations.add(to_schedule(flatter, body));
    }
  }
  return std::move(variations).finish();
}

}  // namespace fusile::cpu
