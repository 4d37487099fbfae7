// The part of the Importer that turns a call into primitives, or else leaves it to a library.
#include <algorithm>

#include "frontend/aten/definitions.h"
#include "frontend/torch/host/shim_call.h"
#include "frontend/torch/import/importer.h"
#include "support/error.h"

namespace fusile::torch {
namespace {

constexpr std::string_view kSeeds = "fusile.seeds.default";

/// What `arguments[0].copy_(arguments[1])` returns: the input, with its new contents.
nb::object mutated(const nb::tuple& arguments) {
  const Value::Tensor* target = tensor_in(as_value(arguments[0]));
  const Value::Tensor* source = tensor_in(as_value(arguments[1]));
  if (!can_store(target, source)) return arguments[0];
  Value::Tensor result = *target;
  result.value = source->value;
  return wrap({std::move(result)});
}

/// A copy from pinned memory goes on reading it after the call has returned.
bool copies_asynchronously(const Callee& callee, const aten::Operator& op) {
  const auto parameter = std::ranges::find(callee.parameters, "non_blocking", &Callee::Parameter::name);
  if (parameter == callee.parameters.end()) return false;
  const auto* flag = std::get_if<bool>(&op.arguments[parameter - callee.parameters.begin()].value);
  return flag != nullptr && *flag;
}

/// The memory-efficient attention keeps its dropout's seed on the host, but elsewhere while it is being captured.
bool has_dropout_on_host(const Callee& callee, const aten::Operator& op) {
  const auto parameter = std::ranges::find(callee.parameters, "dropout_p", &Callee::Parameter::name);
  if (parameter == callee.parameters.end() || !op.name.starts_with("_scaled_dot_product_efficient")) return false;
  const auto* chance = std::get_if<double>(&op.arguments[parameter - callee.parameters.begin()].value);
  return chance == nullptr || *chance != 0;
}

/// Whether the operands are the operator's tensors, as its schema lists them. Keywords may come in any order.
bool has_tensors_in_order(const aten::Operator& op, std::span<const Value* const> operands) {
  for (const aten::Argument& argument : op.arguments) {
    const auto* tensor = std::get_if<aten::Tensor>(&argument.value);
    if (tensor == nullptr) continue;
    if (operands.empty() || !tensor_in(operands[0]) || tensor_in(operands[0])->value != tensor->value) return false;
    operands = operands.subspan(1);
  }
  return operands.empty();
}

/// Why no kernel does the call's work.
const char* reason_for(const Callee& callee, bool has_opaque_operand) {
  const std::string_view name = std::string_view(callee.name).substr(callee.name.find('.') + 1);
  if (!callee.is_aten) return "it is not an ATen operator, so Fusile cannot see inside it";
  if (!aten::has_lowering(name)) return "Fusile generates no code for this operator";
  if (has_opaque_operand) return "an operand has a type, a layout or a device that kernels cannot hold";
  return "Fusile generates this operator, but not for these arguments or this mix of devices";
}

nb::object to_int() { return nb::borrow(reinterpret_cast<PyObject*>(&PyLong_Type)); }

}  // namespace

ArgumentTree Importer::make_tree(nb::handle object, Placeholders& placeholders) {
  if (const Value* value = as_value(object)) {
    if (const auto* integer = std::get_if<Expr>(&value->value)) return {placeholders.integers.emplace_back(*integer)};
    placeholders.operands.push_back(value);
    return {ArgumentTree::Operand{placeholders.operands.size() - 1}};
  }
  using Type = ArgumentTree::Container::Type;
  ArgumentTree::Container container;
  const auto add = [&](nb::handle item) { container.items.push_back(make_tree(item, placeholders)); };
  if (nb::isinstance<nb::dict>(object)) {
    container.type = Type::Dict;
    for (const auto [key, item] : nb::borrow<nb::dict>(object)) {
      add(key);
      add(item);
    }
  } else if (nb::isinstance<nb::slice>(object)) {
    container.type = Type::Slice;
    for (const char* part : {"start", "stop", "step"}) add(object.attr(part));
  } else if (nb::isinstance<nb::list>(object) || nb::isinstance<nb::tuple>(object)) {
    container.type = nb::isinstance<nb::list>(object) ? Type::List : Type::Tuple;
    for (const nb::handle item : object) add(item);
  }
  const auto is_constant = [](const ArgumentTree& item) { return std::holds_alternative<nb::object>(item.value); };
  if (std::ranges::all_of(container.items, is_constant)) return {nb::borrow(object)};
  return {std::move(container)};
}

nb::list Importer::call(const Callee& callee, const nb::tuple& arguments, const nb::dict& keywords,
                        const nb::list& results, bool returns_sequence, const nb::list& bindings) {
  const auto only = [](const nb::object& value) { return nb::list(nb::make_tuple(value)); };
  const auto* traced_integer = results.size() == 1 ? as<TracedInteger>(results[0]) : nullptr;
  const bool is_size_arithmetic = traced_integer != nullptr && !callee.has_effects && bindings.size() == 0;
  if (const auto known = is_size_arithmetic ? symbols_.translate(traced_integer->value) : std::nullopt)
    return only(wrap({*known}));
  if (callee.name == "aten.copy_.default" && mutate_input(arguments)) return only(mutated(arguments));

  Placeholders placeholders;
  const std::shared_ptr<PythonCall> python = python_call(callee, arguments, keywords, results, placeholders);
  python->returns_sequence = returns_sequence;
  for (const nb::handle binding : bindings) bind_size(*python, binding[0], binding[1]);
  if (traced_integer != nullptr && !returns_sequence && !symbols_.translate(traced_integer->value))
    bind_size(*python, traced_integer->value, to_int());

  std::shared_ptr<const LibraryCall> runner = python;
  std::optional<aten::Definition> definition;
  if (callee.name == kSeeds) runner = std::make_shared<DrawSeeds>();
  if (const auto op = python->bindings.empty() ? as_operator(callee, arguments, keywords, results) : std::nullopt) {
    graph_.begin_operator(callee.name, origin_);
    if (std::optional<nb::list> lowered = lower(*op, results, placeholders)) return *lowered;
    python->keeps_operands |= copies_asynchronously(callee, *op);
    python->only_queues_work &= !has_dropout_on_host(callee, *op);
    size_t tensors = 0;
    for (const nb::handle traced : results) tensors += traced.is_none() || as<TracedInteger>(traced) ? 0 : 1;
    if (tensors > 0 && op->results.size() == tensors && std::ranges::all_of(placeholders.operands, tensor_in))
      runner = fastest_call(*op, python);
    if (has_tensors_in_order(*op, placeholders.operands)) definition = aten::definition_of(*op);
  }
  // What has a definition is pure, although attention counts as random even without dropout.
  const bool has_effects = (callee.has_effects && !definition) || !python->bindings.empty();
  const auto call_library = [&] {
    const ValueId call = add_call(callee, *python, runner, placeholders, has_effects);
    if (definition) graph_.define_as(call, definition->graph, definition->is_faster, definition->attends);
    return add_results(call, callee, *python, results, placeholders);
  };
  const auto in_parts = has_effects ? std::nullopt : lower_complex(callee, arguments, keywords, results, call_library);
  return in_parts ? *in_parts : call_library();
}

std::shared_ptr<PythonCall> Importer::python_call(const Callee& callee, const nb::tuple& arguments,
                                                  const nb::dict& keywords, const nb::list& results,
                                                  Placeholders& placeholders) {
  auto python = std::make_shared<PythonCall>();
  python->name = callee.name;
  python->function = callee.function;
  python->arguments = make_tree(arguments, placeholders);
  python->keywords = make_tree(keywords, placeholders);
  python->keeps_operands = callee.keeps_operands;
  const bool gives_number = results.size() == 1 && (as<TracedInteger>(results[0]) || as<TracedFloat>(results[0]));
  const bool is_python_arithmetic = gives_number && !callee.is_aten && !callee.has_effects;
  python->is_reported = !is_python_arithmetic && callee.name != kSeeds;
  python->only_queues_work = callee.only_queues_work || !python->is_reported;
  return python;
}

/// Nothing unless it is ATen's or Fusile's own, and has no opaque argument.
std::optional<aten::Operator> Importer::as_operator(const Callee& callee, const nb::tuple& arguments,
                                                    const nb::dict& keywords, const nb::list& results) {
  if (!callee.is_aten && !aten::has_lowering(callee.name)) return {};
  std::optional<std::vector<aten::Argument>> bound = bind_arguments(callee, arguments, keywords);
  if (!bound) return {};
  aten::Operator op{
      callee.name.substr(callee.is_aten ? callee.name.find('.') + 1 : 0), std::move(*bound), {}, settings_};
  for (const nb::handle traced : results) {
    if (std::optional<aten::TensorMeta> meta = meta_of(traced)) op.results.push_back(std::move(*meta));
  }
  return op;
}

std::optional<nb::list> Importer::lower(aten::Operator op, const nb::list& results, const Placeholders& arguments) {
  // A backward operator gives None for each gradient that is not asked for.
  size_t given = 0;
  for (const nb::handle traced : results) given += traced.is_none() ? 0 : 1;
  if (op.results.size() != given || !aten::has_lowering(op.name)) return std::nullopt;
  if (given > 0 && !bring_numbers(op.arguments, op.results[0])) return std::nullopt;
  bool is_shifted = false;
  if (const Value::Tensor* self = arguments.operands.empty() ? nullptr : tensor_in(arguments.operands[0])) {
    if (needs_storage_offset(op, *self)) return std::nullopt;
    is_shifted = subtract_untraced_offset(op, *self);
    if (needs_aligned_storage(op, *self))
      std::get<aten::Tensor>(op.arguments[0].value).value = own_storages_.place(graph_, *self);
  }
  const std::optional<std::vector<ValueId>> lowered = aten::lower(graph_, op);
  if (!lowered && is_shifted) throw Error(text(op.name, " reaches outside an input that the graph has written to"));
  if (!lowered) return std::nullopt;
  nb::list values;
  size_t next = 0;
  for (const nb::handle traced : results) {
    if (traced.is_none()) {
      values.append(traced);
      continue;
    }
    const aten::TensorMeta& meta = op.results[next];
    const ValueId value = lowered->at(next++);
    graph_.prefer_strides(value, meta.layout.strides);
    Value::Tensor tensor = make_tensor(value, meta, traced, arguments);
    if (op.name.ends_with("_scatter.default"))
      tensor.untraced_offset = real_offset(*tensor_in(arguments.operands[0])) - meta.layout.offset;
    values.append(wrap({std::move(tensor)}));
  }
  return values;
}

/// Gives each Python float, and each 0-d CPU tensor that a GPU needs, a value on the result's device. False if that
/// would change what the operator computes.
bool Importer::bring_numbers(aten::Argument::List& arguments, const aten::TensorMeta& result) {
  const bool on_cpu = result.device.kind == Device::Kind::Cpu;
  for (aten::Argument& argument : arguments) {
    auto* list = std::get_if<aten::Argument::List>(&argument.value);
    if (list != nullptr && !bring_numbers(*list, result)) return false;
    auto* tensor = std::get_if<aten::Tensor>(&argument.value);
    if (tensor != nullptr && ignores_devices_) {
      const Node node = graph_[tensor->value];
      if (node.device != result.device && node.dtype != DType::Opaque && !node.is<op::Constant>())
        tensor->value = graph_.add({op::Apply{ScalarOp::Copy}, node.dtype, result.device, node.sizes, {tensor->value}});
      if (node.dtype != DType::Opaque) continue;
    }
    if (tensor == nullptr || !tensor->meta.sizes.empty() || tensor->meta.device.kind != Device::Kind::Cpu) continue;
    const bool is_python_float = graph_[tensor->value].dtype == DType::Opaque;
    // Where the result does not say in which dtype to compute, a number and a tensor promote differently.
    if (is_python_float && !is_float(result.dtype)) return false;
    if (!is_python_float && (on_cpu || graph_[tensor->value].is<op::Constant>())) continue;
    const auto [passed, is_new] = passed_numbers_.try_emplace({tensor->value, on_cpu ? -1 : result.device.index});
    if (is_new) passed->second = pass_as_parameters(graph_, symbols_, tensor->value, result.device);
    tensor->value = passed->second.value;
    tensor->magnitude_bits = passed->second.magnitude_bits;
  }
  return true;
}

/// Records `arguments[0].copy_(arguments[1])`, if it is the last thing that happens to an input.
bool Importer::mutate_input(const nb::tuple& arguments) {
  const Value* target = as_value(arguments[0]);
  const Value* source = as_value(arguments[1]);
  if (target == nullptr || !target->input || source == nullptr) return false;
  if (can_store(tensor_in(target), tensor_in(source))) {
    graph_.signature().mutations.push_back({node_of(*target), node_of(*source)});
    const Value::Tensor& contents = *tensor_in(source);
    if (!contents.views_input && contents.meta.layout.strides == tensor_in(target)->meta.layout.strides)
      written_inputs_.try_emplace(contents.storage, node_of(*target), contents.meta);
  } else {
    late_copies_.emplace_back(*target->input, *source);
  }
  return true;
}

void Importer::bind_size(PythonCall& call, nb::handle expression, nb::object read) {
  const std::optional<Expr> known = symbols_.translate(expression);
  const Expr size = known ? *known : symbols_.declare(expression);
  call.bindings.push_back({size, std::move(read), !known && !size.constant()});
}

ValueId Importer::add_call(const Callee& callee, const PythonCall& python, std::shared_ptr<const LibraryCall> runner,
                           const Placeholders& arguments, bool has_effects) {
  op::Call call{.name = callee.name,
                .callee = callees_.emplace_back(std::move(runner)),
                .needs_exact_strides = callee.operand_layout != Callee::Layout::Any,
                .has_effects = has_effects,
                .sizes_read = arguments.integers};
  if (python.is_reported) call.reason = reason_for(callee, !std::ranges::all_of(arguments.operands, tensor_in));
  call.waits = callee.name.ends_with("c10d_functional.wait_tensor.default");
  call.fills_result = call.draws_seeds = callee.name == kSeeds;
  call.only_queues_work = python.only_queues_work;
  for (const PythonCall::Binding& binding : python.bindings) {
    if (binding.defines) call.sizes_bound.push_back(binding.size.id());
  }
  std::vector<ValueId> operands;
  for (const Value* operand : arguments.operands) {
    operands.push_back(node_of(*operand));
    Shape& strides = call.operand_strides.emplace_back();
    if (const Value::Tensor* tensor = tensor_in(operand)) {
      if (callee.is_aten && callee.may_alias) operands.back() = own_storages_.place(graph_, *tensor);
      const bool is_overwritten = std::ssize(operands) <= callee.overwritten_count;
      const bool contiguous = callee.operand_layout == Callee::Layout::Contiguous && !is_overwritten;
      strides = contiguous ? contiguous_strides(tensor->meta.sizes) : tensor->meta.layout.strides;
    }
  }
  graph_.begin_operator(callee.name, origin_);
  return graph_.call(std::move(call), std::move(operands));
}

nb::list Importer::add_results(ValueId call, const Callee& callee, PythonCall& python, const nb::list& results,
                               const Placeholders& arguments) {
  const bool has_opaque_operand = !std::ranges::all_of(arguments.operands, tensor_in);
  for (const Value* operand : arguments.operands) {
    python.operand_kinds.push_back(tensor_in(operand) ? Kind::Tensor : Kind::Object);
  }
  nb::list values;
  const int returned_count = static_cast<int>(results.size()) - callee.overwritten_count;
  for (int position = 0; position < returned_count; ++position) {
    const nb::object traced = results[position];
    const auto* traced_integer = as<TracedInteger>(traced);
    if (traced.is_none() || traced_integer != nullptr) {
      python.result_kinds.push_back(Kind::Unused);
      values.append(traced.is_none() ? traced : wrap({integer(traced_integer->value)}));
    } else if (const std::optional<aten::TensorMeta> meta = meta_of(traced)) {
      python.result_kinds.push_back(Kind::Tensor);
      const int fresh_storage = storage_count_;
      Value::Tensor tensor = make_tensor(-1, *meta, traced, arguments);
      const bool is_view = tensor.storage != fresh_storage;
      const bool may_alias = is_view || has_opaque_operand || callee.may_alias;
      tensor.value =
          graph_.result(call, meta->dtype, meta->device, meta->sizes, {position, meta->layout.strides, may_alias});
      if (!is_view) tensor.base = tensor.value;
      values.append(wrap({std::move(tensor)}));
    } else {
      python.result_kinds.push_back(Kind::Object);
      // Tracing refuses an operator that writes to an operand and returns a view too.
      const bool may_alias = callee.overwritten_count == 0;
      values.append(wrap({add_object(graph_.result(call, DType::Opaque, {}, {}, {position, {}, may_alias}), traced)}));
    }
  }
  for (int k = 0; k < callee.overwritten_count; ++k) {
    const aten::TensorMeta& meta = tensor_in(arguments.operands.at(k))->meta;
    const ValueId contents = graph_.result(call, meta.dtype, meta.device, meta.sizes, {~k, meta.layout.strides});
    values.append(wrap({make_tensor(contents, meta, results[returned_count + k], {})}));
  }
  return values;
}

}  // namespace fusile::torch
