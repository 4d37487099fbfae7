#include "reference/element.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "reference/arithmetic.h"

namespace fusile::reference {
namespace {

using enum ScalarOp;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
/// The least error there is. It lets a zero have either sign.
constexpr double kInexact = std::numeric_limits<double>::denorm_min();
/// For transcendental functions: the 4 units that kernels promise, and one for the C library.
constexpr double kUnitsInTheLastPlace = 5;

struct Format {
  double epsilon;
  double least;  ///< normal number
  double most;
};

template <class Number>
constexpr Format kFormat{std::numeric_limits<Number>::epsilon(), std::numeric_limits<Number>::min(),
                         std::numeric_limits<Number>::max()};

Format format_of(DType dtype) { return dtype == DType::Float32 ? kFormat<float> : kFormat<double>; }

double number(const Element& element) { return std::get<double>(element.value); }

double distance(const Scalar& left, const Scalar& right) {
  if (left == right) return 0;
  if (std::holds_alternative<int64_t>(left)) return kInfinity;
  const double x = std::get<double>(left);
  const double y = std::get<double>(right);
  if (std::isnan(x) || std::isnan(y)) return std::isnan(x) && std::isnan(y) ? 0 : kInfinity;
  return std::abs(x - y);
}

bool may_be_zero(const Element& element) { return element.error > 0 && std::abs(number(element)) <= element.error; }

/// Whether the result could jump or turn between the ends of the operands' intervals, unseen from those ends.
bool is_erratic(ScalarOp op, const Element& x, const Element& y, DType to) {
  // clang-format off
  switch (op) {
    case Rem: return true;
    case Cast: return to == DType::Bool && may_be_zero(x);
    case Eq: case Ne: return may_be_zero({number(x) - number(y), x.error + y.error});
    case Div: return may_be_zero(y);
    case Rsqrt: case Atan2: return may_be_zero(x);
    case Pow: return may_be_zero(x) || (std::signbit(number(x)) && y.error > 0);
    case Sin: case Cos: return x.error > 0.1;
    case Tan: return x.error > std::abs(std::cos(number(x))) / 2;
    default: return false;
  }
  // clang-format on
}

template <class Pick>
Scalar compute_with(ScalarOp op, std::span<const Element> operands, DType from, DType to, Pick pick) {
  const auto at = [&](size_t i) { return pick(std::min(i, operands.size() - 1)); };
  return compute(op, {at(0), at(1), at(2)}, from, to);
}

/// How far `result` moves as inexact floating-point operands move to the ends of their intervals.
double inherited_error(ScalarOp op, std::span<const Element> operands, DType from, DType to, const Scalar& result) {
  if (is_erratic(op, operands.front(), operands.back(), to)) return kInfinity;
  double error = is_float(to) ? kInexact : 0;
  for (unsigned corner = 0; corner < 1U << operands.size(); ++corner) {
    const Scalar moved = compute_with(op, operands, from, to, [&](size_t i) {
      const Element& operand = operands[i];
      if (operand.error == 0) return operand.value;
      return convert(number(operand) + (corner >> i & 1 ? operand.error : -operand.error), from);
    });
    error = std::max(error, distance(moved, result));
  }
  return error;
}

/// The freedom that the operation itself leaves to a kernel.
double own_error(ScalarOp op, std::span<const Element> operands, DType from, DType to, const Scalar& result) {
  if (op == Bitcast) return has_exact_bits(operands[0]) ? 0 : kInfinity;
  if (!is_float(from)) return 0;
  const double x = number(operands.front());
  const double y = number(operands.back());
  if (op == Cast && is_integer(to)) {
    return static_cast<double>(std::get<int64_t>(result)) == std::trunc(x) ? 0 : kInfinity;
  }
  if (op == Min || op == Max) return x == y && std::signbit(x) != std::signbit(y) ? kInexact : 0;
  if (op < Rsqrt || !std::isfinite(std::get<double>(result))) return 0;
  const double growth = op != precise(op) && std::isfinite(x) ? std::abs(x) : 0;
  return (kUnitsInTheLastPlace + growth) * format_of(to).epsilon * std::abs(std::get<double>(result)) +
         format_of(to).least;
}

Element sum(std::span<const Element> elements, DType dtype, bool chained) {
  long double total = 0;
  double magnitude = 0;
  double error = kInexact;
  for (const Element& element : elements) {
    total += number(element);
    if (std::isfinite(number(element))) magnitude += std::abs(number(element));
    error += element.error;
  }
  if (magnitude + error > format_of(dtype).most / 2) return unspecified(dtype);
  // A sum in chunks stays well within this many roundings; a single long chain need not.
  const auto count = static_cast<double>(elements.size());
  const double roundings = chained ? count : std::min(count, 16 + std::sqrt(count));
  return {convert(static_cast<double>(total), dtype), error + roundings * format_of(dtype).epsilon * magnitude};
}

Element product(std::span<const Element> elements, DType dtype) {
  const Format format = format_of(dtype);
  long double total = 1;
  long double widened = 1;
  // The extremes of the partial products, over all orders.
  double largest = 1;
  double smallest = 1;
  for (const Element& element : elements) {
    const double magnitude = std::abs(number(element));
    total *= number(element);
    widened *= (magnitude + element.error) * (1.0L + format.epsilon);
    largest *= std::max(magnitude + element.error, 1.0);
    if (magnitude > 0) smallest *= std::min(magnitude, 1.0);
  }
  if (!(largest < format.most / 2) || smallest < format.least * 2) return unspecified(dtype);
  return {convert(static_cast<double>(total), dtype), static_cast<double>(widened - std::abs(total)) + format.least};
}

}  // namespace

bool Element::admits(const Scalar& actual) const {
  if (distance(value, actual) > error) return false;
  const auto* number = std::get_if<double>(&actual);
  return error > 0 || !number || *number != 0 || std::signbit(*number) == std::signbit(std::get<double>(value));
}

Element unspecified(DType dtype) { return {convert(int64_t{1}, dtype), kInfinity}; }

bool has_exact_bits(const Element& element) {
  const auto* number = std::get_if<double>(&element.value);
  return element.error == 0 && !(number && std::isnan(*number));
}

Element apply(ScalarOp op, std::span<const Element> operands, DType from, DType to) {
  if (op == Select && !operands[0].is_unspecified()) return operands[std::get<int64_t>(operands[0].value) ? 1 : 2];
  if (std::ranges::any_of(operands, &Element::is_unspecified)) return unspecified(to);
  const Scalar result = compute_with(op, operands, from, to, [&](size_t i) { return operands[i].value; });
  const double error = own_error(op, operands, from, to, result);
  if (std::ranges::all_of(operands, [](const Element& operand) { return operand.error == 0; })) return {result, error};
  return {result, error + inherited_error(op, operands, from, to, result)};
}

Element reduce(ScalarOp combine, std::span<const Element> elements, DType dtype, bool chained) {
  if (is_float(dtype) && combine == Add) return sum(elements, dtype, chained);
  if (is_float(dtype) && combine == Mul) return product(elements, dtype);
  Element total{identity_of(combine, dtype)};
  for (const Element& element : elements) total = apply(combine, std::array{total, element}, dtype, dtype);
  return total;
}

}  // namespace fusile::reference
