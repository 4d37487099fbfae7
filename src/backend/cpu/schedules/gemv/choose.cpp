#include <algorithm>

#include "backend/cpu/schedules/gemv/gemv.h"

namespace fusile::cpu {
namespace {

/// The products that are worth a thread.
constexpr int64_t kGrain = 1 << 16;
/// Each task computes the activations for itself, which so many features make up for.
constexpr int64_t kMaxFeatures = 512;
/// Across the features, a task reads a piece of each row of the weight. Shorter pieces waste the memory's time.
constexpr int64_t kMinPieceBytes = 512;
constexpr int64_t kMaxPieceBytes = 4096;

}  // namespace

GemvKnobs gemv_knobs(const Gemv& gemv, const CpuInfo& cpu, int lanes) {
  const TargetInfo& target = *gemv.body.target;
  const int64_t rows = std::max<int64_t>(gemv.count(gemv.rows).hint(), 1);
  const int64_t features = gemv.count(gemv.features).hint();
  const int64_t outer = std::max<int64_t>(gemv.count(gemv.outer).hint(), 1);
  // Three quarters of the registers hold sums, and the rest the operands.
  const int sums = cpu.vector_registers() * 3 / 4;
  const int width = sums >= 24 || rows <= 2 ? 4 : 2;
  const auto height = static_cast<int>(divide_up(rows, divide_up(rows, sums / width)));
  // Short groups would leave lanes idle.
  while (!gemv.across && lanes > 4 && known_at_most(gemv.count(gemv.line), lanes / 2)) lanes /= 2;

  const int64_t tasks = divide_up(gemv.across ? 2 * cpu.cores : std::max(4 * cpu.cores, 16), outer);
  const int64_t share = divide_up(features, tasks);
  const int bytes = gemv.weight_bytes();
  const int64_t block =
      gemv.across ? std::clamp(share, kMinPieceBytes / bytes, kMaxPieceBytes / bytes) : std::min(share, kMaxFeatures);
  const int64_t chunk = keep_bytes(target) / 2 / (rows * byte_size(gemv.dtype()));
  return {lanes, width, height, std::clamp<int64_t>(features, 1, std::max<int64_t>(block, 1)), chunk, true, kGrain};
}

Offer choose_gemv(const Bundle& kernel, const CpuInfo& cpu) {
  return encode(gemv_knobs(find_gemv(kernel.body()).value(), cpu, cpu.lanes()));
}

}  // namespace fusile::cpu
