#pragma once

#include "backend/cpu/schedules/matmul/matmul.h"
#include "kernel/patterns/attention.h"

namespace fusile::cpu {

/// Attention with an online softmax, on the blocked product's packing and micro-kernel. A task has some queries of one
/// head, and walks the keys a block at a time:
///
///     find how far into the block each strip of queries sees; if none sees it at all, go on to the next
///     pack the block's keys and values
///     for each strip that sees it:
///       scores = queries @ keys
///       weights = exp(score(scores) - the largest so far), and what has been summed is scaled to that
///       sums += weights @ values
///
/// Skipping is exact unless a query has no score well above Attention::kMasked. Then the task starts again, and skips
/// nothing.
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
    visit("grain", grain);
  }
};

inline bool is_attention(const Bundle& kernel) { return kernel.body().nested_axes() != 0; }

Offer choose_attention(const Bundle& kernel, const CpuInfo& cpu);

Lowered lower_attention(const Bundle& kernel, const Schedule& schedule, const CpuInfo& cpu);

}  // namespace fusile::cpu
