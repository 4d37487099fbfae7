#pragma once

#include <compare>
#include <vector>

#include "index/expr.h"

// What an Expr points to. Only for src/index.
namespace fusile {

/// What tells one expression from another.
struct ExprIdentity {
  Expr::Kind kind;
  std::vector<Expr> operands = {};
  // For variables.
  Role role = Role::Size;
  int id = 0;
  Expr extent = 0;
  // For sizes.
  Range size_range = {};
  int64_t size_hint = 0;

  bool operator==(const ExprIdentity&) const = default;
};

constexpr unsigned role_bit(Role role) { return 1U << static_cast<unsigned>(role); }

/// An identity, and what follows from it.
struct ExprNode : ExprIdentity {
  ExprNode(ExprIdentity identity, uint64_t identity_hash, Expr companion);
  ExprNode(const ExprNode&) = delete;
  ExprNode& operator=(const ExprNode&) = delete;
  ~ExprNode();

  /// The one live expression with this identity, which must be in normal form.
  static Expr intern(ExprIdentity identity, Expr companion = 0);
  /// Null for a constant.
  static const ExprNode* of(const Expr& value) { return value.node_.get(); }

  /// Of a Product with a constant, the product without it. Of a Mod, the quotient that goes with it.
  Expr companion;
  uint64_t hash;
  Range range;
  int64_t hint = 0;
  /// The value at one fixed point, where each variable is at the end of its extent: a cheap counterexample.
  int64_t sample = 0;
  /// Greater than that of any operand or extent.
  int depth = 1;
  /// The number of variables and constants in it, each counted wherever it appears.
  int parts = 1;
  unsigned roles = 0;
  unsigned roles_with_extents = 0;
};

/// Throws OverflowError past kMaxExprParts.
void limit_parts(int64_t parts);

int64_t sample_of(const Expr& value);

/// The structural order. Constants come last.
std::strong_ordering compare(const Expr& left, const Expr& right);
inline bool precedes(const Expr& left, const Expr& right) { return std::is_lt(compare(left, right)); }

/// One step of an operation on numbers. It wraps around, and gives zero for a divisor that is not positive.
int64_t fold(Expr::Kind kind, int64_t left, int64_t right);
/// An interval that holds the results of one step of an operation.
Range fold(Expr::Kind kind, Range left, Range right);

}  // namespace fusile
