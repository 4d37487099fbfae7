#pragma once

#include <numeric>

#include "backend/cpu/schedules/attention/attention.h"
#include "backend/cpu/schedules/matmul/blocking.h"

namespace fusile::cpu {

/// The blocks of attention's products. The first ones' columns are the second ones' depth.
struct Blocks {
  Blocks(const Attention& its_attention, const FlashAttention& its_knobs, const CpuInfo& cpu)
      : attention(its_attention),
        how(its_knobs),
        granule(std::lcm<int64_t>(how.lanes * how.key_vectors, 2 * kSquare)),
        queries(attention.queries(), attention.count(attention.queries()), round_up(how.queries, how.height)),
        keys(attention.keys(), attention.count(attention.keys()), round_up(how.keys, granule)),
        features(attention.features, attention.count(attention.features),
                 round_up(how.features, how.lanes * how.value_vectors)),
        key_knobs(knobs_of(how.key_vectors, keys.block, how.depth, how.key_atom)),
        value_knobs(knobs_of(how.value_vectors, features.block, how.keys, how.value_atom)) {
    for (const Gemm& gemm : attention.of_keys) of_keys.emplace_back(gemm, key_knobs, cpu);
    for (const Gemm& gemm : attention.of_values) {
      Blocking& blocking = of_values.emplace_back(gemm, value_knobs, cpu);
      blocking.line = {keys.axes, blocking.line.extent, keys.block / blocking.atom.elements(), 1};
    }
  }
  Blocks(const Blocks&) = delete;
  Blocks& operator=(const Blocks&) = delete;

  /// Each product sees one strip of the queries as its block of rows.
  Matmul knobs_of(int64_t vectors, int64_t columns, int64_t depth, int64_t atom) const {
    return {.packed = 1,
            .lanes = how.lanes,
            .vectors = vectors,
            .height = how.height,
            .rows = how.height,
            .columns = columns,
            .depth = depth,
            .atom = atom};
  }

  int lanes() const { return static_cast<int>(how.lanes); }
  int64_t strips() const { return queries.block / how.height; }
  /// The mask of keys that exist, where so many are visited at a time.
  Reg exist(CodeBuilder& code, const Expr& positions, int64_t multiple) const {
    return exact_div(keys.extent, multiple) ? kNoReg : code.less(positions, keys.extent);
  }

  const Attention& attention;
  const FlashAttention& how;
  /// Keys are skipped so many at a time, which are whole tiles of all products.
  int64_t granule;
  Dimension queries;
  Dimension keys;
  Dimension features;
  Matmul key_knobs;
  Matmul value_knobs;
  std::vector<Blocking> of_keys = {};
  std::vector<Blocking> of_values = {};
};

}  // namespace fusile::cpu
