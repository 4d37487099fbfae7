#pragma once

#include <span>
#include <vector>

#include "index/expr.h"
#include "support/error.h"

// Expressions taken apart, so that a chain of arithmetic interns no sum but its last. Only for src/index.
namespace fusile {

/// A constant of an expression does not fit in 64 bits.
class OverflowError : public Error {
 public:
  explicit OverflowError(const std::string& cause = "a size or an index overflows 64 bits") : Error(cause) {}
};

/// A constant times a product of atoms.
struct Monomial {
  Expr product;  ///< 1, an atom, or a Product without a constant
  int64_t coefficient;

  /// Sorted.
  std::span<const Expr> atoms() const;
  bool is_constant() const { return product == 1; }
  bool operator==(const Monomial&) const = default;
};

/// Monomials with distinct products and no zero coefficient: higher degrees first, then in the order of their atoms.
using Polynomial = std::vector<Monomial>;

Polynomial expand(const Expr& value);
/// The expression with exactly these monomials.
Expr assemble(const Polynomial& polynomial);
/// The same, once the quotients and remainders that belong together have been joined.
Expr simplify(Polynomial polynomial);

/// `left + scale * right`.
Polynomial add(const Polynomial& left, const Polynomial& right, int64_t scale = 1);
Polynomial multiply(const Polynomial& left, const Polynomial& right);

/// The greatest common divisor, with a positive coefficient.
Monomial common_factor(const Monomial& left, const Monomial& right);

/// `factor * multiple + rest`, for some factor.
struct LongDivision {
  Polynomial multiple;
  Polynomial rest;
};
/// Long division, taking only monomials that the leading one of `factor` divides exactly.
LongDivision split(Polynomial polynomial, const Polynomial& factor);

}  // namespace fusile
