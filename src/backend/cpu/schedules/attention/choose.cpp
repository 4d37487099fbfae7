#include <algorithm>
#include <numeric>

#include "backend/cpu/schedules/attention/attention.h"

namespace fusile::cpu {
namespace {

/// Keys and values are packed once for so many queries, and the sums of those stay in a core's own cache.
constexpr int64_t kMaxQueries = 288;
constexpr int64_t kMaxKeys = 256;
constexpr int64_t kMaxHeadSize = 512;
constexpr int64_t kMaxAttentionHeight = 12;
/// Packing a key and its value takes as long as multiplying them with so many queries.
constexpr int64_t kCostOfPacking = 12;
/// A part of the keys has at least so many blocks.
constexpr int64_t kBlocksOfPart = 2;
constexpr int64_t kAttentionGrain = 1 << 16;

/// The fastest that the processor has, and that the products suit.
int64_t atom_for(std::span<const Gemm> products, const CpuInfo& cpu, bool allows_tiles) {
  int64_t best = 0;
  for (int64_t number = 1; number < std::ssize(kAtoms); ++number) {
    const Atom& atom = kAtoms[number];
    if (cpu.has(atom.feature) && suits_all(atom, products) && (allows_tiles || !atom.has_tiles) &&
        atom.rate > kAtoms[best].rate)
      best = number;
  }
  return best;
}

/// The block whose tasks the cores finish soonest.
int64_t queries_of_task(int64_t queries, int64_t heads, int64_t height, int64_t cores) {
  const auto time = [&](int64_t block) {
    return divide_up(heads * divide_up(queries, block), cores) * (block + kCostOfPacking);
  };
  int64_t best = height;
  for (int64_t block = height; block <= kMaxQueries && block < queries + height; block += height)
    best = time(block) < time(best) ? block : best;
  return best;
}

}  // namespace

bool suits_all(const Atom& atom, std::span<const Gemm> products) {
  return std::ranges::all_of(products, [&](const Gemm& gemm) { return suits(atom, gemm); });
}

Offer choose_attention(const Bundle& kernel, const CpuInfo& cpu) {
  const Attention attention = find_attention(kernel.body()).value();
  const Gemm& first = attention.of_keys[0];
  const int64_t queries = first.typical_count(attention.queries());
  const int64_t keys = first.typical_count(attention.keys());
  const int64_t features = std::clamp<int64_t>(first.count(attention.features).hint(), 1, kMaxHeadSize);
  int64_t heads = std::max<int64_t>(first.count(first.outer).hint(), 1);

  FlashAttention how{.lanes = cpu.lanes(), .features = features, .parts = 1, .grain = kAttentionGrain};
  // With few heads, their rows are shared out. One strip is bound by reading the keys, so then those are.
  if (attention.score != kNoTerm && queries <= kMaxAttentionHeight && heads < 2 * cpu.cores) {
    const int64_t most = std::max<int64_t>(keys / (kBlocksOfPart * kMaxKeys), 1);
    how.parts = std::min<int64_t>(cpu.cores / std::gcd<int64_t>(cpu.cores, heads), most);
    heads *= how.parts;
  }
  const int64_t rows = divide_up(queries, divide_up(cpu.cores, heads));
  // All products have strips of one height.
  const bool has_tiles = rows >= kSquare && kAtoms[atom_for(attention.of_keys, cpu, true)].has_tiles &&
                         kAtoms[atom_for(attention.of_values, cpu, true)].has_tiles;
  how.key_atom = atom_for(attention.of_keys, cpu, has_tiles);
  const int64_t most_vectors = cpu.panel_vectors(kAtoms[how.key_atom]);
  how.key_vectors = std::min(divide_up(keys, how.lanes), most_vectors);
  how.value_vectors = even_part(divide_up(features, how.lanes), most_vectors);
  const int64_t most_rows = cpu.vector_registers() * 3 / 4 / std::max(how.key_vectors, how.value_vectors);
  how.height =
      has_tiles ? (rows > kSquare ? 2 : 1) * kSquare : even_part(rows, std::min(most_rows, kMaxAttentionHeight));
  how.queries = queries_of_task(queries, heads, how.height, cpu.cores);
  // One strip reads each value once, so packing would spare it nothing.
  how.packs_values = how.queries > how.height || has_tiles ? 1 : 0;
  how.value_atom =
      how.packs_values != 0 && !attention.of_values.empty() ? atom_for(attention.of_values, cpu, has_tiles) : 0;
  how.keys = first.count(attention.keys()).constant() ? even_part(keys, kMaxKeys) : kMaxKeys;
  how.depth =
      std::clamp<int64_t>(divide_up(first.count(first.line).hint(), kAtoms[how.key_atom].elements()), 1, kMaxHeadSize);
  return encode(how);
}

}  // namespace fusile::cpu
