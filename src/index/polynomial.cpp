#include "index/polynomial.h"

#include <algorithm>
#include <iterator>
#include <limits>
#include <numeric>
#include <optional>
#include <utility>

#include "index/node.h"

namespace fusile {
namespace {

using Kind = Expr::Kind;

int64_t checked_add(int64_t left, int64_t right) {
  int64_t sum = 0;
  if (__builtin_add_overflow(left, right, &sum)) throw OverflowError();
  return sum;
}

int64_t checked_multiply(int64_t left, int64_t right) {
  int64_t product = 0;
  if (__builtin_mul_overflow(left, right, &product)) throw OverflowError();
  return product;
}

int64_t gcd(int64_t left, int64_t right) {
  // The lowest value has no magnitude, so half of it stands in: a divisor that is not the greatest is still true.
  const auto safe = [](int64_t value) { return value == std::numeric_limits<int64_t>::min() ? value / 2 : value; };
  return std::gcd(safe(left), safe(right));
}

/// Multiplying both sides by a third monomial keeps this order, which `multiply` and `split` rely on.
bool leads(const Monomial& left, const Monomial& right) {
  const auto a = left.atoms();
  const auto b = right.atoms();
  if (a.size() != b.size()) return a.size() > b.size();
  return std::lexicographical_compare(a.begin(), a.end(), b.begin(), b.end(), precedes);
}

Expr product_of(std::vector<Expr> atoms) {
  if (atoms.size() > 1) return ExprNode::intern({Kind::Product, std::move(atoms)});
  return atoms.empty() ? 1 : atoms[0];
}

Monomial monomial_of(const Expr& value) {
  if (const auto constant = value.constant()) return {1, *constant};
  const auto coefficient = value.kind() == Kind::Product ? value.operands().back().constant() : std::nullopt;
  return coefficient ? Monomial{ExprNode::of(value)->companion, *coefficient} : Monomial{value, 1};
}

Expr expr_of(const Monomial& monomial) {
  if (monomial.is_constant()) return monomial.coefficient;
  if (monomial.coefficient == 1) return monomial.product;
  std::vector<Expr> operands;
  operands.reserve(monomial.atoms().size() + 1);
  operands.assign(monomial.atoms().begin(), monomial.atoms().end());
  operands.emplace_back(monomial.coefficient);
  return ExprNode::intern({Kind::Product, std::move(operands)}, monomial.product);
}

Monomial times(const Monomial& left, const Monomial& right) {
  const int64_t coefficient = checked_multiply(left.coefficient, right.coefficient);
  if (left.is_constant()) return {right.product, coefficient};
  if (right.is_constant()) return {left.product, coefficient};
  std::vector<Expr> atoms;
  std::ranges::merge(left.atoms(), right.atoms(), std::back_inserter(atoms), precedes);
  return {product_of(std::move(atoms)), coefficient};
}

std::optional<Monomial> over(const Monomial& dividend, const Monomial& divisor) {
  if (!std::ranges::includes(dividend.atoms(), divisor.atoms(), precedes)) return std::nullopt;
  const bool negates = divisor.coefficient == -1;  // the one division that can overflow
  if (!negates && dividend.coefficient % divisor.coefficient != 0) return std::nullopt;
  const int64_t coefficient =
      negates ? checked_multiply(dividend.coefficient, -1) : dividend.coefficient / divisor.coefficient;
  if (divisor.is_constant()) return Monomial{dividend.product, coefficient};
  std::vector<Expr> atoms;
  std::ranges::set_difference(dividend.atoms(), divisor.atoms(), std::back_inserter(atoms), precedes);
  return Monomial{product_of(std::move(atoms)), coefficient};
}

}  // namespace

std::span<const Expr> Monomial::atoms() const {
  const ExprNode* node = ExprNode::of(product);
  if (!node) return {};
  return node->kind == Kind::Product ? std::span(node->operands) : std::span(&product, 1);
}

Polynomial expand(const Expr& value) {
  if (value == 0) return {};
  if (value.kind() != Kind::Sum) return {monomial_of(value)};
  Polynomial result;
  result.reserve(value.operands().size());
  for (const Expr& operand : value.operands()) result.push_back(monomial_of(operand));
  return result;
}

Expr assemble(const Polynomial& polynomial) {
  if (polynomial.size() <= 1) return polynomial.empty() ? 0 : expr_of(polynomial[0]);
  std::vector<Expr> operands;
  operands.reserve(polynomial.size());
  for (const Monomial& monomial : polynomial) operands.push_back(expr_of(monomial));
  return ExprNode::intern({Kind::Sum, std::move(operands)});
}

Polynomial add(const Polynomial& left, const Polynomial& right, int64_t scale) {
  if (scale == 0) return left;
  Polynomial sum;
  sum.reserve(left.size() + right.size());
  auto next = left.begin();
  for (const Monomial& monomial : right) {
    while (next != left.end() && leads(*next, monomial)) sum.push_back(*next++);
    int64_t coefficient = checked_multiply(monomial.coefficient, scale);
    if (next != left.end() && next->product == monomial.product) {
      coefficient = checked_add(coefficient, next++->coefficient);
    }
    if (coefficient != 0) sum.push_back({monomial.product, coefficient});
  }
  sum.insert(sum.end(), next, left.end());
  return sum;
}

Polynomial multiply(const Polynomial& left, const Polynomial& right) {
  limit_parts(std::ssize(left) * std::ssize(right));
  Polynomial product;
  for (const Monomial& factor : right) {
    Polynomial row;
    row.reserve(left.size());
    for (const Monomial& monomial : left) row.push_back(times(monomial, factor));
    product = product.empty() ? std::move(row) : add(product, row);
  }
  return product;
}

Monomial common_factor(const Monomial& left, const Monomial& right) {
  std::vector<Expr> atoms;
  std::ranges::set_intersection(left.atoms(), right.atoms(), std::back_inserter(atoms), precedes);
  return {product_of(std::move(atoms)), gcd(left.coefficient, right.coefficient)};
}

LongDivision split(Polynomial polynomial, const Polynomial& factor) {
  Polynomial multiple;
  for (size_t next = 0; next < polynomial.size();) {
    const std::optional<Monomial> quotient = over(polynomial[next], factor[0]);
    if (!quotient) {
      ++next;
      continue;
    }
    multiple.push_back(*quotient);
    if (factor.size() == 1) {
      polynomial.erase(polynomial.begin() + static_cast<ptrdiff_t>(next));
    } else {
      polynomial = add(polynomial, multiply(factor, {*quotient}), -1);
    }
  }
  return {std::move(multiple), std::move(polynomial)};
}

Expr operator+(const Expr& left, const Expr& right) {
  if (left == 0) return right;
  if (right == 0) return left;
  if (left.constant() && right.constant()) return checked_add(left.hint(), right.hint());
  return simplify(add(expand(left), expand(right)));
}

Expr operator-(const Expr& left, const Expr& right) {
  if (right == 0) return left;
  if (left == right) return 0;
  return simplify(add(expand(left), expand(right), -1));
}

Expr operator-(const Expr& value) { return value * -1; }

Expr operator*(const Expr& left, const Expr& right) {
  if (left == 1) return right;
  if (right == 1) return left;
  if (left.constant() && right.constant()) return checked_multiply(left.hint(), right.hint());
  return simplify(multiply(expand(left), expand(right)));
}

std::optional<Expr> exact_div(const Expr& dividend, const Expr& divisor) {
  if (divisor == 1) return dividend;
  if (divisor == 0) return std::nullopt;
  LongDivision parts = split(expand(dividend), expand(divisor));
  return parts.rest.empty() ? std::optional(simplify(std::move(parts.multiple))) : std::nullopt;
}

int64_t known_divisor(const Expr& value) {
  int64_t divisor = 0;
  for (const Monomial& monomial : expand(value)) divisor = gcd(divisor, monomial.coefficient);
  return divisor;
}

}  // namespace fusile
