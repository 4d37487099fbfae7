#pragma once

#include "kernel/patterns/gemm.h"

namespace fusile {

/// A body of attention, as two products that share their rows, and then anything on each result.
///
///                  outer             own axes                           line
///     of_keys      {batch, head}     {query, group}, {key}              {depth}
///     of_values    the same          {query, group}, {feature}          {key}
///
/// So the heads of a group, which share their keys and values, are further rows.
struct Attention {
  /// A mask puts a score at or below this.
  static constexpr double kMasked = -5000;

  Gemm of_keys;
  Gemm of_values;
  TermId score;
  bool zeroes_masked_rows;
  /// A bool that needs no product of a query and a key, if there is one. Where it holds, the score is at most kMasked,
  /// unless that product is NaN or huge.
  TermId is_masked = kNoTerm;

  const Body& body() const { return of_keys.body; }
  const std::vector<int>& queries() const { return of_keys.own[0]; }
  const std::vector<int>& keys() const { return of_keys.own[1]; }
  const std::vector<int>& features() const { return of_values.own[1]; }
};

/// Nothing if the body has no attention, or stores anything along its keys.
std::optional<Attention> find_attention(const Body& body);

}  // namespace fusile
