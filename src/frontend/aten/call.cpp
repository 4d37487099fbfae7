#include "frontend/aten/call.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <set>
#include <utility>
#include "support/text.h"

namespace fusile::aten {
namespace {

int64_t known(const Expr& value) {
  const auto constant = value.constant();
  if (!constant) throw Declined();
  return *constant;
}

int wrap_dim(const Expr& given, int rank) {
  const int64_t dim = known(given);
  const int count = std::max(rank, 1);
  decline_unless(dim >= -count && dim < count);
  return static_cast<int>(dim < 0 ? dim + count : dim);
}

/// Among operands of one category, the dtype is decided by those of the highest priority.
enum class Priority : uint8_t { Number, ZeroDim, Dimensioned };
enum class Category : uint8_t { Bool, Integer, Float };

Category category(DType dtype) {
  if (is_float(dtype)) return Category::Float;
  return is_integer(dtype) ? Category::Integer : Category::Bool;
}

std::pair<DType, Priority> promotion_of(const Argument& argument, DType default_float) {
  if (const auto* tensor = std::get_if<Tensor>(&argument.value)) {
    return {tensor->meta.dtype, tensor->meta.sizes.empty() ? Priority::ZeroDim : Priority::Dimensioned};
  }
  if (std::holds_alternative<double>(argument.value)) return {default_float, Priority::Number};
  return {std::holds_alternative<bool>(argument.value) ? DType::Bool : DType::Int64, Priority::Number};
}

DType promote(DType left, DType right) {
  const auto [low, high] = std::minmax(left, right);
  if (low == DType::UInt8 && high == DType::Int8) return DType::Int16;
  if (low == DType::Float16 && high == DType::BFloat16) return DType::Float32;
  return high;
}

/// The integers that the dtype holds, as far as int64 reaches.
Range integers_of(DType dtype) {
  if (dtype == DType::Float16) return {-65504, 65504};
  if (!is_integer(dtype)) return {};
  return {std::get<int64_t>(identity_of(ScalarOp::Max, dtype)), std::get<int64_t>(identity_of(ScalarOp::Min, dtype))};
}

std::string overflow_of(DType dtype) { return text("a number cannot be converted to ", dtype, " without overflow"); }

bool holds(DType dtype, double number) {
  if (is_float(dtype)) return !std::isfinite(number) || std::abs(number) <= largest_finite(dtype);
  const auto [least, most] = integers_of(dtype);
  // The greatest int64 rounds up, to a double that is out of range.
  return dtype == DType::Bool ||
         (number >= static_cast<double>(least) && number <= static_cast<double>(most) && number < 0x1p63);
}

}  // namespace

bool Call::has(int position) const {
  return position < std::ssize(traced_->arguments) && !std::holds_alternative<std::monostate>(at(position).value);
}

std::vector<std::optional<Value>> Call::tensors(int position) const {
  std::vector<std::optional<Value>> values;
  for (const Argument& item : get<Argument::List>(at(position))) {
    const bool absent = std::holds_alternative<std::monostate>(item.value);
    values.push_back(absent ? std::nullopt : std::optional(value_of(get<Tensor>(item).value)));
  }
  return values;
}

Value Call::operand(int position, DType dtype) const {
  if (is_tensor(position)) return with_bitcast_last(tensor(position)).to(dtype);
  if (const auto* number = std::get_if<Expr>(&at(position).value)) return iota(*number, {}).to(dtype);
  return full(real(position), dtype);
}

Value Call::checked_operand(int position) const {
  if (const auto* number = std::get_if<Expr>(&at(position).value)) return checked_integer(*number);
  if (is_real(position)) decline_unless(holds(dtype(), real(position)));
  if (is_tensor(position) && traced(position).is_number && dtype() != DType::Float64) {
    const Expr& bits = traced(position).magnitude_bits;
    const Expr above_largest = bits - std::bit_cast<int64_t>(largest_finite(dtype()));
    const Expr below_infinity = std::bit_cast<int64_t>(std::numeric_limits<double>::infinity()) - bits;
    decline_unless(graph_->require_at_most(min(above_largest, below_infinity), 0, overflow_of(dtype())));
  }
  return operand(position);
}

Value Call::item_operand(int position) const {
  if (!is_tensor(position) || traced(position).is_number) return checked_operand(position);
  const DType given = traced(position).meta.dtype;
  const auto [least, most] = integers_of(given);
  const bool always_fits =
      given == dtype() || given == DType::Bool ||
      (is_float(given) ? is_float(dtype()) && holds(dtype(), largest_finite(given))
                       : holds(dtype(), static_cast<double>(least)) && holds(dtype(), static_cast<double>(most)));
  const std::optional<double> known = tensor(position).literal();
  decline_unless(known ? holds(dtype(), *known) : always_fits);
  return operand(position);
}

Value Call::checked_integer(const Expr& number) const {
  auto [least, most] = integers_of(dtype());
  if (dtype() == DType::UInt8 && !number.constant()) least = -most;  // eager lets these wrap
  const std::string message = overflow_of(dtype());
  if (number.range().min < least) decline_unless(graph_->require_at_most(least, number, message));
  if (number.range().max > most) decline_unless(graph_->require_at_most(number, most, message));
  return iota(number, {}).to(dtype());
}

Value Call::bound_operand(int position, ScalarOp op) const {
  if (is_half(dtype()) && !on_cpu()) return operand(position);  // a GPU keeps the bound in float32
  const auto* number = std::get_if<Expr>(&at(position).value);
  if (number == nullptr || !is_integer(dtype()) || !settings().clamp_saturates) return checked_operand(position);
  const auto [least, most] = integers_of(dtype());
  const bool is_lower = op == ScalarOp::Max;
  const Expr saturated = is_lower ? (number->range().min < least ? max(*number, least) : *number)
                                  : (number->range().max > most ? min(*number, most) : *number);
  if (saturated.range().min < least)
    decline_unless(graph_->require_at_most(least, saturated, "the upper bound is out of range"));
  return checked_integer(saturated);
}

DType Call::common_dtype(int left, int right) const {
  const auto [left_dtype, left_priority] = promotion_of(at(left), settings().default_float);
  const auto [right_dtype, right_priority] = promotion_of(at(right), settings().default_float);
  if (left_priority == right_priority || category(left_dtype) != category(right_dtype)) {
    return promote(left_dtype, right_dtype);
  }
  return left_priority > right_priority ? left_dtype : right_dtype;
}

Argument::List Call::as_list(int position) const {
  if (!has(position)) return {};
  const auto* list = std::get_if<Argument::List>(&at(position).value);
  return list != nullptr ? *list : Argument::List{at(position)};
}

std::vector<bool> Call::flags(int position) const {
  std::vector<bool> values;
  for (const Argument& item : as_list(position)) values.push_back(get<bool>(item));
  return values;
}

Shape Call::integers(int position) const {
  Shape values;
  for (const Argument& item : as_list(position)) values.push_back(get<Expr>(item));
  return values;
}

int64_t Call::constant(int position) const { return known(integer(position)); }

double Call::real(int position) const {
  if (is_real(position)) return get<double>(at(position));
  if (std::holds_alternative<bool>(at(position).value)) return flag(position) ? 1 : 0;
  return static_cast<double>(constant(position));
}

int Call::dim(int position, int rank) const { return wrap_dim(integer(position), rank); }

Dims Call::dims(int position, int rank) const {
  Dims dims;
  for (const Expr& dim : integers(position)) dims.push_back(wrap_dim(dim, rank));
  decline_unless(std::set(dims.begin(), dims.end()).size() == dims.size());
  return dims;
}

Value Call::value_of(ValueId id) const {
  const Value value(*graph_, id);
  if (value.device() == device()) return value;
  const auto* constant = (*graph_)[id].as<op::Constant>();
  if (constant == nullptr) throw Declined();
  return full(constant->value, value.dtype(), value.sizes());
}

Value Call::full(Scalar number, DType dtype, const Shape& sizes) const {
  decline_unless(!is_float8(dtype));
  return {*graph_, graph_->constant(number, dtype, device(), sizes)};
}

Value Call::iota(const Expr& value, const Shape& sizes) const {
  if (const auto number = value.constant()) return full(*number, DType::Int64, sizes);
  return {*graph_, graph_->iota(value, device(), sizes)};
}

Value Call::narrow_iota(const Expr& value, const Shape& sizes) const {
  const bool fits = std::in_range<int32_t>(value.range().min) && std::in_range<int32_t>(value.range().max);
  return iota(value, sizes).to(fits ? DType::Int32 : DType::Int64);
}

}  // namespace fusile::aten
