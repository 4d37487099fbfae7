#pragma once

#include "kernel/patterns/gemm.h"
#include "kernel/patterns/masks.h"

namespace fusile {

/// A body of attention, as products that share their rows, and then anything on each result.
///
///                  outer             own axes                           line
///     of_keys      {batch, head}     {query, group}, {key}              {depth}
///     of_values    the same          {query, group}, {feature}          {key}
///
/// So the heads of a group, which share their keys and values, are further rows. Either there is one softmax, with its
/// statistics and at most one product with values. Or, as in the backward, the weights are plain functions of the first
/// products. For the gradients of keys and values, queries and keys change places. For that of a table, the weights are
/// scattered.
struct Attention {
  std::vector<Gemm> of_keys = {};
  std::vector<Gemm> of_values = {};
  std::vector<int> features = {};
  /// What the softmax is taken of, if there is one.
  TermId score = kNoTerm;
  bool zeroes_masked_rows = false;
  std::vector<TermId> statistics = {};
  /// The exponentials of shifted scores that plain weights are made from.
  std::vector<TermId> powers = {};
  Mask mask = {};
  /// The stores that lack the features' axes, and the others.
  std::vector<int> of_queries = {};
  std::vector<int> of_features = {};

  const Body& body() const { return of_keys[0].body; }
  const std::vector<int>& outer() const { return of_keys[0].outer; }
  const std::vector<int>& queries() const { return of_keys[0].own[0]; }
  const std::vector<int>& keys() const { return of_keys[0].own[1]; }
  const std::vector<int>& depth() const { return of_keys[0].line; }
  Expr count(std::span<const int> axes) const { return of_keys[0].count(axes); }
  /// A softmax's weights are halved so often, which is to about their mean, lest a sum overflow sooner than eager's.
  int halvings() const;
  const Gemm& last_product() const { return of_values.empty() ? of_keys[0] : of_values[0]; }
};

/// Nothing if the body has no attention, stores anything else along its keys, or has several that share no product.
std::optional<Attention> find_attention(const Body& body);

}  // namespace fusile
