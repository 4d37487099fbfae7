// Inequalities, and the minima and maxima that they decide.
#include <algorithm>
#include <numeric>
#include <utility>

#include "index/node.h"
#include "index/polynomial.h"

namespace fusile {
namespace {

using Kind = Expr::Kind;

/// The search gives up after this many steps.
constexpr int kProofSteps = 200;

/// `scale * atom + rest`.
struct Around {
  Expr atom;
  Polynomial scale;
  Polynomial rest;

  Polynomial with(const Expr& value) const { return add(rest, multiply(scale, expand(value))); }
};

/// The distinct atoms, each before those that its bounds can mention.
std::vector<Expr> outermost_first(const Polynomial& polynomial) {
  std::vector<Expr> atoms;
  for (const Monomial& monomial : polynomial) {
    for (const Expr& atom : monomial.atoms()) {
      if (std::ranges::find(atoms, atom) == atoms.end()) atoms.push_back(atom);
    }
  }
  std::ranges::stable_sort(atoms, std::greater(), [](const Expr& atom) { return ExprNode::of(atom)->depth; });
  return atoms;
}

Range range_of(const Polynomial& polynomial) {
  Range sum{0, 0};
  for (const auto& [product, coefficient] : polynomial) {
    sum = fold(Kind::Sum, sum, fold(Kind::Product, product.range(), Range{coefficient, coefficient}));
  }
  return sum;
}

int64_t sample_of_sum(const Polynomial& polynomial) {
  int64_t sum = 0;
  for (const auto& [product, coefficient] : polynomial) {
    sum = fold(Kind::Sum, sum, fold(Kind::Product, sample_of(product), coefficient));
  }
  return sum;
}

/// Proves polynomials non-negative by replacing one atom after another with the bound that makes them least.
class Prover {
 public:
  bool non_negative(const Polynomial& polynomial) {
    const Range range = range_of(polynomial);
    if (range.min >= 0) return true;
    if (range.max < 0 || sample_of_sum(polynomial) < 0 || --steps_left_ < 0) return false;
    for (const Expr& atom : outermost_first(polynomial)) {
      auto [scale, rest] = split(polynomial, expand(atom));
      const Around around{atom, std::move(scale), std::move(rest)};
      if (non_negative(around.scale)) return holds_at_bound(around, false);
      if (non_negative(add({}, around.scale, -1))) return holds_at_bound(around, true);
    }
    return false;
  }

 private:
  bool holds_with(const Around& around, const Expr& value) { return non_negative(around.with(value)); }

  bool holds_at_bound(const Around& around, bool upper) {
    if (holds_at_symbolic_bound(around, upper)) return true;
    const int64_t end = upper ? around.atom.range().max : around.atom.range().min;
    return end != Range().min && end != Range().max && holds_with(around, end);
  }

  bool holds_at_symbolic_bound(const Around& around, bool upper) {
    const Expr& atom = around.atom;
    if (atom.kind() == Kind::Variable) {
      return upper && atom.role() != Role::Size && !atom.extent().constant() && holds_with(around, atom.extent() - 1);
    }
    const Expr& left = atom.operands()[0];
    const Expr& right = atom.operands()[1];
    if (atom.kind() == Kind::Min || atom.kind() == Kind::Max) {
      // Either operand bounds a minimum from above. From below, it is one of the two.
      if (upper == (atom.kind() == Kind::Min)) return holds_with(around, left) || holds_with(around, right);
      return holds_with(around, left) && holds_with(around, right);
    }
    if (atom.kind() == Kind::FloorDiv && holds_times_divisor(around, upper)) return true;
    if (!upper) return atom.range().min < 0 && non_negative(expand(left)) && holds_with(around, 0);
    // x % d <= d - 1
    if (atom.kind() == Kind::Mod && !right.constant() && holds_with(around, right - 1)) return true;
    // x % d <= x and x // d <= x,   if 0 <= x
    return non_negative(expand(left)) && holds_with(around, left);
  }

  // 0 <= p   if 0 <= d * p + d - 1,   and in d * p:   x - d + 1 <= d * (x // d) <= x
  bool holds_times_divisor(const Around& around, bool upper) {
    const Polynomial x = expand(around.atom.operands()[0]);
    const Polynomial d = expand(around.atom.operands()[1]);
    const Polynomial slack = add(d, expand(-1));
    const Polynomial scaled = multiply(around.scale, upper ? x : add(x, slack, -1));
    return non_negative(add(add(scaled, multiply(around.rest, d)), slack));
  }

  int steps_left_ = kProofSteps;
};

/// Whether `left + gap <= right` is proven, for a gap of 0 or 1.
bool known_apart(const Expr& left, const Expr& right, int gap) {
  if (left == right) return gap == 0;
  if (__int128{left.range().max} + gap <= right.range().min) return true;
  if (__int128{sample_of(left)} + gap > sample_of(right)) return false;
  try {
    return Prover().non_negative(add(add(expand(right), expand(left), -1), expand(gap), -1));
  } catch (const OverflowError&) {
    return false;
  }
}

Expr extremum(Kind kind, const Expr& left, const Expr& right) {
  if (known_at_most(left, right)) return kind == Kind::Min ? left : right;
  if (known_at_most(right, left)) return kind == Kind::Min ? right : left;
  // min(g * x, g * y)  ==  g * min(x, y)
  if (const int64_t g = std::gcd(known_divisor(left), known_divisor(right)); g > 1) {
    return g * extremum(kind, floor_div(left, g), floor_div(right, g));
  }
  if (precedes(right, left)) return ExprNode::intern({kind, {right, left}});
  return ExprNode::intern({kind, {left, right}});
}

}  // namespace

bool known_at_most(const Expr& left, const Expr& right) { return known_apart(left, right, 0); }

bool known_less(const Expr& left, const Expr& right) { return known_apart(left, right, 1); }

Expr min(const Expr& left, const Expr& right) { return extremum(Kind::Min, left, right); }

Expr max(const Expr& left, const Expr& right) { return extremum(Kind::Max, left, right); }

}  // namespace fusile
