#include "kernel/patterns/masks.h"

#include <algorithm>
#include <array>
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

  TermId is_at_most(TermId id, double bound) { return once<&MaskFinder::derive_at_most>(at_most_, id, bound); }

  /// In the backward, a weight is a multiple of `exp(score - largest)`, with the largest score of the forward.
  TermId is_zero(TermId id) { return once<&MaskFinder::derive_zero>(zero_, id); }

  TermId both(TermId left, TermId right) {
    return left == kNoTerm || right == kNoTerm ? kNoTerm : logic(And, {left, right});
  }

  /// Those that have been met so far.
  const std::map<TermId, bool>& conditions() const { return conditions_; }

  TermId chooses_scores() {
    TermId all = conditions_.empty() ? kNoTerm : truth(true);
    for (const auto& [condition, value] : conditions_) all = both(all, value ? condition : logic(Not, {condition}));
    return all;
  }

 private:
  template <class... Arguments>
  using Answers = std::map<std::tuple<TermId, Arguments...>, TermId>;

  /// The term is copied, since deriving adds others.
  template <auto derive, class... Arguments>
  TermId once(Answers<Arguments...>& answers, TermId id, Arguments... arguments) {
    const auto [known, is_new] = answers.try_emplace({id, arguments...});
    if (is_new) known->second = (this->*derive)(Term(body_.terms[id]), id, arguments...);
    return known->second;
  }

  TermId choice_at_most(const std::vector<TermId>& operands, double bound) {
    if (const auto* fixed = body_.terms[operands[0]].as<term::Constant>())
      return is_at_most(operands[fixed->value == Scalar(int64_t{0}) ? 2 : 1], bound);
    const std::array are_low{is_at_most(operands[1], bound), is_at_most(operands[2], bound)};
    const auto is_mask = [&](int side) {
      const bool outranks = body_.terms[operands[1 + side]].stage < body_.terms[operands[2 - side]].stage;
      return are_low[side] != kNoTerm && (are_low[1 - side] == kNoTerm || outranks);
    };
    if (is_mask(0) || is_mask(1)) note_condition(operands[0], is_mask(1));
    return choice(operands[0], are_low[0], are_low[1]);
  }

  /// Other choices may test the same bool without the negation.
  void note_condition(TermId id, bool value) {
    const Term& term = body_.terms[id];
    if ((term.applies(Not) || term.applies(Copy)) && term.operands.size() == 1)
      return note_condition(term.operands[0], value != term.applies(Not));
    conditions_.emplace(id, value);
  }

  TermId derive_at_most(const Term& term, TermId id, double bound) {
    if (!is_float(term.dtype)) return kNoTerm;
    const std::vector<TermId>& operands = term.operands;
    if (term.applies(Select) && body_.terms[operands[0]].stage == 0) return choice_at_most(operands, bound);
    if (term.stage == 0 && !is_widened_choice(term)) return compare(id, 1, bound);
    if (term.applies(Cast) || term.applies(Copy)) return is_at_most(operands[0], bound);
    if (term.applies(Min)) return is_at_most(operands[1], bound);
    if (term.applies(Add) || term.applies(Sub)) {
      const int sign = term.applies(Add) ? 1 : -1;
      const auto masks = [&](int side) {
        const TermId is_low = is_at_most(operands[side], kOverwhelming);
        return is_low == kNoTerm ? kNoTerm : both(is_low, is_moderate(operands[1 - side], sign));
      };
      const TermId first = masks(0);
      return sign > 0 ? either(first, masks(1)) : first;
    }
    return scales(term) && bound > kOverwhelming ? is_at_most(operands[0], kOverwhelming) : kNoTerm;
  }

  /// Where `sign` times the term is neither NaN nor huge, given that the product is neither.
  TermId is_moderate(TermId id, int sign) { return once<&MaskFinder::derive_moderate>(moderate_, id, sign); }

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

  TermId derive_zero(const Term& term, TermId id) {
    const std::vector<TermId>& operands = term.operands;
    if (!is_float(term.dtype)) return kNoTerm;
    if (term.stage == 0) return number_in(id) == 0.0 ? truth(true) : kNoTerm;
    if (term.applies(Select) && body_.terms[operands[0]].stage == 0)
      return choice(operands[0], is_zero(operands[1]), is_zero(operands[2]));
    if (term.applies(Cast) || term.applies(Copy) || term.applies(Neg) || scales(term)) return is_zero(operands[0]);
    if (term.applies(Add) || term.applies(Sub)) return both(is_zero(operands[0]), is_zero(operands[1]));
    if ((term.applies(Exp) || term.applies(ApproxExp)) && body_.terms[operands[0]].applies(Sub)) {
      const std::vector<TermId> sides = body_.terms[operands[0]].operands;
      if (body_.terms[sides[1]].stage > 0) return kNoTerm;
      return both(is_at_most(sides[0], Mask::kMasked), compare(sides[1], -1, -Mask::kUnmasked));
    }
    const auto by_factor = [&](int side) {
      const TermId vanishes = is_zero(operands[side]);
      return vanishes == kNoTerm ? kNoTerm : both(vanishes, is_finite(operands[1 - side]));
    };
    if (term.applies(Div) && body_.terms[operands[1]].stage == 0)
      return both(is_zero(operands[0]), compare(operands[1], -1, -1 / kModerate));
    if (!term.applies(Mul)) return kNoTerm;
    const TermId first = by_factor(0);
    return either(first, by_factor(1));
  }

  /// Given that the products are, and that nothing overflows. So dropout's factor is known without drawing it.
  TermId is_finite(TermId id) { return once<&MaskFinder::derive_finite>(finite_, id); }

  TermId derive_finite(const Term& term, TermId id) {
    if (!is_float(term.dtype) || term.as<term::Reduce>() != nullptr) return truth(true);
    const auto applies = [&](ScalarOp op) { return term.applies(op); };
    if (scales(term) || std::ranges::any_of(std::array{Copy, Cast, Select, Neg, Add, Sub, Mul, Fma, Tanh}, applies)) {
      TermId all = truth(true);
      for (const TermId operand : term.operands) all = both(all, is_finite(operand));
      return all;
    }
    return term.stage == 0 ? both(compare(id, 1, kModerate), compare(id, -1, kModerate)) : kNoTerm;
  }

  bool is_widened_choice(const Term& term) const {
    if (!term.applies(Cast)) return false;
    const Term& narrow = body_.terms[term.operands[0]];
    return narrow.applies(Select) && is_half(narrow.dtype) && !is_half(term.dtype);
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
    const TermId wide = is_half(dtype) ? body_.add({term::Apply{Cast}, DType::Float32, {id}}) : id;
    const TermId limit = body_.add({term::Constant{sign * bound}, math_dtype(dtype)});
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

  TermId either(TermId left, TermId right) {
    return left == kNoTerm ? right : right == kNoTerm ? left : logic(Or, {left, right});
  }
  TermId logic(ScalarOp op, std::vector<TermId> operands) {
    return body_.add({term::Apply{op}, DType::Bool, std::move(operands)});
  }
  TermId truth(bool value) { return body_.add({term::Constant{int64_t{value}}, DType::Bool}); }

  Body& body_;
  Answers<double> at_most_;
  Answers<int> moderate_;
  Answers<> zero_;
  Answers<> finite_;
  std::map<TermId, bool> conditions_;
};

/// `select(c, 0, -65504) < -100` is `not c`, which a proof can follow.
void fold_tests_of_choices(Body& body) {
  const auto unwidened = [&](TermId id) -> const Term& {
    const Term& term = body.terms[id];
    const bool widens =
        term.applies(Cast) && term.dtype == DType::Float32 && is_half(body.terms[term.operands[0]].dtype);
    return widens ? body.terms[term.operands[0]] : term;
  };
  for (Term& term : body.terms) {
    if ((!term.applies(Eq) && !term.applies(Lt)) || !unwidened(term.operands[0]).applies(Select)) continue;
    const std::vector<TermId> choice = unwidened(term.operands[0]).operands;
    const auto* wanted = unwidened(term.operands[1]).as<term::Constant>();
    const auto* first = body.terms[choice[1]].as<term::Constant>();
    const auto* second = body.terms[choice[2]].as<term::Constant>();
    if (wanted == nullptr || first == nullptr || second == nullptr) continue;
    const auto holds = [&](const term::Constant* x) {
      return term.applies(Eq) ? x->value == wanted->value : x->value < wanted->value;
    };
    const bool is_first = holds(first);
    const bool is_fixed = is_first == holds(second);
    term.operands.assign(is_fixed ? 0 : 1, choice[0]);
    term.op = term::Apply{is_first ? Copy : Not};
    if (is_fixed) term.op = term::Constant{int64_t{is_first}};
  }
}

/// The terms along the keys that may fault.
std::vector<TermId> checks_in(const Body& body) {
  std::vector<TermId> checks;
  for (TermId id = 0; id < body.terms.size(); ++id) {
    const Term& term = body.terms[id];
    const auto* apply = term.as<term::Apply>();
    const bool may_fault =
        term.as<term::CheckedIndex>() != nullptr || (apply != nullptr && is_integer_division(apply->op, term.dtype));
    if (may_fault && (term.axes & body.key_axes()) != 0) checks.push_back(id);
  }
  return checks;
}

}  // namespace

Mask find_mask(Body& body, TermId score, std::span<const TermId> weights, AxisSet queries, AxisSet features) {
  // A bad index is an error under a mask too, so testing the mask makes every check that skipping a key would omit.
  std::vector<TermId> checks = checks_in(body);
  const auto needs_more = [&](TermId id) {
    return body.terms[id].stage > 0 || (body.terms[id].axes & (features | body.nested_axes())) != 0;
  };
  if (std::ranges::any_of(checks, needs_more)) return {};

  fold_tests_of_choices(body);
  find_depths(body);
  MaskFinder finder(body);
  TermId holds = score != kNoTerm ? finder.is_at_most(score, Mask::kMasked) : finder.is_zero(weights[0]);
  for (size_t k = 1; score == kNoTerm && k < weights.size(); ++k)
    holds = finder.both(holds, finder.is_zero(weights[k]));
  const TermId chooses_scores = finder.chooses_scores();
  find_depths(body);
  if (holds == kNoTerm) return {};

  Mask mask{holds, finder.conditions(), prove_for_block(body, holds, chooses_scores, checks, queries, body.key_axes())};
  checks.insert(checks.begin(), holds);
  if (checks.size() > 1) mask.holds = body.add({term::Apply{Copy}, DType::Bool, std::move(checks)});
  find_depths(body);
  return mask;
}

}  // namespace fusile
