#include "cuda/choose.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "cuda/pointwise.h"
#include "cuda/reduction.h"
#include "cuda/scan.h"
#include "cuda/transpose.h"
#include "kernel/axis_order.h"
#include "kernel/code_builder.h"
#include "kernel/stages.h"
#include "kernel/traffic.h"

namespace fusile::cuda {
namespace {

constexpr int kBlockThreads = 128;
/// Every lane is more source for NVRTC, and eight already fill an access of 16-bit floats.
constexpr int kMaxLanes = 8;
constexpr int kMaxUnroll = 4;
/// What each thread should be waiting for, to cover the latency of memory.
constexpr int kBytesInFlight = 32;
/// How much of a row a thread may hold, in bytes and in steps. The largest block leaves it 256 bytes of registers.
constexpr int kMaxHeldBytes = 128;
constexpr int kMaxHeldSteps = 8;
/// Splitting a row adds launches, so it must spare each thread at least this many steps.
constexpr int kStepsWorthSplitting = 32;
constexpr int64_t kMaxSplit = 512;
/// Neighbouring threads should cover this many elements, so that a warp reads whole cache lines.
constexpr int kCoalescedElements = 64;

int64_t divide_up(int64_t dividend, int64_t divisor) { return (dividend + divisor - 1) / divisor; }

/// The least power of two that is at least `value`, but no more than `limit`.
int power_of_two(int64_t value, int limit) {
  return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(std::clamp<int64_t>(value, 1, limit))));
}

/// The share of the bytes that need no gather and no narrow access, if vectors of `lanes` run along `axes`.
double vectorised_share(const Body& body, const Facts& facts, std::span<const int> axes, int lanes) {
  const Shape sizes = extents(body, axes);
  const Expr lane = CodeBuilder::lane(lanes);
  const Expr vector = Expr::variable(Role::Register, 0, floor_div(element_count(sizes), lanes));
  const Shape index = unflatten_index(vector * lanes + lane, sizes);
  Shape point;
  for (int axis = 0; axis < body.axes.size(); ++axis) point.push_back(body.variable(axis));
  for (size_t i = 0; i < axes.size(); ++i) point[axes[i]] = index[i];

  double vectorised = 0;
  double all = 0;
  for (const Access& access : accesses(body)) {
    all += access.bytes;
    const std::optional<Linear> offset = linear_in(substitute(access.offset, Role::Axis, point), lane);
    if (!offset) continue;
    const bool aligned = facts.alignments[access.buffer] > byte_size(body.buffers[access.buffer].dtype) &&
                         known_divisor(offset->rest) % lanes == 0;
    if (offset->coefficient == 0 || (offset->coefficient == 1 && aligned)) vectorised += access.bytes;
  }
  return all > 0 ? vectorised / all : 0;
}

/// The widest element among the accesses that carry much of the traffic.
int dominant_element_bytes(const Body& body) {
  const std::vector<Access> all = accesses(body);
  double heaviest = 0;
  for (const Access& access : all) heaviest = std::max(heaviest, access.bytes);
  int widest = 1;
  for (const Access& access : all) {
    if (4 * access.bytes >= heaviest) widest = std::max(widest, byte_size(body.buffers[access.buffer].dtype));
  }
  return widest;
}

/// As many lanes as pay, unless that would leave most of the device without a thread.
int choose_lanes(const Body& body, const Facts& facts, const Gpu& gpu, std::span<const int> axes) {
  const double points = point_count(body, ~AxisSet{0});
  int most = kMaxLanes;
  while (most > 1 && points / most < static_cast<double>(gpu.resident_threads()) / 4) most /= 2;
  return widest_lanes(body, facts, axes, most);
}

Pointwise choose_pointwise(const Body& body, const Facts& facts, const Gpu& gpu) {
  const std::vector<int> order = memory_order(body);
  const int lanes = choose_lanes(body, facts, gpu, order);
  // Latency is only worth hiding once threads queue for the device.
  const int64_t waves = element_count(extents(body, order)).hint() / lanes / gpu.resident_threads();
  const int unroll =
      std::min(steps_in_flight(body, lanes, kBytesInFlight, kMaxUnroll), power_of_two(waves / 4, kMaxUnroll));
  return {.threads = kBlockThreads, .lanes = lanes, .unroll = unroll};
}

/// How many steps of a row a thread has registers for. Zero if there is nothing to hold between stages.
int holdable_steps(const Body& body, int lanes) {
  int bytes = 0;
  for (const Stage& stage : split_into_stages(body).passes) {
    int reused = 0;
    for (const TermId term : stage.reuses) reused += std::max(4, byte_size(body.terms[term].dtype));
    bytes = std::max(bytes, reused);
  }
  return bytes == 0 ? 0 : std::clamp(kMaxHeldBytes / (lanes * bytes), 1, kMaxHeldSteps);
}

/// The steps in a row. A bound on a symbolic length counts if it is near the hint, as it lets the row stay in
/// registers.
int64_t planned_steps(const Expr& steps) {
  const int64_t hinted = std::max<int64_t>(1, steps.hint());
  return steps.range().max / 4 <= hinted ? std::max(hinted, steps.range().max) : hinted;
}

Scan choose_scan(const Body& body) {
  const int64_t length = element_count(extents(body, body.ordered_axes())).hint();
  const int team = order_axes(body).innermost_is_kept ? 1 : power_of_two(length, kWarpThreads);
  return {.team = team, .teams = kBlockThreads / team, .unroll = power_of_two(length / team, kMaxUnroll)};
}

/// Column totals take as many registers as the row does, and each team writes its own. So teams are large and few.
Reduction choose_totalling(const Body& body, const Facts& facts, const Gpu& gpu) {
  constexpr int kMaxTeam = 512;
  constexpr int kMinRowsPerTeam = 8;
  const AxisOrder order = order_axes(body);
  const int lanes = choose_lanes(body, facts, gpu, order.reduced);
  const int64_t steps = planned_steps(floor_div(order.row_length, lanes));
  const int steps_each = lanes >= 4 ? 2 : 8 / lanes;
  const int team = power_of_two(divide_up(steps, steps_each), kMaxTeam);
  const int teams = std::max(1, kBlockThreads / team);
  const int64_t useful = divide_up(order.row_count.hint(), int64_t{teams} * kMinRowsPerTeam);
  return {.across = false,
          .lanes = lanes,
          .team = team,
          .teams = teams,
          .unroll = static_cast<int>(std::min<int64_t>(divide_up(steps, team), steps_each)),
          .split = 1,
          .blocks = static_cast<int>(
              std::clamp<int64_t>(useful, 1, std::max<int64_t>(1, gpu.resident_threads() / 2 / (team * teams))))};
}

/// The lanes of a scatter's vector must not meet in one element.
Pointwise made_legal(Pointwise how, const Body& body) {
  if (!body.scatters() || body.axes.empty()) return how;
  const Body::Axis& innermost = body.axes[memory_order(body).back()];
  while (how.lanes > 1 && (innermost.ordered || !exact_div(innermost.extent, how.lanes))) how.lanes /= 2;
  return how;
}

/// `how`, cut down to what the body allows.
Reduction made_legal(Reduction how, const AxisOrder& order) {
  while (!exact_div(how.across ? order.row_count : order.row_length, how.lanes)) how.lanes /= 2;
  if (order.kept.empty()) how.teams = 1;
  if (order.reduced.empty()) how.team = how.unroll = how.split = 1;
  return how;
}

}  // namespace

int widest_lanes(const Body& body, const Facts& facts, std::span<const int> axes, int most) {
  const Expr count = element_count(extents(body, axes));
  int lanes = std::min(most, kWidestAccess / dominant_element_bytes(body));
  for (; lanes > 1; lanes /= 2) {
    const bool fits = count.hint() >= lanes && (!body.has_reduction() || exact_div(count, lanes));
    if (fits && vectorised_share(body, facts, axes, lanes) >= 0.4) break;
  }
  return lanes;
}

int steps_in_flight(const Body& body, int lanes, int bytes, int most) {
  double loaded = 0;
  for (const Access& access : accesses(body)) loaded += access.is_store ? 0 : access.bytes;
  const double bytes_per_step = lanes * loaded / std::max(1.0, point_count(body, ~AxisSet{0}));
  int steps = 1;
  while (steps < most && steps * bytes_per_step < bytes) steps *= 2;
  return steps;
}

Reduction choose_reduction(const Body& body, const Facts& facts, const Gpu& gpu) {
  const AxisOrder order = order_axes(body);
  const bool across = order.innermost_is_kept;
  const int lanes = choose_lanes(body, facts, gpu, across ? order.kept : order.reduced);
  const int64_t teams = std::max<int64_t>(1, order.row_count.hint() / (across ? lanes : 1));
  const int64_t steps = planned_steps(floor_div(order.row_length, across ? 1 : lanes));
  const int neighbours = std::min(kWarpThreads, kCoalescedElements / lanes);
  const int max_team = across ? 2 * kBlockThreads / power_of_two(teams, neighbours) : kMaxBlockThreads;
  const int in_flight = std::max(2, steps_in_flight(body, lanes, kBytesInFlight, kMaxUnroll));
  const int holdable = holdable_steps(body, lanes);
  const bool held = steps <= int64_t{max_team} * holdable;

  // Small teams have the least to combine, so take the smallest that does all of these.
  const int64_t to_fill_device = gpu.resident_threads() / 2 / teams;
  const int64_t to_coalesce = across ? 1 : neighbours;
  const int64_t to_hold_row = held ? std::max(divide_up(steps, holdable), steps / (2 * in_flight) + 1) : 1;
  const int64_t to_reread_from_cache = held || across ? 1 : steps / (2 * kMaxUnroll);
  const int64_t wanted = std::max({to_fill_device, to_coalesce, to_hold_row, to_reread_from_cache});
  const int team = power_of_two(std::min(wanted, steps), max_team);
  const int64_t steps_each = divide_up(steps, team);

  const bool splits = !held && steps_each > kStepsWorthSplitting;
  const int64_t split = splits ? std::min({to_fill_device / team, steps_each / kMaxUnroll, kMaxSplit}) : 1;
  const int threads = across && team >= 2 * neighbours ? 2 * kBlockThreads : kBlockThreads;
  return {.across = across,
          .lanes = lanes,
          .team = team,
          .teams = power_of_two(teams, std::max(1, threads / team)),
          .unroll = static_cast<int>(
              held ? steps_each
                   : std::min<int64_t>(steps_each, std::max(kMaxUnroll, steps_in_flight(body, lanes, kBytesInFlight,
                                                                                        4 * kMaxUnroll)))),
          .split = static_cast<int>(std::max<int64_t>(split, 1))};
}

Pointwise choose_untiled(const Body& body, const Facts& facts, const Gpu& gpu) {
  return made_legal(choose_pointwise(body, facts, gpu), body);
}

Schedule choose_schedule(const Body& body, const Facts& facts, const Gpu& gpu) {
  if (body.scan() != kNoTerm) return choose_scan(body).schedule();
  if (body.totals_columns()) return choose_totalling(body, facts, gpu).schedule();
  if (body.has_reduction()) return choose_reduction(body, facts, gpu).schedule();
  return tiled_or(choose_untiled(body, facts, gpu).schedule(), body, [&](const Transposition& transposition) {
    return choose_transpose(body, facts, gpu, transposition);
  });
}

std::vector<Schedule> alternative_schedules(const Body& body) {
  if (body.scan() != kNoTerm) {
    return {Scan{.team = 1, .teams = 32, .unroll = 2}.schedule(), Scan{.team = 4, .teams = 16, .unroll = 1}.schedule(),
            Scan{.team = 32, .teams = 2, .unroll = 3}.schedule()};
  }
  if (!body.has_reduction()) {
    std::vector<Schedule> schedules = alternative_transposes(body);
    for (const Pointwise& how :
         {Pointwise{.threads = 32, .lanes = 1, .unroll = 3}, Pointwise{.threads = 4, .lanes = 4, .unroll = 2},
          Pointwise{.threads = 64, .lanes = 8, .unroll = 1}}) {
      schedules.push_back(made_legal(how, body).schedule());
    }
    return schedules;
  }
  const AxisOrder order = order_axes(body);
  std::vector<Schedule> schedules;
  for (Reduction how : {
           Reduction{.across = false, .lanes = 8, .team = 4, .teams = 16, .unroll = 2, .split = 1},
           Reduction{.across = false, .lanes = 1, .team = 64, .teams = 2, .unroll = 3, .split = 1},
           Reduction{.across = false, .lanes = 2, .team = 256, .teams = 1, .unroll = 1, .split = 1},
           Reduction{.across = false, .lanes = 2, .team = 2, .teams = 2, .unroll = 1, .split = 3},
           Reduction{.across = true, .lanes = 4, .team = 1, .teams = 32, .unroll = 2, .split = 1},
           Reduction{.across = true, .lanes = 2, .team = 32, .teams = 8, .unroll = 1, .split = 2},
           Reduction{.across = true, .lanes = 4, .team = 2, .teams = 32, .unroll = 1, .split = 5},
       }) {
    if (body.totals_columns()) {
      if (how.across) continue;
      how.blocks = std::exchange(how.split, 1) + how.unroll - 1;
    }
    const Schedule schedule = made_legal(how, order).schedule();
    if (std::ranges::find(schedules, schedule) == schedules.end()) schedules.push_back(schedule);
  }
  return schedules;
}

}  // namespace fusile::cuda
