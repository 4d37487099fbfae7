#include "kernel/patterns/attention.h"

#include <algorithm>
#include <bit>

namespace fusile {
namespace {

/// Each has a block of sums in the cache.
constexpr size_t kMaxValueProducts = 2;
constexpr int64_t kManyKeys = 1 << 20;

/// The terms of a body that a schedule must supply.
struct Parts {
  std::vector<Gemm::Product> of_keys;
  std::vector<Gemm::Product> of_values;
  std::vector<TermId> softmaxes;
  /// What is reduced along the keys: the score of each softmax, and each plain weight.
  std::vector<TermId> scores;
};

Parts parts_of(const Body& body) {
  Parts parts;
  for (TermId id = 0; id < body.terms.size(); ++id) {
    const Term& term = body.terms[id];
    if (term.as<term::Softmax>() != nullptr) {
      parts.softmaxes.push_back(id);
      parts.scores.push_back(term.operands[0]);
    } else if (const auto* sum = term.as<term::Reduce>()) {
      const std::vector<TermId>& factors = body.terms[term.operands[0]].operands;
      const Gemm::Product product{id, {factor_at(body, factors[0]), factor_at(body, factors[1])}};
      (sum->is_nested ? parts.of_keys : parts.of_values).push_back(product);
      if (!sum->is_nested && body.terms[product.factors[0].narrow].as<term::Softmax>() == nullptr)
        parts.scores.push_back(factors[0]);
    }
  }
  if (body.scatters()) parts.scores = {body.stores[0].value};
  return parts;
}

/// Whether one walk along the keys serves all the parts, and spares some work.
bool belong_together(const Body& body, const Parts& parts) {
  if (parts.of_keys.size() > op::Attention::kMaxPairs || parts.of_values.size() > kMaxValueProducts) return false;
  if (!parts.softmaxes.empty()) {
    return parts.of_values.size() <= 1 && parts.scores.size() == parts.softmaxes.size() &&
           std::ranges::count(parts.scores, parts.scores[0]) == std::ssize(parts.scores);
  }
  return std::ranges::any_of(parts.of_keys, [&](const Gemm::Product& product) {
    return std::ranges::all_of(parts.scores, [&](TermId score) {
      std::vector<bool> is_source(body.terms.size());
      is_source[score] = true;
      mark_operands(body, is_source);
      return static_cast<bool>(is_source[product.sum]);
    });
  });
}

std::vector<TermId> powers_in(const Body& body) {
  std::vector<TermId> powers;
  for (TermId id = 0; id < std::ssize(body.terms); ++id) {
    const Term& term = body.terms[id];
    if (!term.applies(ScalarOp::Exp) || term.dtype != DType::Float32 || term.stage == 0 ||
        (term.axes & body.key_axes()) == 0)
      continue;
    const Term& power = body.terms[term.operands[0]];
    if (power.applies(ScalarOp::Sub) && body.terms[power.operands[1]].stage == 0) powers.push_back(id);
  }
  return powers;
}

struct KeptAxes {
  AxisSet outer = 0;
  AxisSet queries = 0;
  AxisSet features = 0;
};

KeptAxes kept_axes(const Body& body, const Parts& parts) {
  const auto axes_of = [&](TermId id) { return body.terms[id].axes; };
  AxisSet of_scores = 0;
  AxisSet of_keys = 0;
  AxisSet of_values = 0;
  for (const TermId score : parts.scores) of_scores |= axes_of(score);
  for (const Gemm::Product& product : parts.of_keys) of_keys |= axes_of(product.factors[1].value);
  for (const Gemm::Product& product : parts.of_values) of_values |= axes_of(product.factors[1].value);
  const AxisSet kept = ~AxisSet{0} >> (64 - body.axes.size()) & ~body.reduced_axes();
  const AxisSet features = kept & of_values & ~of_scores;
  const AxisSet outer = kept & (of_keys | of_values) & ~features;
  return {outer, kept & ~outer & ~features, features};
}

}  // namespace

int Attention::halvings() const {
  return static_cast<int>(std::bit_width<uint64_t>(std::min(count(keys()).range().max, kManyKeys)));
}

std::optional<Attention> find_attention(const Body& body) {
  if (body.nested_axes() == 0) return {};
  const Parts parts = parts_of(body);
  const KeptAxes axes = kept_axes(body, parts);
  const auto is_of_results = [&](const Body::Store& store) {
    if (store.axes == (axes.outer | axes.queries | axes.features)) return true;
    return store.axes == (axes.outer | axes.queries) && (body.terms[store.value].axes & axes.features) == 0;
  };
  if (!belong_together(body, parts) || (!body.scatters() && !std::ranges::all_of(body.stores, is_of_results)))
    return {};

  Attention found;
  for (const TermId id : parts.softmaxes) {
    const auto& softmax = *body.terms[id].as<term::Softmax>();
    found.score = parts.scores[0];
    if (softmax.is_statistic()) {
      found.statistics.push_back(id);
    } else {
      found.zeroes_masked_rows = softmax.zeroes_masked_rows;
    }
  }
  for (int id = 0; id < std::ssize(body.stores) && !body.scatters(); ++id) {
    const bool has_features = !parts.of_values.empty() && (axes.features & ~body.stores[id].axes) == 0;
    (has_features ? found.of_features : found.of_queries).push_back(id);
  }
  if (found.score == kNoTerm) found.powers = powers_in(body);
  Body masked = body;
  found.mask = find_mask(masked, found.score, parts.scores, axes.queries, axes.features);

  const Access& queries = parts.of_keys[0].factors[0].load;
  const Access& keys = parts.of_keys[0].factors[1].load;
  const std::vector<int> key_order = by_stride(body, keys, body.key_axes());
  const auto as_gemm = [&](Gemm::Product product, const std::vector<int>& columns, const std::vector<int>& line) {
    for (Gemm::Factor& factor : product.factors)
      factor.runs_along_line = hinted_stride(body, factor.load, line.back()) == 1;
    return Gemm{.body = masked,
                .products = {product},
                .outer = by_stride(body, keys, axes.outer),
                .own = {by_stride(body, queries, axes.queries), columns},
                .line = line};
  };
  for (const Gemm::Product& product : parts.of_keys)
    found.of_keys.push_back(as_gemm(product, key_order, by_stride(body, keys, body.nested_axes())));
  if (!parts.of_values.empty()) found.features = by_stride(body, parts.of_values[0].factors[1].load, axes.features);
  for (const Gemm::Product& product : parts.of_values)
    found.of_values.push_back(as_gemm(product, found.features, key_order));
  return found;
}

}  // namespace fusile
