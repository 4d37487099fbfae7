#pragma once

#include <optional>
#include <vector>

#include "frontend/torch/python.h"
#include "index/expr.h"

namespace fusile::torch {

/// Translates PyTorch's symbolic integers, which are sympy expressions, into Exprs.
class Symbols {
 public:
  /// `describe(expression)` gives its least value, its greatest, and a hint.
  explicit Symbols(nb::object describe) : describe_(std::move(describe)) {}

  /// Takes an int or an expression. Gives nothing if a symbol or a function in it has no counterpart.
  std::optional<Expr> translate(nb::handle integer);
  /// From now on, the expression is a size of its own. The caller sees to it that the program binds it.
  Expr declare(nb::handle expression);

  /// A size that PyTorch does not know of.
  Expr add_size(Range range, int64_t hint) { return Expr::size(count_++, range, hint); }

  int count() const { return count_; }
  static bool is_symbol(nb::handle integer);

 private:
  Expr remember(nb::handle expression, Expr value);

  nb::object describe_;
  nb::dict positions_;  ///< from an expression to its place in `values_`
  std::vector<Expr> values_;
  int count_ = 0;
};

}  // namespace fusile::torch
