// Floor division and remainder. Each rule gives both, so that they take forms that `simplify` can join again.
// With j < 8, (8*i + j) // 32 has the factor 8 in its divisor and in its large term, and j stays below that. So the
// quotient is i // 4, and the remainder is 8*(i % 4) + j.
#include <algorithm>
#include <optional>
#include <utility>

#include "index/node.h"
#include "index/polynomial.h"

namespace fusile {
namespace {

using Kind = Expr::Kind;
using Attempt = std::optional<Division>;

/// `x // d`, if it is proven to be the same for all values of the variables.
std::optional<int64_t> fixed_quotient(const Expr& x, const Expr& d) {
  const Range range = fold(Kind::FloorDiv, x.range(), d.range());
  if (range.min == range.max) return range.min;
  if (known_at_most(0, x)) return known_less(x, d) ? std::optional<int64_t>(0) : std::nullopt;
  if (known_less(x, 0) && known_at_most(-d, x)) return -1;
  return std::nullopt;
}

/// Like `split`, but a constant factor also takes what it can of the constant term.
LongDivision split_evenly(const Polynomial& x, const Polynomial& factor) {
  LongDivision parts = split(x, factor);
  if (!factor[0].is_constant() || parts.rest.empty() || !parts.rest.back().is_constant()) return parts;
  int64_t& constant = parts.rest.back().coefficient;
  parts.multiple = add(parts.multiple, expand(fold(Kind::FloorDiv, constant, factor[0].coefficient)));
  constant = fold(Kind::Mod, constant, factor[0].coefficient);
  return parts;
}

// x // d  ==  q,   x % d  ==  x - q * d,   if q * d <= x < (q + 1) * d
Attempt by_range(const Expr& x, const Expr& d) {
  const std::optional<int64_t> quotient = fixed_quotient(x, d);
  if (!quotient) return std::nullopt;
  return Division{*quotient, x - *quotient * d};
}

// (q * d + y) // d  ==  q + y // d,   (q * d + y) % d  ==  y % d
Attempt by_multiples(const Expr& x, const Expr& d) {
  const Polynomial dividend = expand(x);
  const Polynomial divisor = expand(d);
  auto [multiple, rest] = split_evenly(dividend, divisor);
  // Long division by a sum can just trade some terms for others.
  if (multiple.empty() || (divisor.size() > 1 && rest.size() >= dividend.size())) return std::nullopt;
  const Division inner = divide(simplify(std::move(rest)), d);
  return Division{simplify(add(multiple, expand(inner.quotient))), inner.remainder};
}

// (-1 - y) // d  ==  -1 - y // d,   (-1 - y) % d  ==  d - 1 - y % d
Attempt by_reflection(const Expr& x, const Expr& d) {
  const auto descends = [](const Monomial& monomial) { return monomial.is_constant() || monomial.coefficient < 0; };
  if (x.constant() || !std::ranges::all_of(expand(x), descends)) return std::nullopt;
  const Division inner = divide(-1 - x, d);
  return Division{-1 - inner.quotient, d - 1 - inner.remainder};
}

// (c * y + z) // d  ==  (c // d) * y + ((c % d) * y + z) // d,   where the range fixes the last quotient
Attempt by_residues(const Expr& x, const Expr& d) {
  const std::optional<int64_t> divisor = d.constant();
  if (!divisor) return std::nullopt;
  Polynomial multiple;
  for (const auto& [product, coefficient] : expand(x)) {
    if (coefficient / *divisor != 0) multiple.push_back({product, coefficient / *divisor});
  }
  if (multiple.empty()) return std::nullopt;
  const Attempt inner = by_range(simplify(add(expand(x), multiple, -*divisor)), d);
  if (!inner) return std::nullopt;
  return Division{simplify(multiple) + inner->quotient, inner->remainder};
}

/// Factors of `d` that might divide the large terms of `x`, and exceed the sum of its small ones.
std::vector<Expr> likely_factors(const Polynomial& x, const Polynomial& d) {
  Monomial content = d[0];
  for (const Monomial& monomial : d) content = common_factor(content, monomial);
  std::vector<Monomial> shared;
  for (const Monomial& monomial : x) {
    if (!monomial.is_constant()) shared.push_back(common_factor(content, monomial));
  }
  const auto weight = [](const Monomial& monomial) { return std::pair(monomial.atoms().size(), monomial.coefficient); };
  std::ranges::stable_sort(shared, std::greater(), weight);

  std::vector<Expr> factors;
  for (const Monomial& monomial : shared) {
    content = common_factor(content, monomial);
    factors.push_back(assemble({content}));
  }
  // A factor that is a sum, as in (s + 1) * i + j, shows as the extent of the inner variable.
  for (const auto& [product, coefficient] : x) {
    const ExprNode* node = ExprNode::of(product);
    if (node && node->extent.kind() == Kind::Sum) factors.push_back(node->extent * std::max(coefficient, int64_t{1}));
  }
  factors.erase(std::unique(factors.begin(), factors.end()), factors.end());
  return factors;
}

// (g * y + z) // (g * e)  ==  y // e,   (g * y + z) % (g * e)  ==  g * (y % e) + z,   if 0 <= z < g
Attempt by_common_factor(const Expr& x, const Expr& d) {
  const Polynomial dividend = expand(x);
  for (const Expr& g : likely_factors(dividend, expand(d))) {
    if (g == 1 || g == d || !known_at_most(0, g)) continue;
    const std::optional<Expr> e = exact_div(d, g);
    if (!e) continue;
    auto [multiple, rest] = split_evenly(dividend, expand(g));
    const Attempt low = by_range(simplify(std::move(rest)), g);
    if (!low) continue;
    const Division high = divide(simplify(std::move(multiple)) + low->quotient, *e);
    return Division{high.quotient, g * high.remainder + low->remainder};
  }
  return std::nullopt;
}

// (y % (d * k)) // d  ==  (y // d) % k,   (y % (d * k)) % d  ==  y % d
Attempt of_remainder(const Expr& x, const Expr& d) {
  if (x.kind() != Kind::Mod) return std::nullopt;
  const std::optional<Expr> k = exact_div(x.operands()[1], d);
  if (!k) return std::nullopt;
  const Division inner = divide(x.operands()[0], d);
  return Division{mod(inner.quotient, *k), inner.remainder};
}

// (y // a + c) // d  ==  (y + a * c) // (a * d),   for a constant c. With a variable, the dividend could outgrow
// 32 bits.
Expr irreducible_quotient(const Expr& x, const Expr& d) {
  const bool shifted = x.kind() == Kind::Sum && x.operands().size() == 2 && x.operands()[1].constant();
  const Expr& inner = shifted ? x.operands()[0] : x;
  if (inner.kind() != Kind::FloorDiv) return ExprNode::intern({Kind::FloorDiv, {x, d}});
  const Expr& a = inner.operands()[1];
  return floor_div(inner.operands()[0] + a * (x - inner), a * d);
}

}  // namespace

Division divide(const Expr& dividend, const Expr& divisor) {
  if (divisor == 1) return {dividend, 0};
  if (dividend == 0 || divisor.range().max <= 0) return {0, 0};
  if (dividend.constant() && divisor.constant()) {
    return {fold(Kind::FloorDiv, dividend.hint(), divisor.hint()), fold(Kind::Mod, dividend.hint(), divisor.hint())};
  }
  for (const auto rule : {by_range, by_multiples, by_reflection, by_common_factor, by_residues, of_remainder}) {
    if (Attempt result = rule(dividend, divisor)) return *std::move(result);
  }
  const Expr quotient = irreducible_quotient(dividend, divisor);
  return {quotient, ExprNode::intern({Kind::Mod, {dividend, divisor}}, quotient)};
}

Expr floor_div(const Expr& dividend, const Expr& divisor) { return divide(dividend, divisor).quotient; }

Expr mod(const Expr& dividend, const Expr& divisor) { return divide(dividend, divisor).remainder; }

Expr ceil_div(const Expr& dividend, const Expr& divisor) { return floor_div(dividend + (divisor - 1), divisor); }

}  // namespace fusile
