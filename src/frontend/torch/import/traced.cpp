#include "frontend/torch/import/traced.h"

#include <nanobind/stl/string.h>

namespace fusile::torch {
namespace {

using aten::Argument;

std::optional<Argument> to_argument(nb::handle object, const Converter& convert);

std::optional<Argument> to_argument(const Value& value) {
  if (const auto* tensor = std::get_if<Value::Tensor>(&value.value)) return Argument{aten::Tensor(*tensor)};
  if (const auto* integer = std::get_if<Expr>(&value.value)) return Argument{*integer};
  const auto [node, is_float] = std::get<Value::Object>(value.value);
  if (!is_float) return std::nullopt;
  return Argument{aten::Tensor{.value = node, .meta = {DType::Float64, {}, {}, {}}, .base = node, .is_number = true}};
}

std::optional<Argument> to_list(nb::handle items, const Converter& convert) {
  Argument::List list;
  for (const nb::handle item : items) {
    std::optional<Argument> argument = to_argument(item, convert);
    if (!argument) return std::nullopt;
    list.push_back(std::move(*argument));
  }
  return Argument{std::move(list)};
}

std::optional<Argument> to_argument(nb::handle object, const Converter& convert) {
  if (std::optional<Argument> converted = convert ? convert(object) : std::nullopt) return converted;
  if (const Value* value = as_value(object)) return to_argument(*value);
  if (object.is_none()) return Argument{};
  if (nb::isinstance<nb::bool_>(object)) return Argument{nb::cast<bool>(object)};
  if (int64_t integer = 0; nb::isinstance<nb::int_>(object) && nb::try_cast(object, integer)) {
    return Argument{Expr(integer)};
  }
  if (nb::isinstance<nb::float_>(object)) return Argument{nb::cast<double>(object)};
  if (nb::isinstance<nb::list>(object) || nb::isinstance<nb::tuple>(object)) return to_list(object, convert);
  if (nb::isinstance<nb::str>(object)) return Argument{nb::cast<std::string>(object)};
  if (const auto dtype = dtype_from_python(object); dtype && dtype != DType::Opaque) return Argument{*dtype};
  if (const auto device = device_from_python(object)) return Argument{*device};
  const nb::module_ torch = nb::module_::import_("torch");
  if (object.type().is(torch.attr("layout")) || object.type().is(torch.attr("memory_format"))) {
    return Argument{nb::cast<std::string>(nb::str(object))};
  }
  return std::nullopt;
}

}  // namespace

const Value* as_value(nb::handle object) { return as<Value>(object); }

nb::object wrap(Value value) { return nb::cast(std::move(value)); }

const Value::Tensor* tensor_in(const Value* value) {
  return value ? std::get_if<Value::Tensor>(&value->value) : nullptr;
}

ValueId node_of(const Value& value) {
  return tensor_in(&value) ? tensor_in(&value)->value : std::get<Value::Object>(value.value).value;
}

Value::Object opaque_object(ValueId node, nb::handle traced) { return {node, as<TracedFloat>(traced) != nullptr}; }

bool can_store(const Value::Tensor* to, const Value::Tensor* from) {
  return to && from && to->meta.dtype == from->meta.dtype && to->meta.device == from->meta.device &&
         to->meta.sizes == from->meta.sizes;
}

std::optional<std::vector<Argument>> bind_arguments(const Callee& callee, const nb::tuple& arguments,
                                                    const nb::dict& keywords, const Converter& convert) {
  std::vector<Argument> bound;
  for (const auto& [name, default_value] : callee.parameters) {
    const size_t position = bound.size();
    std::optional<Argument> argument = to_argument(
        position < arguments.size() ? nb::object(arguments[position]) : keywords.get(name.c_str(), default_value),
        convert);
    if (!argument) return std::nullopt;
    bound.push_back(std::move(*argument));
  }
  return bound;
}

}  // namespace fusile::torch
