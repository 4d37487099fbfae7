#include "frontend/torch/function.h"

#include <algorithm>
#include <set>
#include <utility>

#include <nanobind/stl/vector.h>

#include "compile.h"
#include "frontend/torch/cuda_graphs/obstacles.h"
#include "frontend/torch/cuda_graphs/replayer.h"
#include "frontend/torch/host/host.h"
#include "runtime/restride.h"
#include "support/error.h"

namespace fusile::torch {
namespace {

/// What makes the `fusile` command give the graph's inputs these sizes.
std::string size_flags(const Graph& graph, std::span<const int64_t> sizes) {
  std::set<std::string> flags;
  for (Node node : graph.nodes) {
    if (!node.is<op::Input>()) continue;
    for_each_expr(node, [&](const Expr& expr) {
      for (const Expr& size : variables(expr)) flags.insert(text(" --size s", size.id(), '=', sizes[size.id()]));
    });
  }
  return join(flags, "");
}

}  // namespace

Function::Function(Signature signature, std::unique_ptr<const CompiledProgram> program)
    : signature_(std::move(signature)),
      argument_count_(signature_.inputs.size() - signature_.constants.size()),
      program_(std::move(program)) {
  for (const ExecutionPlan::Memory& memory : program_->plan.storages) {
    if (memory.donor >= 0) donors_.push_back(memory.donor);
  }
  if (!program_->hoisted) return;
  const Graph& region = *program_->hoisted->region;
  for (const GraphSignature::Output& output : region.signature.outputs) {
    const Node& value = region[output.value];
    signature_.inputs.push_back(
        hoisted_kinds_.emplace_back(value.dtype == DType::Opaque ? Kind::Object : Kind::Tensor));
    signature_.tensor_devices.push_back(value.dtype == DType::Opaque ? std::nullopt : std::optional(value.device));
  }
}

std::vector<nb::object> Function::with_constants(const nb::list& arguments) const {
  std::vector<nb::object> objects;
  objects.reserve(signature_.inputs.size());
  for (const nb::handle argument : arguments) objects.push_back(nb::borrow(argument));
  objects.insert(objects.begin() + static_cast<ptrdiff_t>(argument_count_), signature_.constants.begin(),
                 signature_.constants.end());
  return objects;
}

std::vector<nb::object> Function::hoist(const nb::list& arguments) const {
  const std::vector<nb::object> objects = with_constants(arguments);
  std::vector<nb::object> operands;
  if (!program_->hoisted) return {};
  for (const int position : program_->hoisted->operands) operands.push_back(objects.at(position));
  std::vector<Handle> values = from_python(operands, std::vector(operands.size(), Kind::Tensor));
  {
    const nb::gil_scoped_release without_gil;
    TorchHost host(false);
    values = program_->hoisted->program->run(host, std::move(values), {});
  }
  return to_python(values, hoisted_kinds_);
}

std::map<size_t, bool> Function::weights() const {
  std::map<size_t, bool> weights;
  for (const int position : program_->hoisted ? program_->hoisted->operands : std::vector<int>()) {
    if (position < argument_count_) weights[position] = program_->plan.reads(position);
  }
  return weights;
}

std::optional<std::string> Function::replay_calls(bool is_backward) {
  const std::optional<Device> device = device_to_capture(*program_);
  if (!device) return "nothing runs on a GPU";
  if (std::optional<std::string> obstacle = obstacle_to_capture(*program_, signature_, *device)) return obstacle;
  replayer_ = std::make_shared<Replayer>(*program_, signature_, *device, is_backward);
  return {};
}

nb::object Function::call(nb::list arguments) const { return run(std::move(arguments), nullptr); }

nb::tuple Function::call_observed(nb::list arguments, nb::handle inspect) const {
  Observation observation{program_->devices(), inspect, std::vector<double>(program_->report.size())};
  const nb::object results = run(std::move(arguments), &observation);
  return nb::make_tuple(results, observation.seconds);
}

nb::object Function::run(nb::list arguments, Observation* observation) const {
  if (const size_t expected = argument_count_ + hoisted_kinds_.size(); arguments.size() != expected)
    throw Error(text("the graph takes ", expected, " arguments, but was given ", arguments.size()));
  std::vector<nb::object> objects = with_constants(arguments);
  for (size_t i = 0; signature_.takes_saved_tensors && i < argument_count_; ++i) {
    if (signature_.inputs[i] == Kind::Tensor) objects[i] = without_negation(std::move(objects[i]));
  }
  std::vector<Handle> inputs = from_python(objects, signature_.inputs);
  if (!signature_.guarded.empty()) refuse_overlap(objects, inputs);
  std::vector<int64_t> sizes = read_sizes(objects, inputs);
  if (signature_.takes_saved_tensors) conform_saved(objects, inputs, sizes);
  std::vector<nb::object> late_targets;
  for (const Signature::LateCopy& copy : signature_.late_copies) late_targets.push_back(objects[copy.input]);
  std::vector<nb::object> viewed_inputs;
  for (const Signature::Alias& alias : signature_.aliases)
    viewed_inputs.push_back(alias.source < argument_count_ ? objects[alias.source] : nb::object());
  arguments.clear();

  auto replayed = replayer_ && observation == nullptr ? replayer_->replay(objects, inputs, sizes) : std::nullopt;
  objects = replayed ? std::move(*replayed) : run_program(std::move(objects), std::move(inputs), sizes, observation);
  for (size_t i = 0; i < late_targets.size(); ++i) {
    late_targets[i].attr("copy_")(objects[signature_.late_copies[i].output]);
  }
  const nb::object results = signature_.results.fill(objects, sizes);
  return signature_.aliases.empty() ? results : with_shared_versions(results, viewed_inputs);
}

std::vector<nb::object> Function::run_program(std::vector<nb::object> objects, std::vector<Handle> inputs,
                                              std::span<int64_t> sizes, Observation* observation) const {
  // Dropping a tensor that Python knows takes the GIL. One that the caller holds too would not be freed by that, so
  // it is only lent to the program, and dropped at the end.
  constexpr Py_ssize_t kOwnReferences = 2;  // those of `objects` and of `inputs`
  // A recording must hold for all its replays, whoever owns the inputs then.
  std::vector<int> given_up;
  for (const int donor : replayer_ ? std::span<const int>() : donors_) {
    if (Py_REFCNT(objects[donor].ptr()) <= kOwnReferences &&
        nb::cast<bool>(pytorch_helper("tensors", "is_given_up")(objects[donor])))
      given_up.push_back(donor);
  }
  std::vector<Handle> lent;
  lent.reserve(objects.size());
  for (size_t i = 0; i < objects.size(); ++i) {
    if (Py_REFCNT(objects[i].ptr()) > kOwnReferences)
      lent.push_back(std::exchange(inputs[i], Handle(inputs[i].get(), [](void*) {})));
  }
  objects.clear();
  std::vector<Handle> outputs;
  try {
    const bool is_profiled = profiler_is_running();
    const nb::gil_scoped_release without_gil;
    const auto run_on = [&](Host&& host) { return program_->run(host, std::move(inputs), sizes, given_up); };
    outputs = observation != nullptr ? run_on(ObservingHost(*observation))
                                     : run_on(TorchHost(is_profiled, !signature_.guarded.empty()));
  } catch (const InternalError& error) {
    throw with_reproduction(error, *program_->graph, "run" + size_flags(*program_->graph, sizes));
  }
  return to_python(outputs, signature_.outputs);
}

void Function::conform_saved(std::span<nb::object> objects, std::span<Handle> inputs,
                             std::span<const int64_t> sizes) const {
  const ExecutionPlan& plan = program_->plan;
  TorchHost host(false);
  std::vector<int64_t> room;
  for (size_t i = 0; i < argument_count_; ++i) {
    if (signature_.inputs[i] != Kind::Tensor || !plan.reads(i)) continue;
    const ExecutionPlan::Memory& memory = plan.storages[plan.inputs[i]];
    const Geometry traced = memory.holder.locate(sizes, room).first;
    const Geometry actual = host.geometry(inputs[i]);
    const bool can_be_copied = actual.dtype != DType::Opaque && std::ranges::equal(actual.sizes, traced.sizes) &&
                               is_on(inputs[i].get(), memory.device);
    if (can_be_copied && actual.dtype == traced.dtype && same_addresses(actual, traced)) continue;
    if (can_be_copied && !memory.written) {
      inputs[i] = restrided(host, inputs[i], memory.device, traced);
      objects[i] = to_python(inputs.subspan(i, 1), std::array{Kind::Tensor})[0];
    } else if (memory.viewed || memory.used_by_kernels) {  // a library's workspace or seed is not as traced
      throw Error(text("the forward saved ", traced.dtype, '[', join(traced.sizes), "] with strides [",
                       join(traced.strides), "] on ", memory.device, ", but the backward was given ", actual.dtype, '[',
                       join(actual.sizes), "] with strides [", join(actual.strides), "] on ",
                       nb::str(nb::getattr(objects[i], "device", nb::none())).c_str(),
                       ". A saved-tensor hook, or an assignment to .data, may have changed it."));
    }
  }
}

void Function::refuse_overlap(std::span<const nb::object> objects, std::span<const Handle> inputs) const {
  std::vector<Handle> converted;
  std::vector<Footprint> footprints;
  footprints.reserve(signature_.guarded.size());
  for (const auto [input, is_written] : signature_.guarded) {
    const bool is_converted = signature_.inputs[input] == Kind::Tensor;
    if (!is_converted) converted.push_back(tensor_from_python(objects[input]));
    footprints.push_back(footprint_of((is_converted ? inputs[input] : converted.back()).get()));
    footprints.back().is_written = is_written;
  }
  for (const auto [written, other] : find_overlaps(footprints)) {
    throw OverlapError(text("the graph writes to its input ", signature_.guarded[written].input,
                            ", which overlaps its input ", signature_.guarded[other].input,
                            ". It was traced for inputs that do not overlap."));
  }
}

/// The C ABI's views have counters of their own, so autograd would not notice a write through one of the two tensors.
nb::object Function::with_shared_versions(nb::handle results, std::span<const nb::object> viewed_inputs) const {
  nb::list all(results);
  for (size_t i = 0; i < signature_.aliases.size(); ++i) {
    const auto [result, position, is_same] = signature_.aliases[i];
    const nb::object source =
        viewed_inputs[i].is_valid() ? viewed_inputs[i] : nb::object(all[position - argument_count_]);
    // Autograd must be able to tell two results apart, even if they are laid out alike.
    const nb::object alias = is_same ? source : source.attr("detach")();
    if (!is_same && !source.is(all[result])) alias.attr("data") = all[result];
    all[result] = alias;
  }
  return nb::tuple(nb::handle(all));
}

std::vector<int64_t> Function::read_sizes(std::span<const nb::object> objects, std::span<const Handle> inputs) const {
  using Source = Signature::Binding::Source;
  std::vector<int64_t> sizes(signature_.size_count);
  for (const auto& [size, input, source, dim] : signature_.bindings) {
    RawTensor tensor = inputs[input].get();
    if (source == Source::Value) {
      sizes[size] = nb::cast<int64_t>(objects[input]);
    } else if (source == Source::Offset) {
      sizes[size] = query<int64_t>(abi().storage_offset, tensor);
    } else {
      sizes[size] = query<int64_t*>(source == Source::Size ? abi().sizes : abi().strides, tensor)[dim];
    }
  }
  return sizes;
}

}  // namespace fusile::torch
