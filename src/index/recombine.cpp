// Joins the quotients and remainders in a sum: what a reshape takes apart, an address puts together again. Element i of
// a flattened [2, 3, 4] lies at 12*(i // 12) + 4*(i // 4 % 3) + i % 4, which becomes 4*(i // 4) + i % 4, and then i.
#include <algorithm>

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

/// For a remainder `low == x % d`, a simpler form of `d * high + low`.
struct Rule {
  bool (*applies)(const Expr& high, const Expr& low);
  Expr (*joined)(const Expr& high, const Expr& low);
};

// d * (x // d + z) + x % d  ==  x + d * z
constexpr Rule kQuotientRule{
    [](const Expr& high, const Expr& low) { return has_summand(quotient_of(low), high); },
    [](const Expr& high, const Expr& low) { return low.operands()[0] + low.operands()[1] * (high - quotient_of(low)); },
};

// d * ((x // d + z) % b) + x % d  ==  (x + d * z) % (d * b)
constexpr Rule kRemainderRule{
    [](const Expr& high, const Expr& low) {
      return high.kind() == Kind::Mod && has_summand(high.operands()[0], quotient_of(low));
    },
    [](const Expr& high, const Expr& low) {
      return mod(kQuotientRule.joined(high.operands()[0], low), low.operands()[1] * high.operands()[1]);
    },
};

/// Applies the rule if the sum holds `scale * (d * high + low)`, for any scale.
bool join_pair(Polynomial& sum, const Rule& rule, const Expr& high, const Expr& low) {
  if (low.kind() != Kind::Mod || !rule.applies(high, low)) return false;
  const auto [scale, others] = split(sum, expand(low));
  const auto [high_scale, rest] = split(others, expand(high));
  if (high_scale != multiply(scale, expand(low.operands()[1]))) return false;
  sum = add(rest, multiply(scale, expand(rule.joined(high, low))));
  return true;
}

bool join_any(Polynomial& sum) {
  const std::vector<Expr> divisions = divisions_in(sum);
  // Leading digits go first, since they join without a new division.
  for (const Rule& rule : {kQuotientRule, kRemainderRule}) {
    for (const Expr& low : divisions) {
      for (const Expr& high : divisions) {
        if (join_pair(sum, rule, high, low)) return true;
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
