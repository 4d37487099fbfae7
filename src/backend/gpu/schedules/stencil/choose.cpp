// Which tile a stencil takes: the cheapest of a few hundred, by the estimate of tile_cost.h.

#include <algorithm>
#include <bit>

#include "backend/gpu/schedules/choose.h"
#include "backend/gpu/schedules/reduction/choose.h"
#include "backend/gpu/schedules/stencil/stencil.h"
#include "backend/gpu/schedules/stencil/tile_cost.h"
#include "backend/gpu/schedules/stencil/tile_grid.h"

namespace fusile::gpu {
namespace {

/// Of a tile, without its taps and with them.
constexpr int kMaxTilePoints = 64;
constexpr int kMaxTileTaps = 600;
constexpr int kMaxTiledAxes = 3;
constexpr double kMaxTileRegisters = 168;
/// A smaller kernel takes about as long as its launch, under any schedule, and others compile sooner.
constexpr double kManyPoints = 1 << 20;
constexpr double kShortRow = 16;
/// So many threads fill a cache line with their vectors.
constexpr int kBand = 8;

/// The least tile, with so many of the outermost taps left out of it.
Stencil least_tile(const Body& body, const Window& window, size_t cut_taps) {
  Stencil how{std::vector<int>(body.axes.size(), 1), kBlockThreads};
  for (const int tap : std::span(window.taps).subspan(cut_taps))
    how.lengths[tap] = static_cast<int>(body.axes[tap].extent.hint());
  return how;
}

/// Powers of two, and what divides the axis or nearly does.
std::vector<int> lengths_for(const Expr& extent, int period) {
  std::vector<int> lengths{1};
  for (int length = 2; length <= std::min<int64_t>(16, extent.hint()); ++length) {
    const bool suits = std::has_single_bit<unsigned>(length / period) || exact_div(extent, length);
    if (length % period == 0 && suits) lengths.push_back(length);
  }
  if (period > 1 && lengths.size() > 1) lengths.erase(lengths.begin());
  return lengths;
}

/// Shares a long loop among enough threads to fill the device. So many of a warp's lie along the innermost axis.
Stencil with_teams(const Body& body, Stencil how, std::span<const int> order, int neighbours, const GpuInfo& gpu) {
  constexpr int64_t kMinTrips = 4;
  const int64_t rows = TileGrid(body, how, order, ~body.reduced_axes()).count().hint();
  const int64_t tiles = TileGrid(body, how, order, body.reduced_axes()).count().hint();
  const int64_t sharers = std::max<int64_t>(1, std::min(gpu.resident_threads() / rows, tiles / kMinTrips));
  if (lies_across(body, how, order)) {
    int teams = power_of_two(rows, neighbours);
    while (teams > kBand && 8 * (round_up(rows, teams) - rows) > rows) teams /= 2;
    how.team = power_of_two(sharers, how.threads / teams);
  } else {
    how.team = power_of_two(std::max(sharers, std::min<int64_t>(tiles, neighbours)),
                            neighbours < kWarpThreads ? neighbours : how.threads);
  }
  how.split = static_cast<int>(std::max<int64_t>(1, sharers / how.team));
  return how;
}

struct RatedTile {
  Stencil how;
  TileCost::Estimate estimate;
};

std::vector<RatedTile> rated_tiles(const Bundle& kernel, const GpuInfo& gpu) {
  const Body& body = kernel.body();
  const Window window = find_window(body).value();
  const TileCost cost(kernel, gpu);
  std::vector<int> axes = cost.order();
  std::erase_if(axes, [&](int axis) { return std::ranges::count(window.taps, axis) > 0; });
  // An axis that counts the phases of a stride has one length, and is tiled besides.
  const auto is_phase = [&](int axis) { return body.axes[axis].extent == cost.period(axis); };
  const auto others = std::stable_partition(axes.begin(), axes.end(), is_phase);
  if (axes.end() - others > kMaxTiledAxes) axes.erase(others, axes.end() - kMaxTiledAxes);
  const bool has_long_loop = (body.reduced_axes() & ~set_of(window.taps)) != 0;

  // Where layouts cross, a trip that reads part of a cache line leaves the rest for much later.
  const Access largest = std::ranges::max(accesses(body), {}, &Access::bytes);
  const int line_length = std::min(kWidestAccess / byte_size(body.buffers[largest.buffer].dtype), kBand);

  std::vector<RatedTile> rated;
  const auto rate = [&](Stencil how) {
    if (has_long_loop) how = with_teams(body, how, cost.order(), window.crosses ? kBand : kWarpThreads, gpu);
    if (!is_legal(body, how) || (has_long_loop && window.crosses && how.lengths[axes.back()] < line_length)) return;
    RatedTile best{how, cost.estimate(how)};
    if (best.estimate.registers > kMaxTileRegisters) return;
    // A band suits tensors that disagree about the innermost axis.
    how.band = kBand;
    if (const TileCost::Estimate banded = cost.estimate(how); banded.cycles < 0.95 * best.estimate.cycles)
      best = {how, banded};
    rated.push_back(best);
  };
  const std::function<void(Stencil, size_t, int)> grow = [&](Stencil how, size_t next, int room) {
    if (next == axes.size()) return rate(how);
    const int axis = axes[next];
    for (const int length : lengths_for(body.axes[axis].extent, cost.period(axis))) {
      how.lengths[axis] = length;
      if (length <= room) grow(how, next + 1, room / length);
    }
  };
  for (size_t cut = 0; cut < std::max<size_t>(window.taps.size(), 1); ++cut) {
    const auto taps = static_cast<int>(point_count(body, set_of(std::span(window.taps).subspan(cut))));
    grow(least_tile(body, window, cut), 0, std::min(kMaxTilePoints, kMaxTileTaps / taps));
  }
  if (const Stencil least = least_tile(body, window, 0); rated.empty())
    rated.push_back({has_long_loop ? with_teams(body, least, cost.order(), kWarpThreads, gpu) : least, {}});
  std::ranges::stable_sort(rated, {}, [](const RatedTile& each) { return each.estimate.cycles; });
  return rated;
}

/// Whether `pointwise` would spend more time on a spelled window's instructions than on memory. If not it is as fast,
/// and its vectors stay aligned whatever the length of a row.
bool is_bound_by_work(const Bundle& kernel, const GpuInfo& gpu) {
  constexpr double kWorkOfNarrowAccess = 3;
  constexpr double kWorkOfPosition = 20;
  /// Of the peak rate. With more, the work shows.
  constexpr double kHiddenShare = 0.55;
  const Body& body = kernel.body();
  const int lanes = choose_untiled(body, kernel.assumptions(), gpu).lanes;
  const size_t narrow = lanes == 1 ? accesses(body).size()
                                   : narrow_accesses(body, kernel.assumptions(), memory_order(body), lanes).size();
  const double addressing = kWorkOfNarrowAccess * static_cast<double>(narrow) + kWorkOfPosition / lanes;
  double bytes = 0;
  for (const Body::Buffer& buffer : body.buffers)
    bytes += static_cast<double>(buffer.span.hint() * byte_size(buffer.dtype));
  return (total_work(body) + addressing * point_count(body, ~AxisSet{0})) / body.target->additions_per_second >
         kHiddenShare * bytes / gpu.bytes_per_second;
}

/// Whether `reduction` would load each row an element at a time.
bool has_short_odd_rows(const Body& body, const Window& window) {
  const int tap = window.taps.back();
  const auto is_unaligned = [&](const Access& access) {
    const int64_t row_bytes = body.axes[tap].extent.hint() * byte_size(body.buffers[access.buffer].dtype);
    return !access.is_store && hinted_stride(body, access, tap) == 1 && row_bytes % (kWidestAccess / 2) != 0;
  };
  return point_count(body, set_of(window.taps)) <= kShortRow && std::ranges::any_of(accesses(body), is_unaligned);
}

bool is_worth_tiling(const Bundle& kernel, const Window& window, const GpuInfo& gpu) {
  const Body& body = kernel.body();
  const double points = point_count(body, ~AxisSet{0});
  if (!body.has_reduction())
    return points >= kManyPoints / 4 && (window.overlaps || body.stores.size() == 1) && is_bound_by_work(kernel, gpu);
  if (window.crosses) return points >= kManyPoints / 16;
  // Threads that each store whole rows lie too far apart.
  const auto has_whole_rows = [&](const Body::Store& store) { return (store.axes & body.reduced_axes()) != 0; };
  if (std::ranges::any_of(body.stores, has_whole_rows)) return false;
  return window.overlaps || (points >= kManyPoints && has_short_odd_rows(body, window));
}

}  // namespace

bool is_stencil(const Bundle& kernel) {
  const std::optional<Window> window = kernel.is_single() ? find_window(kernel.body()) : std::nullopt;
  return window && is_legal(kernel.body(), least_tile(kernel.body(), *window, 0));
}

Offer choose_stencil(const Bundle& kernel, const GpuInfo& gpu) {
  if (!is_worth_tiling(kernel, find_window(kernel.body()).value(), gpu)) return Refusal{};
  return encode(rated_tiles(kernel, gpu)[0].how);
}

void vary_stencil(const Bundle& kernel, const Schedule& schedule, const GpuInfo& gpu, Neighbours& neighbours) {
  constexpr size_t kTilesTried = 8;
  const Body& body = kernel.body();
  const Stencil how = stencil_in(schedule, body);
  const std::vector<RatedTile> rated = rated_tiles(kernel, gpu);
  for (const RatedTile& other : std::span(rated).first(std::min(kTilesTried, rated.size())))
    neighbours.add(encode(other.how));
  neighbours.scale("threads", 2, std::max(how.team, 64), 256);
  neighbours.set("band", how.band == 0 ? kBand : 0);
  if (how.team > 1) neighbours.scale("split", 2, 1, gpu.resident_threads() / how.team);
  neighbours.add(body.has_reduction() ? encode(choose_reduction(body, kernel.assumptions(), gpu))
                                      : encode(choose_untiled(body, kernel.assumptions(), gpu)));
}

}  // namespace fusile::gpu
