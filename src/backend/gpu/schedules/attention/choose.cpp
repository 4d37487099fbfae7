#include <algorithm>

#include "backend/gpu/schedules/attention/attention.h"
#include "backend/gpu/schedules/attention/staged_product.h"

namespace fusile::gpu {
namespace {

constexpr int kWarps = 4;
/// Wider blocks leave a thread too few registers.
constexpr int64_t kMaxWidth = 128;
/// `mma.sync` has this shape since Ampere.
constexpr int kFirstWithMma = 80;
/// So many blocks on a multiprocessor hide each other's loads.
constexpr int64_t kResidentBlocks = 4;
constexpr int64_t kBlocksOfPart = 2;
/// For the votes and the proofs.
constexpr int64_t kFlagBytes = 2 * kMaxBlockThreads;

int width_for(const Expr& count) {
  return static_cast<int>(std::clamp<int64_t>(round_up(count.hint(), kUnit), kUnit, kMaxWidth));
}

}  // namespace

bool fits(const Attention& attention, const FlashAttention& how, const GpuInfo& gpu) {
  int64_t bytes = kFlagBytes;
  for (const Gemm& gemm : attention.of_keys) bytes += staged_bytes(element_of(gemm, how.mma), how.keys, how.depth);
  for (const Gemm& gemm : attention.of_values) bytes += staged_bytes(element_of(gemm, how.mma), how.features, how.keys);
  return bytes <= gpu.shared_bytes;
}

Offer choose_attention(const Bundle& kernel, const GpuInfo& gpu) {
  const Attention attention = find_attention(kernel.body()).value();
  FlashAttention how{.warps = kWarps,
                     .tiles = 1,
                     .keys = kUnit,
                     .depth = width_for(attention.count(attention.depth())),
                     .features = width_for(attention.count(attention.features)),
                     .parts = 1,
                     .mma = gpu.architecture >= kFirstWithMma};
  const int64_t queries = attention.count(attention.queries()).hint();
  const int64_t keys = attention.count(attention.keys()).hint();
  const int64_t heads = std::max<int64_t>(attention.count(attention.outer()).hint(), 1);
  const auto blocks = [&](int tiles) {
    return heads * std::max<int64_t>(divide_up(queries, kTileRows * tiles * kWarps), 1);
  };
  const int64_t wanted = kResidentBlocks * gpu.multiprocessors;
  if (attention.of_keys.size() == 1 && is_half(element_of(attention.of_keys[0], how.mma))) {
    how.keys = keys > kUnit ? 2 * kUnit : kUnit;
    // A second tile halves the loads from shared memory.
    how.tiles =
        2 * std::max(how.depth, how.features) <= kMaxWidth && queries > kTileRows * kWarps && blocks(2) >= wanted ? 2
                                                                                                                  : 1;
  }
  if (attention.score != kNoTerm && queries <= kTileRows) {
    const int64_t most = std::max<int64_t>(keys / (kBlocksOfPart * how.keys), 1);
    how.parts = static_cast<int>(std::min(divide_up(wanted, blocks(1)), most));
  }
  while (!fits(attention, how, gpu)) (how.depth > how.features ? how.depth : how.features) -= kUnit;
  return encode(how);
}

}  // namespace fusile::gpu
