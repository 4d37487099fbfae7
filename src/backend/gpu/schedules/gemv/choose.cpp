#include <algorithm>
#include <bit>

#include "backend/gpu/schedules/choose.h"
#include "backend/gpu/schedules/gemv/gemv.h"
#include "backend/gpu/schedules/horizontal/horizontal.h"

namespace fusile::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kMaxWarps = 32;
/// More weights than this in one trip of the loop take NVRTC long, and spill.
constexpr int64_t kMaxWeightsPerTrip = 128;

}  // namespace

GemvKnobs gemv_knobs(const Gemv& gemv, const GpuInfo& gpu, std::optional<int> warps) {
  const int64_t rows = std::max<int64_t>(gemv.count(gemv.rows).hint(), 1);
  const int64_t features = gemv.count(gemv.features).hint() * gemv.count(gemv.outer).hint();
  const int64_t codes = gemv.count(gemv.unrolled).hint();
  const int64_t products = std::ssize(gemv.products);
  GemvKnobs how{.lanes = kWidestAccess / gemv.weight_bytes(), .tiles = 1, .early = gpu.starts_kernels_early};
  how.mma = gemv.narrow_dtype && gpu.architecture >= 80;
  how.rows = static_cast<int>(how.mma ? rows : even_part(rows, 8));
  if (gemv.across) {
    how.lanes = std::min(how.lanes, rows > 8 ? 4 : 8);
    while (how.lanes > 2 && features < int64_t{6} * how.lanes * gpu.multiprocessors) how.lanes /= 2;
  } else {
    while (how.lanes > 2 && known_at_most(gemv.count(gemv.line), how.lanes / 2)) how.lanes /= 2;
    // Each warp reads the activations for itself, so more rows need more features to pay for that.
    if (rows > 8 && products == 1 && features >= int64_t{24} * gpu.multiprocessors) how.tiles = 2;
  }
  const int64_t of_thread = gemv.across ? how.lanes : 2 * how.tiles;
  const int64_t depth_of_thread = gemv.across ? std::max<int64_t>(4, codes) : how.lanes * codes;
  const int64_t units = divide_up(gemv.count(gemv.depth).hint(), 4 * depth_of_thread);
  const int64_t weights_per_unit = products * of_thread * depth_of_thread;
  how.unroll =
      static_cast<int>(std::bit_floor<uint64_t>(std::clamp<int64_t>(kMaxWeightsPerTrip / weights_per_unit, 1, 4)));

  // With few registers for sums, more blocks hide the latency better than longer trips do.
  const bool is_light = how.mma && !gemv.across && rows <= 8;
  if (is_light) how.unroll = std::min(how.unroll, products == 1 ? 2 : 1);

  // If all blocks are resident at once, they had better fill the multiprocessors, or some would get more than others.
  const int64_t teams = divide_up(std::max<int64_t>(features, 1), 8 * of_thread);
  const int64_t wanted = teams > 2 * gpu.multiprocessors ? kWarps
                         : teams > gpu.multiprocessors   ? 2 * kWarps
                                                         : kMaxWarps;
  const int most = warps.value_or(gemv.across && rows <= 8 ? kMaxWarps : 2 * kWarps);
  how.split = std::min(power_of_two(wanted, most), power_of_two(divide_up(units, 2), most));
  while (how.unroll > 1 && how.unroll * how.split > units) how.unroll /= 2;
  how.teams = std::max(warps.value_or(kWarps / 2) / how.split, 1);
  if (how.split * how.teams <= kWarps) {
    how.resident = is_light ? 3 : 2;
  } else {
    how.resident = teams > gpu.multiprocessors && rows <= 8 ? 2 : 1;
  }
  return how;
}

Offer choose_gemv(const Bundle& kernel, const GpuInfo& gpu) {
  GemvKnobs how = gemv_knobs(find_gemv(kernel.body()).value(), gpu);
  how.table_words = kernel.is_single() ? 0 : table_words_for(kernel, gpu);
  return encode(how);
}

}  // namespace fusile::gpu
