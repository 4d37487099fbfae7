#include "frontend/torch/import/importer.h"

#include <nanobind/stl/string.h>

#include "compile.h"
#include "frontend/torch/host/dot_library.h"
#include "frontend/torch/tuning.h"
#include "graph/text/text_form.h"
#include "support/error.h"
#include "testing/random_schedules.h"

namespace fusile::torch {
namespace {

/// The traced tensor, if it has a dtype and a device that kernels know.
const TracedTensor* as_plain_tensor(nb::handle traced) {
  const auto* tensor = as<TracedTensor>(traced);
  const bool plain = tensor && dtype_from_python(tensor->dtype) != DType::Opaque && device_from_python(tensor->device);
  return plain ? tensor : nullptr;
}

aten::Settings current_settings() {
  const nb::module_ torch = nb::module_::import_("torch");
  return {.deterministic = nb::cast<bool>(torch.attr("are_deterministic_algorithms_enabled")()),
          .default_float = dtype_from_python(torch.attr("get_default_dtype")()).value(),
          .float8_saturates = nb::cast<bool>(pytorch_helper("releases", "FLOAT8_SATURATES")),
          .clamp_saturates = nb::cast<bool>(pytorch_helper("releases", "CLAMP_SATURATES")),
          .int4_block = nb::cast<int>(pytorch_helper("releases", "INT4_BLOCK")),
          .allows_tf32 = nb::cast<std::string>(
                             torch.attr("backends").attr("cuda").attr("matmul").attr("fp32_precision")) == "tf32",
          .library = pytorch_dots()};
}

}  // namespace

Importer::Importer(nb::object describe_size, const nb::list& inputs, bool is_backward)
    : graph_(nb::cast<bool>(pytorch_helper("releases", "ROUNDS_DOUBLES_ONCE"))),
      settings_(current_settings()),
      symbols_(std::move(describe_size)) {
  // No guard sees the setting that a backward runs under.
  settings_.allows_tf32 &= !is_backward;
  signature_.takes_saved_tensors = is_backward;
  bind_input_sizes(inputs, true);
  // A backward graph may be given a product of sizes without its factors.
  bind_input_sizes(inputs, false);
  for (const nb::handle traced : inputs) inputs_.append(add_input(traced));
}

void Importer::bind_input_sizes(const nb::list& inputs, bool only_symbols) {
  using Source = Signature::Binding::Source;
  for (size_t input = 0; input < inputs.size(); ++input) {
    const auto bind = [&](nb::handle integer, Source source, size_t dim) {
      if (symbols_.translate(integer) || (only_symbols && !Symbols::is_symbol(integer))) return;
      const Expr size = symbols_.declare(integer);
      if (!size.constant()) signature_.bindings.push_back({size.id(), input, source, dim});
    };
    if (const auto* integer = as<TracedInteger>(inputs[input])) bind(integer->value, Source::Value, 0);
    if (const TracedTensor* tensor = as_plain_tensor(inputs[input])) {
      for (size_t d = 0; d < tensor->sizes.size(); ++d) bind(tensor->sizes[d], Source::Size, d);
      for (size_t d = 0; d < tensor->strides.size(); ++d) bind(tensor->strides[d], Source::Stride, d);
      bind(tensor->offset, Source::Offset, 0);
    }
  }
}

nb::object Importer::add_input(nb::handle traced) {
  const size_t position = signature_.inputs.size();
  const auto* strided = as<TracedTensor>(traced);
  signature_.tensor_devices.push_back(strided ? device_from_python(strided->device) : std::nullopt);
  if (const auto* traced_integer = as<TracedInteger>(traced)) {
    signature_.inputs.push_back(Kind::Unused);
    return wrap({integer(traced_integer->value)});
  }
  const std::optional<aten::TensorMeta> meta = meta_of(traced);
  signature_.inputs.push_back(meta ? Kind::Tensor : Kind::Object);
  if (!meta) return wrap({add_object(graph_.input(position, DType::Opaque, {}, {}, {}), traced), position});
  const ValueId value = graph_.input(position, meta->dtype, meta->device, meta->sizes, meta->layout.strides);
  Value::Tensor tensor = make_tensor(value, *meta, traced, {});
  tensor.views_input = true;
  storage_owners_.try_emplace(tensor.traced_storage, tensor);
  return wrap({std::move(tensor), position});
}

nb::object Importer::constant(nb::object tensor, nb::handle traced) {
  signature_.constants.push_back(std::move(tensor));
  return add_input(traced);
}

nb::object Importer::laid_out_as(const Value& value, nb::handle traced) {
  const std::optional<aten::TensorMeta> meta = meta_of(traced);
  if (!meta) return tensor_in(&value) ? nb::none() : wrap(value);
  Value::Tensor wanted = make_tensor(-1, *meta, traced, {});
  if (!can_store(&wanted, tensor_in(&value))) return nb::none();
  wanted.base = node_of(value);
  Value::Tensor result = storage_owners_.try_emplace(wanted.traced_storage, wanted).first->second;
  result.value = node_of(value);
  result.meta = *meta;
  return wrap({std::move(result)});
}

std::optional<int> Importer::probe(const Value& value) {
  if (tensor_in(&value) == nullptr) return {};
  graph_.signature().probes.push_back(node_of(value));
  return static_cast<int>(graph_.signature().probes.size()) - 1;
}

std::string Importer::graph_text() const { return write_graph(graph_.graph()); }

Expr Importer::integer(nb::handle traced) {
  if (const std::optional<Expr> known = symbols_.translate(traced)) return *known;
  if (Symbols::is_symbol(traced)) throw Error(text("nothing in the graph defines the size ", nb::str(traced).c_str()));

  // Python computes it, from its symbols.
  const nb::object evaluator = pytorch_helper("sizes", "evaluator")(traced);
  nb::list symbols;
  for (const nb::handle symbol : nb::object(evaluator[1])) symbols.append(wrap({integer(symbol)}));
  nb::list result;
  result.append(TracedInteger{nb::borrow(traced)});
  const Callee callee{"size arithmetic", evaluator[0], false, false, Callee::Layout::Any, {}};
  return std::get<Expr>(as_value(call(callee, nb::tuple(nb::handle(symbols)), {}, result, false, {})[0])->value);
}

std::optional<aten::TensorMeta> Importer::meta_of(nb::handle traced) {
  const TracedTensor* tensor = as_plain_tensor(traced);
  return tensor == nullptr ? std::nullopt : meta_of(*tensor, dtype_from_python(tensor->dtype).value());
}

std::optional<aten::TensorMeta> Importer::meta_of(const TracedTensor& tensor, DType dtype) {
  // The state of a random generator has a size that nothing defines. It is passed along as an object.
  for (const nb::handle size : tensor.sizes) {
    if (!symbols_.translate(size) && Symbols::is_symbol(size)) return std::nullopt;
  }
  const auto shape = [&](const nb::tuple& integers) {
    Shape result;
    for (const nb::handle item : integers) result.push_back(integer(item));
    return result;
  };
  return aten::TensorMeta{dtype,
                          device_from_python(tensor.device).value(),
                          shape(tensor.sizes),
                          {shape(tensor.strides), integer(tensor.offset)}};
}

Value::Tensor Importer::make_tensor(ValueId value, aten::TensorMeta meta, nb::handle traced,
                                    const Placeholders& arguments) {
  const int64_t traced_storage = as<TracedTensor>(traced)->storage;
  for (const Value* operand : arguments.operands) {
    if (const Value::Tensor* viewed = tensor_in(operand); viewed && viewed->traced_storage == traced_storage) {
      Value::Tensor view = *viewed;
      view.value = value;
      view.meta = std::move(meta);
      return view;
    }
  }
  return {{value, meta, value, meta.layout}, traced_storage, storage_count_++};
}

void Importer::add_output(const Value& value) {
  const Value::Tensor* tensor = tensor_in(&value);
  signature_.outputs.push_back(tensor ? Kind::Tensor : Kind::Object);
  if (tensor == nullptr) return graph_.signature().outputs.push_back({node_of(value), storage_count_++, {}});
  GraphSignature::Output output{tensor->value, tensor->storage, tensor->meta.layout};
  if (own_storages_.holds(*tensor)) output.value = own_storages_.place(graph_, *tensor);
  if (tensor->views_input) {
    output.input = tensor->base;
    output.layout.offset = output.layout.offset - tensor->base_layout.offset;
  } else if (const auto written = written_inputs_.find(tensor->storage);
             returns_views_of_written_ && written != written_inputs_.end()) {
    const auto& [input, contents] = written->second;
    if (contents.dtype == tensor->meta.dtype) {
      output.input = input;
      output.layout.offset = output.layout.offset - contents.layout.offset;
    }
  }
  graph_.signature().outputs.push_back(std::move(output));
}

void Importer::freeze(const std::set<size_t>& weights) {
  const size_t argument_count = signature_.inputs.size() - signature_.constants.size();
  for (size_t position = 0; position < signature_.inputs.size(); ++position) {
    if (position >= argument_count || weights.contains(position)) invariant_inputs_.insert(position);
  }
}

void Importer::require(nb::handle violation, std::string message) {
  const std::optional<Expr> known = symbols_.translate(violation);
  if (!known) throw Error(text("an exported model cannot check that ", message, ". Make those sizes static."));
  if (known->range().max > 0) graph_.signature().asserts.push_back({*known, std::move(message)});
}

Graph Importer::finish(const nb::list& outputs) {
  Placeholders placeholders;
  signature_.results = make_tree(nb::tuple(nb::handle(outputs)), placeholders);
  for (const Value* output : placeholders.operands) add_output(*output);
  for (const auto& [input, source] : late_copies_) {
    signature_.late_copies.push_back({input, signature_.outputs.size()});
    add_output(source);
  }
  signature_.size_count = symbols_.count();
  Graph graph = graph_.graph();
  graph.signature.input_count = static_cast<int>(signature_.inputs.size());
  for (Node& node : graph.nodes) {
    auto* input = std::get_if<op::Input>(&node.op);
    if (input != nullptr)
      input->is_invariant = node.dtype != DType::Opaque && invariant_inputs_.contains(input->position);
  }
  return graph;
}

Exported Importer::freeze_for(const nb::list& outputs, std::string target, int cores, nb::handle device) {
  Graph graph = finish(outputs);
  if (!signature_.late_copies.empty())
    throw Error("an exported model cannot write to a tensor that kernels cannot hold");
  return {
      {std::move(target), cores, device_from_python(device).value()}, std::move(graph), signature_.constants, callees_};
}

Function Importer::compile(const nb::list& outputs, Matmul matmul, nb::handle tuner,
                           std::optional<uint64_t> schedule_seed, const std::string& schedule_kind) {
  const Graph graph = finish(outputs);
  const Targets targets = [&](Device device) {
    return schedule_seed ? with_random_schedules(native_target(device), *schedule_seed, schedule_kind)
                         : native_target(device);
  };
  const Planner planner = tuner.is_none() ? make_plan : plan_with(tuner, python_signals());
  std::unique_ptr<const CompiledProgram> program;
  {
    const nb::gil_scoped_release without_gil;
    const CompileOptions options{targets, python_signals(), matmul, true, donated_inputs_};
    program = std::make_unique<const CompiledProgram>(fusile::compile(graph, options, planner));
  }
  return {std::move(signature_), std::move(program)};
}

}  // namespace fusile::torch
