// Finding and replacing variables. Each walk visits a shared subexpression once.
#include <algorithm>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "index/node.h"
#include "index/polynomial.h"

namespace fusile {
namespace {

using Kind = Expr::Kind;

class Substitution {
 public:
  /// The replacer keeps every variable whose role is not among `roles`.
  Substitution(const Replacer& replacer, unsigned roles) : replacer_(replacer), roles_(roles) {}

  Expr operator()(const Expr& value) {
    const ExprNode* node = ExprNode::of(value);
    if (!node || (node->roles_with_extents & roles_) == 0) return value;
    if (node->kind == Kind::Variable) return variable(value);
    if (node->kind == Kind::Sum || node->kind == Kind::Product) return polynomial(value);
    if (const auto known = done_.find(node); known != done_.end()) return known->second;
    Expr result = binary(value);
    done_.emplace(node, result);
    return result;
  }

 private:
  Expr variable(const Expr& value) {
    if (std::optional<Expr> replacement = replacer_(value)) return *std::move(replacement);
    if (value.role() == Role::Size) return value;
    const Expr extent = (*this)(value.extent());
    return extent == value.extent() ? value : Expr::variable(value.role(), value.id(), extent);
  }

  /// Simplifies once, at the end, when all the digits of a position are there to be joined.
  Expr polynomial(const Expr& value) {
    const Polynomial before = expand(value);
    Polynomial after;
    for (const Monomial& monomial : before) {
      Polynomial product = expand(monomial.coefficient);
      for (const Expr& atom : monomial.atoms()) product = multiply(expand((*this)(atom)), product);
      after = add(after, product);
    }
    return after == before ? value : simplify(std::move(after));
  }

  Expr binary(const Expr& value) {
    const Expr left = (*this)(value.operands()[0]);
    const Expr right = (*this)(value.operands()[1]);
    if (left == value.operands()[0] && right == value.operands()[1]) return value;
    if (value.kind() == Kind::FloorDiv) return floor_div(left, right);
    if (value.kind() == Kind::Mod) return mod(left, right);
    return value.kind() == Kind::Min ? min(left, right) : max(left, right);
  }

  const Replacer& replacer_;
  unsigned roles_;
  std::unordered_map<const ExprNode*, Expr> done_;
};

void collect(const Expr& value, std::unordered_set<const ExprNode*>& seen, std::vector<Expr>& found) {
  if (value.kind() == Kind::Variable) found.push_back(value);
  if (value.kind() >= Kind::FloorDiv && !seen.insert(ExprNode::of(value)).second) return;
  for (const Expr& operand : value.operands()) collect(operand, seen, found);
}

bool holds(const Polynomial& polynomial, const Expr& variable) {
  return std::ranges::any_of(polynomial, [&](const Monomial& monomial) {
    if (monomial.product.kind() == Kind::Variable) return monomial.product == variable;
    return monomial.product.mentions(variable.role()) && std::ranges::count(variables(monomial.product), variable) > 0;
  });
}

}  // namespace

Expr substitute(const Expr& value, const Replacer& replacer) { return Substitution(replacer, ~0U)(value); }

Expr substitute(const Expr& value, Role role, std::span<const Expr> replacements) {
  const auto replace = [&](const Expr& variable) -> std::optional<Expr> {
    if (variable.role() != role) return std::nullopt;
    FUSILE_CHECK(variable.id() < replacements.size(), variable, " has no replacement");
    return replacements[variable.id()];
  };
  return Substitution(replace, role_bit(role))(value);
}

std::vector<Expr> variables(const Expr& value) {
  std::unordered_set<const ExprNode*> seen;
  std::vector<Expr> found;
  collect(value, seen, found);
  std::ranges::sort(found, precedes);
  found.erase(std::unique(found.begin(), found.end()), found.end());
  return found;
}

std::optional<Linear> linear_in(const Expr& value, const Expr& variable) {
  // What stands for a variable of extent 1 is a constant, which nothing depends on.
  if (variable.constant() || !value.mentions(variable.role())) return Linear{0, value};
  auto [coefficient, rest] = split(expand(value), expand(variable));
  if (holds(coefficient, variable) || holds(rest, variable)) return std::nullopt;
  return Linear{simplify(std::move(coefficient)), simplify(std::move(rest))};
}

}  // namespace fusile
