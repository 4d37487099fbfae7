#include "backend/cpu/schedules/choose.h"

#include <algorithm>
#include <bit>
#include <set>

#include "backend/cpu/schedules/pairs.h"

namespace fusile::cpu {
namespace {

/// Below this much work, waking another thread costs more than it saves.
constexpr double kMinSecondsPerThread = 3e-6;
/// Large enough to hide the cost of locating a tile, and small enough to share tiles evenly and to sum one in float32.
constexpr int64_t kTilePoints = 4096;
constexpr int64_t kMinRowsPerPart = 32;
/// Column sums walk this many rows at once, so that they seldom touch their totals.
constexpr int64_t kRowsAtOnce = 8;

int64_t hinted_count(const Body& body, std::span<const int> axes) {
  return std::max<int64_t>(element_count(extents(body, axes)).hint(), 1);
}

double bytes_moved(const Body& body) {
  double bytes = 0;
  for (const Access& access : accesses(body)) bytes += access.bytes;
  return bytes;
}

double all_points(const Body& body) { return std::max(point_count(body, ~AxisSet{0}), 1.0); }
double work_per_point(const Body& body) { return total_work(body) / all_points(body); }

/// Lines are as long as memory allows. Very short ones waste lanes, so heavy arithmetic takes in one more axis, and
/// pays for that with gathers.
int inner_axes_of(const Body& body, std::span<const int> axes, int lanes) {
  constexpr double kWorkPerGatheredLane = 8;
  const int merged = mergeable_suffix(body, axes);
  // A guard, as of padding, would have to divide each lane's position to find its own axis.
  const auto is_guard = [&](const Term& term) {
    return term.as<term::NonNegative>() != nullptr && (term.axes & set_of(axes.last(merged))) != 0;
  };
  for (int fewer = 1; fewer < merged && std::ranges::any_of(body.terms, is_guard); ++fewer) {
    if (hinted_count(body, axes.last(fewer)) >= int64_t{4} * lanes) return fewer;
  }
  if (merged == std::ssize(axes)) return merged;
  const auto length = static_cast<double>(hinted_count(body, axes.last(merged)));
  const double gathers = static_cast<double>(accesses(body).size()) * kWorkPerGatheredLane;
  const bool flatten = work_per_point(body) / lanes + gathers < work_per_point(body) / length;
  return flatten ? merged + 1 : merged;
}

/// Sets the knobs that lay vectors and tiles along `axes`, and returns the length of a line.
int64_t lay_lines(const Body& body, std::span<const int> axes, int lanes, Knobs& knobs) {
  const int inner_axes = inner_axes_of(body, axes, lanes);
  const int64_t length = hinted_count(body, axes.last(inner_axes));
  const int64_t longest = std::max<int64_t>(element_count(extents(body, axes.last(inner_axes))).range().max, 1);
  knobs.inner_axes = std::max(inner_axes, 1);
  knobs.lanes = static_cast<int64_t>(std::bit_ceil<uint64_t>(std::min<int64_t>(lanes, longest)));
  knobs.columns = kTilePoints;
  knobs.rows = std::max<int64_t>(kTilePoints / length, 1);
  knobs.grain = grain_of(body, std::min(knobs.lanes, length));
  knobs.stream = streams(body, length) ? 1 : 0;
  knobs.prefetch =
      prefetch_distance(body, std::max(length, hinted_count(body, axes.last(mergeable_suffix(body, axes)))));
  return length;
}

/// How many tasks a reduction with few is cut into.
int64_t split_tasks(const Body& body) { return 4 * few_tasks(*body.target); }

int64_t split_of(const Body& body, int64_t tasks, int64_t most) {
  if (tasks >= few_tasks(*body.target)) return 1;
  return std::clamp<int64_t>(most, 1, split_tasks(body) / std::max<int64_t>(tasks, 1));
}

Knobs for_pointwise(const Body& body, const AxisOrder& order, int lanes) {
  Knobs knobs;
  if (stores_pairs(body, order.kept)) {
    lay_lines(body, std::span(order.kept).first(order.kept.size() - 1), lanes, knobs);
    return knobs;
  }
  const int64_t length = lay_lines(body, order.kept, lanes, knobs);
  // Long chains of arithmetic wait for each other's results. Two registers to a vector interleave two such chains.
  // But the many taps of a window in float64 would then not fit the registers.
  const auto is_wide = [&](const Access& access) { return body.buffers[access.buffer].dtype == DType::Float64; };
  if (lanes <= 8 && work_per_point(body) >= 24 && length % (2 * lanes) == 0 && all_points(body) >= 8 * kTilePoints &&
      std::ranges::count_if(accesses(body), is_wide) <= 8)
    knobs.lanes = 2 * knobs.lanes;
  // Light work on 16-bit elements is bound by its loads and stores, which should each fill a register.
  const auto is_narrow = [](const Body::Buffer& buffer) { return byte_size(buffer.dtype) <= 2; };
  if (work_per_point(body) < 24 && std::ranges::all_of(body.buffers, is_narrow) && length >= 16 * lanes)
    knobs.lanes = 2 * lanes;
  return knobs;
}

Knobs for_ordered(const Body& body, const AxisOrder& order, int lanes) {
  constexpr int64_t kCacheLinePoints = 16;
  Knobs knobs;
  if (order.innermost_is_kept) {
    // Threads can only share the free axes, so few lines are cut into strips.
    const int64_t length = lay_lines(body, order.kept, lanes, knobs);
    const bool few_lines = hinted_count(body, order.kept) / length < few_tasks(*body.target);
    const auto strip = static_cast<int64_t>(std::bit_ceil<uint64_t>(few_lines ? length / 4 : length));
    knobs.columns = std::clamp(strip, 4 * std::max(kCacheLinePoints, knobs.lanes), kTilePoints / 4);
  }
  knobs.rows = 1;
  knobs.stream = 0;
  knobs.grain = grain_of(body, knobs.lanes);
  if (!order.innermost_is_kept && body.scan() != kNoTerm && hinted_count(body, body.ordered_axes()) >= lanes) {
    knobs.lanes = lanes;
    knobs.columns = 2 * lanes;
  }
  return knobs;
}

Knobs for_rows(const Body& body, const AxisOrder& order, int lanes) {
  Knobs knobs{.keep_bytes = keep_bytes(*body.target), .prefetch_pass = 2};
  const int64_t length = lay_lines(body, order.reduced, lanes, knobs);
  // Cheap passes are bound by the latency of their accumulators.
  if (length >= 8 * knobs.lanes) knobs.unroll = work_per_point(body) < 64 ? 4 : 2;
  knobs.split = split_of(body, hinted_count(body, order.kept), hinted_count(body, order.reduced) / (8 * kTilePoints));
  // A row that stays in the cache is cheaper to read again than to rescale.
  const int64_t row_length = hinted_count(body, order.reduced);
  knobs.online = row_length * byte_size(DType::Float32) > body.target->core_cache_bytes ? 1 : 0;
  if (body.totals_columns()) {
    // A part sums in float32, and has totals of its own to write.
    const int64_t rows = hinted_count(body, order.kept);
    knobs.split = 1;
    knobs.parts =
        std::clamp(rows / kMinRowsPerPart, std::min<int64_t>(rows, 2), std::max(split_tasks(body), rows / kTilePoints));
  }
  return knobs;
}

Knobs for_columns(const Body& body, const AxisOrder& order, int lanes) {
  constexpr int64_t kStripPoints = 1024;
  constexpr int64_t kMinRowsPerSplit = 64;
  constexpr int64_t kMinPrefetchedStrip = 32;  // narrower ones are read in order
  Knobs knobs{.across = 1};
  const int64_t length = lay_lines(body, order.kept, lanes, knobs);
  const int64_t strip = std::min(length, kStripPoints);
  const int64_t rows = hinted_count(body, order.reduced);
  knobs.columns = kStripPoints;
  knobs.prefetch_below = strip >= kMinPrefetchedStrip && bytes_moved(body) >= cached_bytes(*body.target) ? 1 : 0;
  knobs.rows = strip <= 64 && knobs.prefetch_below == 0 ? 4 * kRowsAtOnce : kRowsAtOnce;
  knobs.split = split_of(body, hinted_count(body, order.kept) / strip,
                         std::min(rows / kMinRowsPerSplit, rows * strip / (8 * kTilePoints)));
  return knobs;
}

}  // namespace

bool is_large_load(const Body& body, const Access& access) {
  return !access.is_store && access.bytes > static_cast<double>(body.target->core_cache_bytes);
}

int64_t grain_of(const Body& body, int64_t lanes) {
  const double seconds = seconds_on_one_core(total_work(body) / static_cast<double>(lanes), bytes_moved(body));
  return seconds == 0 ? 1 : static_cast<int64_t>(all_points(body) * kMinSecondsPerThread / seconds) + 1;
}

/// A streaming store saves reading the cache line that it overwrites, unless the kernel reads that anyway.
bool streams(const Body& body, int64_t line_length, int copies) {
  constexpr int64_t kMinLineLength = 64;
  const int element_bytes = byte_size(body.buffers[body.stores[0].buffer].dtype);
  const bool fills_lines =
      line_length * element_bytes % kCacheLineBytes == 0 || has_rare_ends(line_length, element_bytes);
  return line_length >= kMinLineLength && fills_lines && copies * bytes_moved(body) >= streaming_bytes(*body.target) &&
         std::ranges::none_of(body.buffers, &Body::Buffer::shares_memory);
}

/// The hardware prefetcher stops at each page, and arithmetic keeps the core from running ahead to the next one. Many
/// streams would evict one another, and past a short line may lie data that the kernel never reads.
int64_t prefetch_distance(const Body& body, int64_t line_length, int copies) {
  constexpr int64_t kDistance = 1024;
  constexpr int kMostStreams = 4;
  std::set<int> sources;
  for (const Access& access : accesses(body)) {
    if (is_large_load(body, access)) sources.insert(access.buffer);
  }
  const bool pays = copies * bytes_moved(body) >= cached_bytes(*body.target) && line_length >= kDistance / 2 &&
                    sources.size() <= kMostStreams;
  return pays ? kDistance : 0;
}

bool has_rare_ends(int64_t line_length, int element_bytes) {
  // The vectors of narrow elements are less than a cache line, so even the streaming ones leave some half written.
  return line_length >= (element_bytes >= 4 ? 256 : 2048);
}

Knobs choose_knobs(const Body& body, int lanes) {
  const AxisOrder order = order_axes(body);
  if (body.is_ordered()) return for_ordered(body, order, lanes);
  if (!body.has_reduction()) return for_pointwise(body, order, lanes);
  return reduction_knobs(body, lanes, order.innermost_is_kept && !body.totals_columns());
}

Knobs reduction_knobs(const Body& body, int lanes, bool across) {
  return (across ? for_columns : for_rows)(body, order_axes(body), lanes);
}

}  // namespace fusile::cpu
