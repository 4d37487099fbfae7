#include <algorithm>

#include "backend/cpu/schedules/gemv/gemv.h"

namespace fusile::cpu {
namespace {

/// The products that are worth a thread.
constexpr int64_t kGemvGrain = 1 << 16;
/// Each task computes the activations for itself, which so many features make up for.
constexpr int64_t kMaxFeatures = 512;
/// Across the features, a task reads a piece of each row of the weight. The hardware prefetches only long ones.
constexpr int64_t kMinPieceBytes = 256;
constexpr int64_t kLongPieceBytes = 1024;
constexpr int64_t kMaxPieceBytes = 8192;
constexpr int kPrefetchBytes = 1024;
/// With more rows, arithmetic takes the time. A tile's weights should then stay in the first-level cache for them all.
constexpr int64_t kManyGemvRows = 12;
constexpr int64_t kTileBytes = 24 << 10;

}  // namespace

GemvKnobs gemv_knobs(const Gemv& gemv, const CpuInfo& cpu) {
  const TargetInfo& target = *gemv.body.target;
  const int64_t rows = std::max<int64_t>(gemv.count(gemv.rows).hint(), 1);
  const int64_t features = gemv.count(gemv.features).hint();
  const int64_t outer = std::max<int64_t>(gemv.count(gemv.outer).hint(), 1);
  // Three quarters of the registers hold sums, and the rest the operands.
  const int sums = cpu.vector_registers() * 3 / 4;
  int width = sums >= 24 || rows <= 2 ? 4 : 2;
  // Many rows need more use of each activation. But codes take registers too.
  if (sums >= 24 && gemv.unrolled.empty() && !gemv.across && rows > kManyGemvRows) width = 6;
  const auto height = static_cast<int>(even_part(rows, sums / width));
  int lanes = cpu.lanes();
  // Short groups would leave lanes idle.
  while (!gemv.across && lanes > 4 && known_at_most(gemv.count(gemv.line), lanes / 2)) lanes /= 2;

  const int64_t tasks = divide_up(gemv.across ? cpu.cores : std::max(4 * cpu.cores, 16), outer);
  const int64_t share = divide_up(features, tasks);
  const int bytes = gemv.weight_bytes();
  const int64_t block =
      gemv.across ? std::clamp(share, kMinPieceBytes / bytes, kMaxPieceBytes / bytes) : std::min(share, kMaxFeatures);
  int64_t chunk = keep_bytes(target) / 2 / (rows * byte_size(gemv.dtype()));
  if (rows > kManyGemvRows) chunk = std::min(chunk, kTileBytes / width / bytes);
  const int64_t depth = std::max<int64_t>(gemv.count(gemv.depth).hint(), 1);
  if (depth > chunk) chunk = even_part(depth, chunk);
  const int prefetch = gemv.across && block * bytes >= kLongPieceBytes ? 0 : kPrefetchBytes;
  return {lanes, width,    height,    std::clamp<int64_t>(features, 1, std::max<int64_t>(block, 1)),
          chunk, prefetch, kGemvGrain};
}

Offer choose_gemv(const Bundle& kernel, const CpuInfo& cpu) {
  return encode(gemv_knobs(find_gemv(kernel.body()).value(), cpu));
}

}  // namespace fusile::cpu
