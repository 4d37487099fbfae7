#include "frontend/torch/import/symbols.h"

#include <nanobind/stl/string.h>

#include <numeric>

namespace fusile::torch {
namespace {

constexpr int64_t kMaxExponent = 16;

std::optional<Expr> call_function(const std::string& function, const std::vector<Expr>& operands) {
  if (operands.empty()) return std::nullopt;
  const auto fold = [&](auto combine) {
    return std::accumulate(operands.begin() + 1, operands.end(), operands[0], combine);
  };
  if (function == "Add") return fold(std::plus<>());
  if (function == "Mul") return fold(std::multiplies<>());
  if (function == "Min") return fold(min);
  if (function == "Max") return fold(max);
  if (function == "Abs") return max(operands[0], -operands[0]);
  if (function == "Identity") return operands[0];
  if (operands.size() != 2) return std::nullopt;

  const Expr& left = operands[0];
  const Expr& right = operands[1];
  const bool divides = function == "FloorDiv" || function == "CleanDiv";
  if (divides && right.range().max < 0) return floor_div(-left, -right);
  if (right.range().min < 0) return std::nullopt;
  if (divides) return floor_div(left, right);
  if (function == "Mod" || function == "PythonMod") return mod(left, right);
  const std::optional<int64_t> exponent = right.constant();
  if ((function == "Pow" || function == "PowByNatural") && exponent && *exponent <= kMaxExponent) {
    Expr power = 1;
    for (int64_t i = 0; i < *exponent; ++i) power *= left;
    return power;
  }
  return std::nullopt;
}

}  // namespace

bool Symbols::is_symbol(nb::handle integer) {
  return !PyLong_Check(integer.ptr()) && nb::cast<bool>(integer.attr("is_Symbol"));
}

std::optional<Expr> Symbols::translate(nb::handle integer) {
  if (PyLong_Check(integer.ptr())) {
    int64_t value = 0;
    return nb::try_cast(integer, value) ? std::optional<Expr>(value) : std::nullopt;
  }
  if (positions_.contains(integer)) return values_[nb::cast<size_t>(positions_[integer])];
  if (nb::cast<bool>(integer.attr("is_Integer"))) return translate(nb::int_(integer));

  std::vector<Expr> operands;
  for (const nb::handle argument : nb::tuple(integer.attr("args"))) {
    const std::optional<Expr> operand = translate(argument);
    if (!operand) return std::nullopt;
    operands.push_back(*operand);
  }
  const std::optional<Expr> value = call_function(nb::cast<std::string>(integer.type().attr("__name__")), operands);
  return value ? std::optional(remember(integer, *value)) : std::nullopt;
}

Expr Symbols::declare(nb::handle expression) {
  const nb::object assumptions = describe_(expression);
  const Range range{nb::cast<int64_t>(assumptions[0]), nb::cast<int64_t>(assumptions[1])};
  return remember(expression,
                  range.min == range.max ? Expr(range.min) : add_size(range, nb::cast<int64_t>(assumptions[2])));
}

Expr Symbols::remember(nb::handle expression, Expr value) {
  positions_[expression] = values_.size();
  return values_.emplace_back(std::move(value));
}

}  // namespace fusile::torch
