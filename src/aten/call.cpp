#include "aten/call.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace fusile::aten {
namespace {

int64_t known(const Expr& value) {
  const auto constant = value.constant();
  if (!constant) throw Declined();
  return *constant;
}

int wrap_dim(const Expr& given, int rank) {
  const auto dim = static_cast<int>(known(given));
  return dim < 0 ? dim + std::max(rank, 1) : dim;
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

bool holds(DType dtype, double number) {
  if (is_float(dtype)) return !std::isfinite(number) || std::isfinite(std::get<double>(convert(number, dtype)));
  if (dtype == DType::Bool) return true;
  const auto limit = [&](ScalarOp op) { return static_cast<double>(std::get<int64_t>(identity_of(op, dtype))); };
  return number >= limit(ScalarOp::Max) && number <= limit(ScalarOp::Min);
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
  if (is_tensor(position)) return tensor(position).to(dtype);
  if (const auto* number = std::get_if<Expr>(&at(position).value)) return iota(*number, {}).to(dtype);
  return full(real(position), dtype);
}

Value Call::checked_operand(int position) const {
  if (!is_tensor(position)) decline_unless(holds(dtype(), operand(position, DType::Float64).literal().value_or(0)));
  return operand(position);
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
