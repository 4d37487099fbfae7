#include <algorithm>
#include <bit>

#include <tuple>
#include <utility>
#include "backend/gpu/schedules/choose.h"
#include "backend/gpu/schedules/gemv/layout.h"
#include "backend/gpu/schedules/horizontal/horizontal.h"

namespace fusile::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kMaxWarps = 32;
/// More weights than this in one trip of the loop take NVRTC long, and spill.
constexpr int64_t kMaxWeightsPerTrip = 128;

/// The knobs of one warp, and what follows from them.
struct Warp {
  GemvKnobs how;
  int64_t rows;
  int64_t teams;  ///< in the whole grid
  int64_t units;  ///< of the depth
  bool is_light;  ///< it has few registers for sums, so a multiprocessor holds `kMaxWarps` such
  bool has_plain_weights;
};

Warp choose_warp(const Gemv& gemv, const GpuInfo& gpu) {
  const int64_t rows = std::max<int64_t>(gemv.count(gemv.rows).hint(), 1);
  const int64_t features = std::max<int64_t>(gemv.count(gemv.features).hint() * gemv.count(gemv.outer).hint(), 1);
  const int64_t products = std::ssize(gemv.products);
  GemvKnobs how{.lanes = kWidestAccess / gemv.weight_bytes(),
                .split = 1,
                .teams = 1,
                .tiles = 1,
                .early = gpu.starts_kernels_early};
  how.mma = gemv.narrow_dtype && gpu.has_mma();
  how.rows = static_cast<int>(how.mma ? rows : even_part(rows, 8));
  if (gemv.across) {
    how.lanes = std::min(how.lanes, rows > 8 ? 4 : 8);
    while (how.lanes > 2 && features < int64_t{6} * how.lanes * gpu.multiprocessors) how.lanes /= 2;
  } else {
    while (how.lanes > 2 && known_at_most(gemv.count(gemv.line), how.lanes / 2)) how.lanes /= 2;
    // Each warp reads the activations for itself, so more rows need more features to pay for that.
    if (rows > 8 && products == 1 && features >= int64_t{24} * gpu.multiprocessors) how.tiles = 2;
  }
  const GemvLayout layout(gemv, how, gpu);
  const int64_t weights = products * layout.features_of_thread * layout.fragment_size();
  const bool is_light = !gemv.across && layout.live_rows <= (how.mma ? 8 : 2);
  how.unroll = static_cast<int>(std::bit_floor<uint64_t>(std::clamp<int64_t>(kMaxWeightsPerTrip / weights, 1, 4)));
  if (is_light) how.unroll = std::min(how.unroll, products == 1 || weights <= 32 ? 2 : 1);
  how.staged = is_light && !gemv.has_plain_activations();
  return {how,
          rows,
          divide_up(features, layout.features()),
          layout.units().hint(),
          is_light,
          gemv.weight_bytes() >= 2 && layout.codes == 1};
}

/// Several small blocks on each multiprocessor.
void spread_blocks(GemvKnobs& how, const Warp& warp, bool across, const GpuInfo& gpu) {
  // If all blocks are resident at once, they had better fill the multiprocessors, or some would get more than others.
  const int64_t wanted = warp.teams > 2 * gpu.multiprocessors ? kWarps
                         : warp.teams > gpu.multiprocessors   ? 2 * kWarps
                                                              : kMaxWarps;
  const int most = across && warp.rows <= 8 ? kMaxWarps : 2 * kWarps;
  how.split = std::min(power_of_two(wanted, most), power_of_two(divide_up(warp.units, 2), most));
  how.teams = std::max(kWarps / 2 / how.split, 1);
  const bool is_small = how.split * how.teams <= kWarps;
  how.resident = is_small || (warp.teams > gpu.multiprocessors && warp.rows <= 8) ? 2 : 1;
}

/// One block on each multiprocessor, in as few waves as can be. Each wave waits for its first weights, for its norms
/// and for its last warp, and a wave that is nearly empty reads far below the memory's rate.
void fill_multiprocessors(GemvKnobs& how, const Warp& warp, const Bundle& kernel, const GpuInfo& gpu) {
  constexpr int kMaxTeams = kMaxWarps / 2;
  std::vector<std::pair<int64_t, int64_t>> matrices;  // how many, and the teams of each
  for (const Bundle::Family& family : kernel.families) {
    const Gemv gemv = find_gemv(family.body).value();
    const int64_t outer = std::max<int64_t>(gemv.count(gemv.outer).hint(), 1);
    matrices.emplace_back(family.members * outer, divide_up(choose_warp(gemv, gpu).teams, outer));
  }
  const auto blocks = [&](int64_t teams_of_block) {
    int64_t count = 0;
    for (const auto& [number, teams] : matrices) count += number * divide_up(teams, teams_of_block);
    return count;
  };
  const int64_t room = round_up(blocks(kMaxTeams), gpu.multiprocessors);
  how.teams = static_cast<int>(std::min<int64_t>(divide_up(blocks(1), room), kMaxTeams));
  while (blocks(how.teams) > room) ++how.teams;
  how.split = std::min(static_cast<int>(std::bit_floor<unsigned>(kMaxWarps / how.teams)),
                       power_of_two(divide_up(warp.units, 2), kMaxWarps));
  // Memory idles while a block stages its rows. With plain weights there is time to compute them on the way instead.
  if (warp.has_plain_weights && warp.rows > how.teams + 1) how.staged = false;
  // Where there is nothing to stage, smaller blocks give way to the next kernel sooner.
  if (!how.staged && how.split >= kWarps / 2) how.resident = std::exchange(how.teams, 1);
}

GemvKnobs with_whole_trip(GemvKnobs how, const Warp& warp) {
  while (how.unroll > 1 && int64_t{how.unroll} * how.split > warp.units) how.unroll /= 2;
  return how;
}

}  // namespace

GemvKnobs gemv_knobs_beside(const GemvKnobs& first, const Gemv& gemv, const GpuInfo& gpu) {
  const Warp warp = choose_warp(gemv, gpu);
  GemvKnobs how = warp.how;
  std::tie(how.split, how.teams, how.early, how.resident) =
      std::tie(first.split, first.teams, first.early, first.resident);
  how.staged = first.staged;
  return with_whole_trip(how, warp);
}

Offer choose_gemv(const Bundle& kernel, const GpuInfo& gpu) {
  const Gemv gemv = find_gemv(kernel.body()).value();
  const Warp warp = choose_warp(gemv, gpu);
  GemvKnobs how = warp.how;
  const auto is_light = [&](const Bundle::Family& family) {
    return choose_warp(find_gemv(family.body).value(), gpu).is_light;
  };
  if (std::ranges::all_of(kernel.families, is_light)) {
    fill_multiprocessors(how, warp, kernel, gpu);
  } else {
    spread_blocks(how, warp, gemv.across, gpu);
  }
  how = with_whole_trip(how, warp);
  how.table_words = kernel.is_single() ? 0 : table_words_for(kernel, gpu);
  return encode(how);
}

}  // namespace fusile::gpu
