// Joins the quotients and remainders in a sum: what a reshape takes apart, an address puts together again.
#include <algorithm>
#include <optional>
#include <utility>

#include "index/node.h"
#include "index/polynomial.h"

namespace fusile {
namespace {

using Kind = Expr::Kind;

bool is_division(const Expr& atom) { return atom.kind() == Kind::FloorDiv || atom.kind() == Kind::Mod; }

/// The distinct quotients and remainders among the atoms.
std::vector<Expr> divisions_in(const Polynomial& sum) {
  std::vector<Expr> found;
  for (const Monomial& monomial : sum) {
    for (const Expr& atom : monomial.atoms()) {
      if (is_division(atom) && std::ranges::find(found, atom) == found.end()) found.push_back(atom);
    }
  }
  return found;
}

bool has_summand(const Expr& value, const Expr& summand) {
  if (value.kind() != Kind::Sum) return value == summand;
  return std::ranges::find(value.operands(), summand) != value.operands().end();
}

const Expr& quotient_of(const Expr& remainder) { return ExprNode::of(remainder)->companion; }

// d * (x // d + z) + x % d  ==  x + d * z
//
// The identity holds whatever `high`, the expression in brackets, is.
Expr joined(const Expr& high, const Expr& low) {
  return low.operands()[0] + low.operands()[1] * (high - quotient_of(low));
}

std::optional<Expr> join_quotient(const Expr& high, const Expr& low) {
  if (!has_summand(quotient_of(low), high)) return std::nullopt;
  return joined(high, low);
}

// d * ((x // d + z) % b) + x % d  ==  (x + d * z) % (d * b)
std::optional<Expr> join_remainder(const Expr& high, const Expr& low) {
  if (high.kind() != Kind::Mod || !has_summand(high.operands()[0], quotient_of(low))) return std::nullopt;
  return mod(joined(high.operands()[0], low), low.operands()[1] * high.operands()[1]);
}

/// A rule gives the value of `d * high + low`, where `low` is a remainder by d.
using Rule = std::optional<Expr> (*)(const Expr& high, const Expr& low);

/// Applies the rule if the sum holds `scale * (d * high + low)`, for any scale.
bool join_pair(Polynomial& sum, Rule rule, const Expr& high, const Expr& low) {
  const auto [scale, others] = split(sum, expand(low));
  const auto [high_scale, rest] = split(others, expand(high));
  if (high_scale != multiply(scale, expand(low.operands()[1]))) return false;
  const std::optional<Expr> whole = rule(high, low);
  if (whole) sum = add(rest, multiply(scale, expand(*whole)));
  return whole.has_value();
}

/// A quick test that spares most pairs the polynomial arithmetic.
bool are_related(const Expr& high, const Expr& low) {
  if (low.kind() != Kind::Mod) return false;
  return has_summand(quotient_of(low), high) ||
         (high.kind() == Kind::Mod && has_summand(high.operands()[0], quotient_of(low)));
}

bool join_any(Polynomial& sum) {
  const std::vector<Expr> divisions = divisions_in(sum);
  // Leading digits go first, since they join without a new division.
  for (const Rule rule : {join_quotient, join_remainder}) {
    for (const Expr& low : divisions) {
      for (const Expr& high : divisions) {
        if (are_related(high, low) && join_pair(sum, rule, high, low)) return true;
      }
    }
  }
  return false;
}

}  // namespace

Expr simplify(Polynomial polynomial) {
  while (polynomial.size() > 1 && join_any(polynomial)) {
  }
  return assemble(polynomial);
}

}  // namespace fusile
