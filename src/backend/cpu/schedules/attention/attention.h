#pragma once

#include "backend/cpu/schedules/matmul/matmul.h"
#include "kernel/patterns/attention.h"

namespace fusile::cpu {

/// Attention on the blocked product's packing and micro-kernel. A task has some queries of one head, and walks the keys
/// a block at a time:
///
///     find which part of the block each strip of queries sees; if none sees any, go on to the next
///     pack the block's keys and values
///     for each strip that sees it:
///       scores = queries @ keys
///       weights = exp(score(scores) - the largest so far), and what has been summed is scaled to that
///       sums += weights @ values
///
/// Plain weights need no such online softmax. With one, skipping is exact unless a query has no score as high as
/// Mask::kUnmasked. Then the task starts again, and skips nothing.
struct FlashAttention {
  static constexpr std::string_view kind = "attention";

  int64_t lanes;
  int64_t height;  ///< of a strip
  /// The vectors in a tile of each product, and its atom.
  int64_t key_vectors;
  int64_t value_vectors;
  int64_t key_atom;
  int64_t value_atom;
  /// A block, which is rounded up to whole tiles. Its depth is in words.
  int64_t queries;
  int64_t keys;
  int64_t features;
  int64_t depth;
  int64_t packs_values;  ///< or else they are read as they lie, if the atom is FMA
  /// So many tasks take the blocks of a softmax's keys in turns, and a second launch combines their sums.
  int64_t parts;
  int64_t grain;

  void each_knob(auto visit) {
    visit("lanes", lanes);
    visit("height", height);
    visit("key_vectors", key_vectors);
    visit("value_vectors", value_vectors);
    visit("key_atom", key_atom);
    visit("value_atom", value_atom);
    visit("queries", queries);
    visit("keys", keys);
    visit("features", features);
    visit("depth", depth);
    visit("packs_values", packs_values);
    visit("parts", parts);
    visit("grain", grain);
  }
};

bool suits_all(const Atom& atom, std::span<const Gemm> products);

Offer choose_attention(const Bundle& kernel, const CpuInfo& cpu);

Lowered lower_attention(const Bundle& kernel, const Schedule& schedule, const CpuInfo& cpu);

}  // namespace fusile::cpu
