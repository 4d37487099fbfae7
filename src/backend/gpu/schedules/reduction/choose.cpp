#include "backend/gpu/schedules/reduction/choose.h"

#include <algorithm>
#include <cmath>

#include "backend/gpu/schedules/choose.h"
#include "backend/gpu/schedules/reduction/layout.h"
#include "backend/gpu/schedules/reduction/peeling.h"
#include "backend/gpu/schedules/reduction/shared_row_cache.h"

namespace fusile::gpu {
namespace {

/// How much of a row a thread may hold, as a share of its registers and in steps.
constexpr double kHeldShare = 0.625;
constexpr int kMaxHeldSteps = 8;
/// With more vectors than this in each thread, too few threads fit a multiprocessor.
constexpr int kLightSteps = 5;
/// Splitting a row adds launches, so it must spare each thread at least this many steps.
constexpr int kStepsWorthSplitting = 32;
constexpr int64_t kMaxSplit = 512;
/// Neighbouring threads should cover this many elements, so that a warp reads whole cache lines.
constexpr int kCoalescedElements = 64;
/// In a shorter row, the edges would take about as many steps as the vectors.
constexpr int kMinPeeledVectors = 8;
/// Several blocks of this size share a multiprocessor, so that one loads while another combines.
constexpr int kOverlappingThreads = 256;

struct Vectors {
  int lanes;
  bool peel = false;
};

/// How many steps of a row a thread has registers for. Zero if there is nothing to hold between stages.
int holdable_steps(const Body& body, int lanes, int most = kMaxHeldSteps) {
  int bytes = 0;
  for (const Stage& stage : split_into_stages(body).passes) {
    int reused = 0;
    for (const TermId term : stage.reuses) reused += std::max(4, byte_size(body.terms[term].dtype));
    bytes = std::max(bytes, reused);
  }
  const auto room = static_cast<int>(kHeldShare * static_cast<double>(body.target->register_bytes));
  return bytes == 0 ? 0 : std::clamp(room / (lanes * bytes), 1, most);
}

/// The steps in a row. A bound on a symbolic length counts if it is near the hint, as it lets the row stay in
/// registers.
int64_t planned_steps(const Expr& steps) {
  const int64_t hinted = std::max<int64_t>(1, steps.hint());
  return steps.range().max / 4 <= hinted ? std::max(hinted, steps.range().max) : hinted;
}

Vectors whole_vectors(const Body& body, const Assumptions& assumptions, const GpuInfo& gpu) {
  const AxisOrder order = order_axes(body);
  return {widest_lanes(body, assumptions, order.innermost_is_kept ? order.kept : order.reduced, most_lanes(body, gpu))};
}

/// Nothing unless peeling gives most of the bytes wider vectors than `whole`.
std::optional<Vectors> peeled_vectors(const Body& body, const Assumptions& assumptions, const GpuInfo& gpu,
                                      Vectors whole) {
  const AxisOrder order = order_axes(body);
  int lanes = most_lanes(body, gpu);
  while (lanes > 1 && order.row_length.hint() < kMinPeeledVectors * lanes) lanes /= 2;
  if (order.innermost_is_kept || lanes <= whole.lanes || find_peeling(body, assumptions, lanes).aligned_share < 0.5)
    return {};
  return Vectors{lanes, true};
}

/// An access that stays narrow, such as a norm's weights, gets dearer: a warp's lanes then lie a vector apart. So
/// peeling must give the first vectors or widen them fourfold, and leave few such accesses.
bool plainly_pays(const Body& body, const Assumptions& assumptions, Vectors peeled, Vectors whole) {
  const Peeling peeling = find_peeling(body, assumptions, peeled.lanes);
  return (whole.lanes == 1 || peeled.lanes >= 4 * whole.lanes) && peeling.aligned_share >= 0.9 &&
         peeling.aligned_accesses >= 2 * peeling.other_accesses;
}

int totalled_steps(int lanes) { return lanes >= 4 ? 3 : 8 / lanes; }

/// `Reduction::blocks` for the rest of `how`.
int totalling_blocks(const Body& body, const Reduction& how, const GpuInfo& gpu) {
  constexpr int kMinRowsPerTeam = 8;
  const int64_t useful = divide_up(order_axes(body).row_count.hint(), int64_t{how.teams} * kMinRowsPerTeam);
  // All blocks should run at once, and each point that a thread holds takes several registers.
  const int64_t threads = gpu.resident_threads() / (how.lanes * how.unroll > 16 ? 4 : 2);
  const int64_t resident = threads / (how.team * how.teams * how.cluster);
  const int64_t multiple = how.peel ? std::max(1, how.lanes / how.teams) : 1;
  return static_cast<int>(std::max<int64_t>(1, std::min(useful, resident) / multiple) * multiple);
}

/// Column totals take as many registers as the row does, and each team writes its own. So teams are large and few.
Reduction choose_totalling(const Body& body, const GpuInfo& gpu, Vectors vectors) {
  constexpr int kMaxTeam = 512;
  const int64_t steps = planned_steps(floor_div(order_axes(body).row_length, vectors.lanes));
  const int team = power_of_two(divide_up(steps, totalled_steps(vectors.lanes)), kMaxTeam);
  // Totals in memory cost far more than a few more registers do.
  const int64_t steps_each = divide_up(steps, team);
  const bool held = steps_each <= std::max(kMaxUnroll, totalled_steps(vectors.lanes));
  Reduction how{.across = false,
                .lanes = vectors.lanes,
                .team = team,
                .teams = std::max(1, kBlockThreads / team),
                .unroll = held ? static_cast<int>(steps_each) : std::max(2, 8 / vectors.lanes),
                .split = 1,
                .peel = vectors.peel};
  how.blocks = totalling_blocks(body, how, gpu);
  return how;
}

/// The rows of a reduction, counted in vectors.
struct Rows {
  bool across;
  int64_t count;
  int64_t steps;   ///< in each
  int neighbours;  ///< the threads that read whole cache lines between them
  int max_team;
  int holdable;  ///< steps, by one thread
  /// Whether none is held, and so few lie side by side that the steps of each share cache lines.
  bool are_interleaved;

  bool is_held() const { return steps <= int64_t{max_team} * holdable; }
  bool is_short() const { return !across && steps <= int64_t{kMaxUnroll} * neighbours; }
  bool takes_one_trip() const { return is_held() || is_short(); }
  int64_t threads_to_fill(const GpuInfo& gpu) const { return gpu.resident_threads() / 2 / count; }

  /// The cache serves a short row's later steps, so its threads need only share whole sectors.
  int64_t threads_to_coalesce(int lanes) const {
    if (across) return are_interleaved ? steps / kMaxUnroll : 1;
    return takes_one_trip() ? std::min<int64_t>(steps / 2, lanes / 2) : neighbours;
  }

  int64_t threads_to_hold(int lanes) const {
    const int light_steps = lanes == 1 ? kMaxHeldSteps : kLightSteps;
    return takes_one_trip() ? divide_up(steps, is_held() ? std::min(holdable, light_steps) : light_steps) : 1;
  }

  int64_t threads_to_reread_from_cache(int64_t most_useful) const {
    return is_held() || across ? 1 : std::min(steps / (2 * kMaxUnroll), most_useful);
  }
};

/// Whether the passes are one walk where the row is not held, as those of a variance are.
bool needs_one_walk(const Body& body) {
  const std::vector<Stage> passes = split_into_stages(body).passes;
  return passes.size() == 2 && find_paired_passes(body, passes[0], passes[1]);
}

/// How many points lie in memory before the first step of a reduced axis.
int64_t kept_run(const Body& body) {
  int64_t run = 1;
  for (const int axis : memory_order(body)) run = body.axes[axis].reduced ? 1 : run * body.axes[axis].extent.hint();
  return run;
}

Rows rows_of(const Body& body, int lanes) {
  const AxisOrder order = order_axes(body);
  const bool across = order.innermost_is_kept;
  const int64_t count = std::max<int64_t>(1, order.row_count.hint() / (across ? lanes : 1));
  const int neighbours = std::min(kWarpThreads, kCoalescedElements / lanes);
  const int64_t steps = planned_steps(floor_div(order.row_length, across ? 1 : lanes));
  int holdable = holdable_steps(body, lanes);
  // Threads that share a column combine each lane apart, which costs more than a pair of passes does.
  if (across && steps > holdable && needs_one_walk(body)) holdable = 0;
  const int64_t run = divide_up(kept_run(body), lanes);
  const bool are_interleaved = across && holdable == 0 && run < std::min<int64_t>(neighbours, count);
  return {.across = across,
          .count = count,
          .steps = steps,
          .neighbours = neighbours,
          .max_team =
              across ? 2 * kBlockThreads / power_of_two(are_interleaved ? run : count, neighbours) : kMaxBlockThreads,
          .holdable = holdable,
          .are_interleaved = are_interleaved};
}

/// Small teams have the least to combine, so this is the smallest that meets every need.
int choose_team(const Body& body, const GpuInfo& gpu, const Rows& rows, Vectors vectors) {
  // Peeling adds a wait for the edges, which only other blocks can hide.
  const int64_t most_useful = vectors.peel && repeated_loads(body).empty() ? kOverlappingThreads : rows.max_team;
  const int64_t wanted =
      std::max({rows.threads_to_fill(gpu), rows.threads_to_coalesce(vectors.lanes), rows.threads_to_hold(vectors.lanes),
                rows.threads_to_reread_from_cache(most_useful)});
  return power_of_two(std::min(wanted, rows.steps), rows.max_team);
}

/// Narrow vectors across long columns seldom start where a cache line does. A block that is wide, and takes many steps
/// at once, has the other part of most lines itself.
std::optional<Reduction> in_large_blocks(const Body& body, const GpuInfo& gpu, const Rows& rows, int lanes) {
  constexpr int kTeams = 2 * kWarpThreads;
  constexpr int kTeam = kMaxBlockThreads / kTeams;
  const int64_t steps_each = rows.steps / kTeam;
  const bool is_large =
      rows.count >= kTeams && steps_each >= 2 * kMaxUnroll && rows.count * rows.steps >= 32 * gpu.resident_threads();
  if (!rows.across || rows.neighbours < kWarpThreads || rows.takes_one_trip() || !is_large) return {};
  const int64_t unroll = std::min<int64_t>(steps_each, steps_in_flight(body, lanes, kBytesInFlight, 4 * kMaxUnroll));
  const int64_t parts = gpu.resident_threads() / kMaxBlockThreads / 2 / divide_up(rows.count, kTeams);
  const int64_t split = std::clamp<int64_t>(std::min(parts, steps_each / unroll), 1, kMaxSplit);
  return Reduction{.across = true,
                   .lanes = lanes,
                   .team = kTeam,
                   .teams = kTeams,
                   .unroll = static_cast<int>(unroll),
                   .split = static_cast<int>(split)};
}

Reduction choose_teams(const Body& body, const GpuInfo& gpu, Vectors vectors) {
  if (body.totals_columns()) return choose_totalling(body, gpu, vectors);
  const Rows rows = rows_of(body, vectors.lanes);
  if (const std::optional<Reduction> large = in_large_blocks(body, gpu, rows, vectors.lanes)) return *large;
  const int team = choose_team(body, gpu, rows, vectors);
  const int64_t steps_each = divide_up(rows.steps, team);
  const bool splits = !rows.is_held() && steps_each > kStepsWorthSplitting;
  // Columns that are too few for large blocks still need a whole warp for a cache line.
  const bool is_narrow = rows.across && splits && rows.neighbours == kWarpThreads && team == rows.max_team;
  const int64_t split = splits ? std::min({rows.threads_to_fill(gpu) / team, steps_each / kMaxUnroll, kMaxSplit}) : 1;
  const int steps_a_trip =
      std::max(kMaxUnroll, steps_in_flight(body, vectors.lanes, (is_narrow ? 2 : 1) * kBytesInFlight, 4 * kMaxUnroll));
  const bool has_tall_teams =
      is_narrow || (rows.across && team >= (rows.are_interleaved ? rows.max_team : 2 * rows.neighbours));
  const int threads = has_tall_teams ? 2 * kBlockThreads : block_threads(body, rows.count * team, gpu);
  return {.across = rows.across,
          .lanes = vectors.lanes,
          .team = team,
          .teams = power_of_two(rows.count, std::max(1, threads / team)),
          .unroll = static_cast<int>(rows.takes_one_trip() ? steps_each : std::min<int64_t>(steps_each, steps_a_trip)),
          .split = static_cast<int>(std::max<int64_t>(split, 1)),
          .peel = vectors.peel};
}

/// `how` with its rows in shared memory, if it would read them twice or have a multiprocessor wait for one block.
/// Several blocks must fit there, so that one loads while another combines.
std::optional<Reduction> stashed(const Body& body, Reduction how, const GpuInfo& gpu) {
  if (how.across || body.totals_columns() || how.team < kMaxBlockThreads) return {};
  if (order_axes(body).row_count.hint() < 2 * gpu.multiprocessors) return {};
  how.stash = true;
  how.unroll = kMaxUnroll;
  for (; how.cluster <= kMaxClusterBlocks; how.cluster *= 2) {
    const bool is_alone = how.cluster == 1;
    how.team = is_alone ? 2 * kOverlappingThreads : kOverlappingThreads;
    if (is_legal(body, how, gpu) && gpu.shared_bytes / shared_bytes(body, how) >= (is_alone ? 2 : 3)) return how;
  }
  return {};
}

/// `how` with its columns in the registers of a large block, which is only a cache line or two wide.
std::optional<Reduction> with_columns_held(const Body& body, Reduction how, const GpuInfo& gpu) {
  constexpr int kMaxSteps = 16;
  constexpr int kElementsOfLine = 32;
  const ReductionLayout layout(body, how);
  const int64_t steps = planned_steps(layout.steps);
  const int holdable = holdable_steps(body, how.lanes, kMaxSteps);
  if (holdable == 0) return {};
  how.split = 1;
  // Narrow vectors mean rows that start anywhere in a line, so a wider block wastes less.
  for (const int teams : {how.lanes < 4 ? kWarpThreads : kElementsOfLine / how.lanes, kElementsOfLine / how.lanes}) {
    how.teams = teams;
    how.team = power_of_two(divide_up(steps, holdable), kMaxBlockThreads / teams);
    how.unroll = static_cast<int>(std::min<int64_t>(divide_up(steps, how.team), holdable));
    const bool fills_device = layout.row_vectors.hint() >= int64_t{2} * gpu.multiprocessors * teams;
    if (fills_device && ReductionLayout(body, how).in_registers) return how;
  }
  return {};
}

/// For columns that are walked more than once.
Reduction for_several_walks(const Body& body, Reduction how, const GpuInfo& gpu) {
  if (const std::optional<Reduction> held = with_columns_held(body, how, gpu)) return *held;
  // Each part reads the results of all, which should be little beside its own steps.
  constexpr double kStepsPerResult = 40;
  const ReductionLayout layout(body, how);
  const auto most = static_cast<int64_t>(std::sqrt(static_cast<double>(layout.steps.hint()) / kStepsPerResult));
  const int64_t fewest = divide_up(int64_t{2} * gpu.multiprocessors, divide_up(layout.row_vectors.hint(), how.teams));
  if (most < how.split)
    how.split = static_cast<int>(std::min<int64_t>(how.split, std::max(most / fewest, int64_t{1}) * fewest));
  return how;
}

Reduction choose_with(const Body& body, const GpuInfo& gpu, Vectors vectors) {
  const Reduction how = choose_teams(body, gpu, vectors);
  if (const ReductionLayout layout(body, how);
      how.across && !layout.in_registers && layout.walks.size() > 1 && layout.row_vectors.hint() > 0)
    return for_several_walks(body, how, gpu);
  return stashed(body, how, gpu).value_or(how);
}

}  // namespace

Reduction choose_reduction(const Body& body, const Assumptions& assumptions, const GpuInfo& gpu) {
  const Vectors whole = whole_vectors(body, assumptions, gpu);
  const std::optional<Vectors> peeled = peeled_vectors(body, assumptions, gpu, whole);
  return choose_with(body, gpu, peeled && plainly_pays(body, assumptions, *peeled, whole) ? *peeled : whole);
}

std::vector<Reduction> ways_to_align(const Body& body, const Assumptions& assumptions, const GpuInfo& gpu) {
  const Vectors whole = whole_vectors(body, assumptions, gpu);
  const std::optional<Vectors> peeled = peeled_vectors(body, assumptions, gpu, whole);
  if (!peeled) return {};
  return {choose_with(body, gpu, whole), choose_with(body, gpu, *peeled)};
}

std::vector<Reduction> ways_to_hold(const Body& body, const Reduction& how, const GpuInfo& gpu) {
  const ReductionLayout layout(body, how);
  const bool fills_a_multiprocessor = how.team == kMaxBlockThreads;
  if (how.across || (layout.in_registers && how.cluster == 1 && !fills_a_multiprocessor)) return {};
  if (repeated_loads(body).empty()) return {};
  const int64_t steps = planned_steps(layout.steps);
  std::vector<Reduction> ways;
  if (how.stash) ways.push_back(choose_teams(body, gpu, {how.lanes, how.peel}));
  const auto way = [&](int cluster, int team, int64_t unroll, bool stash) {
    Reduction result{.across = false,
                     .lanes = how.lanes,
                     .team = team,
                     .teams = 1,
                     .unroll = static_cast<int>(unroll),
                     .split = 1,
                     .peel = how.peel,
                     .cluster = cluster,
                     .stash = stash};
    if (body.totals_columns()) result.blocks = totalling_blocks(body, result, gpu);
    return result;
  };

  const int holdable = body.totals_columns() ? totalled_steps(how.lanes) : std::max(1, holdable_steps(body, how.lanes));
  for (int team = kOverlappingThreads; team <= kMaxBlockThreads; team *= 2) {
    const int cluster = power_of_two(divide_up(steps, int64_t{team} * holdable), kMaxClusterBlocks);
    const int64_t steps_each = divide_up(steps, int64_t{team} * cluster);
    if (cluster > 1 && steps_each <= holdable) ways.push_back(way(cluster, team, steps_each, /*stash=*/false));
  }
  for (int cluster = 1; cluster <= kMaxClusterBlocks; cluster *= 2) {
    const Reduction smallest = way(cluster, kOverlappingThreads, kMaxUnroll, /*stash=*/true);
    if (!is_legal(body, smallest, gpu)) continue;
    // The blocks that fit in a multiprocessor's shared memory have as many threads as the largest block.
    const int64_t resident = gpu.shared_bytes / shared_bytes(body, smallest);
    const int team = std::max(kOverlappingThreads, power_of_two(kMaxBlockThreads / resident, kMaxBlockThreads));
    if (steps > int64_t{cluster} * team * kMaxUnroll) ways.push_back(way(cluster, team, kMaxUnroll, /*stash=*/true));
  }
  return ways;
}

}  // namespace fusile::gpu
