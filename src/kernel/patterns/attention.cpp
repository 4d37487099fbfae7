#include "kernel/patterns/attention.h"

#include <algorithm>
#include <map>

namespace fusile {
namespace {

using enum ScalarOp;

/// An addend below this masks whatever it is added to, if that is moderate.
constexpr double kOverwhelming = -0x1p100;
constexpr double kModerate = 0x1p60;
/// Scaling by up to this much, either way, leaves a number moderate or far below zero.
constexpr double kMaxScale = 0x1p12;

/// Adds the terms that tell where a score is masked, by following it back towards the product. For
///
///     select(key > query, -infinity, product * 0.125) + bias
///
/// that is `(key > query and bias <= 2^60) or bias <= -2^100`. kNoTerm stands for "never".
class MaskFinder {
 public:
  explicit MaskFinder(Body& body) : body_(body) {}

  TermId is_at_most(TermId id, double bound) {
    const auto [known, is_new] = at_most_.try_emplace({id, bound});
    if (is_new) known->second = derive_at_most(Term(body_.terms[id]), id, bound);
    return known->second;
  }

 private:
  TermId derive_at_most(const Term& term, TermId id, double bound) {
    if (!is_float(term.dtype)) return kNoTerm;
    const std::vector<TermId>& operands = term.operands;
    if (term.applies(Select) && body_.terms[operands[0]].stage == 0)
      return choice(operands[0], is_at_most(operands[1], bound), is_at_most(operands[2], bound));
    if (term.stage == 0) return compare(id, 1, bound);
    if (term.applies(Cast) || term.applies(Copy)) return is_at_most(operands[0], bound);
    if (term.applies(Add)) {
      const auto masks = [&](int side) {
        const TermId is_low = is_at_most(operands[side], kOverwhelming);
        return is_low == kNoTerm ? kNoTerm : both(is_low, is_moderate(operands[1 - side], 1));
      };
      const TermId first = masks(0);
      const TermId second = masks(1);
      return first == kNoTerm || second == kNoTerm ? std::max(first, second) : logic(Or, {first, second});
    }
    return scales(term) && bound > kOverwhelming ? is_at_most(operands[0], kOverwhelming) : kNoTerm;
  }

  /// Where `sign` times the term is neither NaN nor huge, given that the product is neither.
  TermId is_moderate(TermId id, int sign) {
    const auto [known, is_new] = moderate_.try_emplace({id, sign});
    if (is_new) known->second = derive_moderate(Term(body_.terms[id]), id, sign);
    return known->second;
  }

  TermId derive_moderate(const Term& term, TermId id, int sign) {
    const std::vector<TermId>& operands = term.operands;
    const auto in_magnitude = [&](TermId operand) { return both(is_moderate(operand, 1), is_moderate(operand, -1)); };
    if (!is_float(term.dtype)) return kNoTerm;
    if (term.stage == 0) return compare(id, sign, kModerate);
    if (term.as<term::Reduce>() != nullptr) return truth(true);
    if (term.applies(Select) && body_.terms[operands[0]].stage == 0)
      return choice(operands[0], is_moderate(operands[1], sign), is_moderate(operands[2], sign));
    if (term.applies(Cast) || term.applies(Copy) || scales(term)) return is_moderate(operands[0], sign);
    if (term.applies(Tanh)) return in_magnitude(operands[0]);
    if (term.applies(Add) || term.applies(Sub))
      return both(is_moderate(operands[0], sign), is_moderate(operands[1], term.applies(Add) ? sign : -sign));
    if (!term.applies(Mul) || body_.terms[operands[1]].stage > 0) return kNoTerm;
    return both(in_magnitude(operands[0]),
                both(compare(operands[1], 1, kMaxScale), compare(operands[1], -1, kMaxScale)));
  }

  /// Whether it multiplies or divides by a positive number that is not extreme.
  bool scales(const Term& term) const {
    const double factor = term.applies(Mul) || term.applies(Div) ? number_in(term.operands[1]).value_or(0) : 0;
    return factor >= 1 / kMaxScale && factor <= kMaxScale;
  }

  /// `sign * term <= bound`
  TermId compare(TermId id, int sign, double bound) {
    if (const std::optional<double> number = number_in(id)) return sign * *number <= bound ? truth(true) : kNoTerm;
    const DType dtype = body_.terms[id].dtype;
    const TermId wide = is_half(dtype) ? add({term::Apply{Cast}, DType::Float32, {id}}) : id;
    const TermId limit = add({term::Constant{sign * bound}, math_dtype(dtype)});
    return logic(Le, sign > 0 ? std::vector{wide, limit} : std::vector{limit, wide});
  }

  std::optional<double> number_in(TermId id) const {
    const auto* constant = body_.terms[id].as<term::Constant>();
    return constant != nullptr ? std::optional(std::get<double>(constant->value)) : std::nullopt;
  }

  TermId choice(TermId condition, TermId if_true, TermId if_false) {
    if (if_true == kNoTerm && if_false == kNoTerm) return kNoTerm;
    const auto or_false = [&](TermId id) { return id == kNoTerm ? truth(false) : id; };
    return logic(Select, {condition, or_false(if_true), or_false(if_false)});
  }

  TermId both(TermId left, TermId right) {
    return left == kNoTerm || right == kNoTerm ? kNoTerm : logic(And, {left, right});
  }
  TermId logic(ScalarOp op, std::vector<TermId> operands) {
    return add({term::Apply{op}, DType::Bool, std::move(operands)});
  }
  TermId truth(bool value) { return add({term::Constant{int64_t{value}}, DType::Bool}); }

  TermId add(Term term) {
    body_.terms.push_back(std::move(term));
    return static_cast<TermId>(body_.terms.size()) - 1;
  }

  Body& body_;
  std::map<std::pair<TermId, double>, TermId> at_most_;
  std::map<std::pair<TermId, int>, TermId> moderate_;
};

/// A bad index is an error under a mask too, so testing the mask makes every check that skipping a key would omit.
/// Where a check cannot be made from a query and a key alone, nothing is masked.
TermId with_checks(Body& body, TermId is_masked, AxisSet features) {
  Term checked{term::Apply{Copy}, DType::Bool, {is_masked}};
  for (TermId id = 0; id < body.terms.size() && is_masked != kNoTerm; ++id) {
    const Term& term = body.terms[id];
    const auto* apply = term.as<term::Apply>();
    const bool may_fault =
        term.as<term::CheckedIndex>() != nullptr || (apply != nullptr && is_integer_division(apply->op, term.dtype));
    if (!may_fault || (term.axes & body.reduced_axes() & ~body.nested_axes()) == 0) continue;
    if (term.stage > 0 || (term.axes & (features | body.nested_axes())) != 0) return kNoTerm;
    checked.operands.push_back(id);
  }
  if (checked.operands.size() == 1) return is_masked;
  body.terms.push_back(std::move(checked));
  return static_cast<TermId>(body.terms.size()) - 1;
}

TermId find_term(const Body& body, const auto& is_wanted) {
  return static_cast<TermId>(std::ranges::find_if(body.terms, is_wanted) - body.terms.begin());
}

Gemm::Product product_in(const Body& body, bool is_nested) {
  const TermId sum = find_term(body, [&](const Term& term) {
    return term.as<term::Reduce>() != nullptr && term.as<term::Reduce>()->is_nested == is_nested;
  });
  const std::vector<TermId>& factors = body.terms[body.terms[sum].operands[0]].operands;
  return {sum, {factor_at(body, factors[0]), factor_at(body, factors[1])}};
}

}  // namespace

std::optional<Attention> find_attention(const Body& body) {
  const AxisSet reduced = body.reduced_axes();
  const auto is_along_keys = [&](const Body::Store& store) { return (store.axes & reduced) != 0; };
  if (body.nested_axes() == 0 || std::ranges::any_of(body.stores, is_along_keys)) return {};
  const Term& softmax =
      body.terms[find_term(body, [](const Term& term) { return term.as<term::Softmax>() != nullptr; })];
  const TermId score = softmax.operands[0];

  const Gemm::Product first = product_in(body, true);
  const Gemm::Product second = product_in(body, false);
  const Gemm::Factor& queries = first.factors[0];
  const Gemm::Factor& keys = first.factors[1];
  const Gemm::Factor& values = second.factors[1];
  const auto axes_of = [&](TermId id) { return body.terms[id].axes & ~reduced; };
  const AxisSet of_scores = axes_of(score) | axes_of(queries.value) | axes_of(keys.value);
  const AxisSet features = axes_of(values.value) & ~of_scores;
  const AxisSet outer = (axes_of(keys.value) | axes_of(values.value)) & ~features;

  Body with_mask = body;
  const TermId is_masked =
      with_checks(with_mask, MaskFinder(with_mask).is_at_most(score, Attention::kMasked), features);
  find_depths(with_mask);
  Attention found{
      {with_mask, {first}}, {with_mask, {second}}, score, softmax.as<term::Softmax>()->zeroes_masked_rows, is_masked};
  found.of_keys.line = by_stride(body, keys.load, body.nested_axes());
  found.of_values.line = found.of_keys.own[1] = by_stride(body, keys.load, reduced & ~body.nested_axes());
  found.of_values.own[1] = by_stride(body, values.load, features);
  for (Gemm* gemm : {&found.of_keys, &found.of_values}) {
    gemm->outer = by_stride(body, keys.load, outer);
    gemm->own[0] = by_stride(body, queries.load, ~(reduced | features | outer));
    for (Gemm::Factor& factor : gemm->products[0].factors)
      factor.runs_along_line = hinted_stride(body, factor.load, gemm->line.back()) == 1;
  }
  return found;
}

}  // namespace fusile
