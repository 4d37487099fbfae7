#include "frontend/torch/cuda_graphs/recording.h"

#include <nanobind/stl/vector.h>

namespace fusile::torch {
namespace {

/// A caller who keeps a loss or a token should not tie up a whole recording, so the first few small results are copied.
constexpr int kMostCopiedResults = 4;
constexpr int64_t kSmallResultBytes = 1 << 18;

/// Unlike the host's views, it takes any dtype.
Handle reinterpret(RawTensor tensor, std::span<const int64_t> sizes, std::span<const int64_t> strides) {
  return own_tensor(query<RawTensor>(abi().reinterpret, tensor, std::ssize(sizes), sizes.data(), strides.data(), 0));
}

Handle memory_of(RawTensor tensor) {
  return reinterpret(tensor, std::array{elements_spanned(footprint_of(tensor))}, std::array{int64_t{1}});
}

nb::object as_object(const Handle& tensor) { return to_python({&tensor, 1}, std::array{Kind::Tensor})[0]; }

/// A copy would not have the gaps and repeats of a tensor that does not just fill its storage.
bool is_cheap_to_copy(nb::handle tensor) {
  const auto bytes = nb::cast<int64_t>(tensor.attr("nbytes"));
  const bool repeats = nb::cast<int>(tensor.attr("stride")().attr("count")(0)) > 0;
  return bytes <= kSmallResultBytes && !repeats &&
         bytes == nb::cast<int64_t>(tensor.attr("untyped_storage")().attr("nbytes")());
}

}  // namespace

int64_t elements_spanned(const Footprint& tensor) {
  int64_t count = 1;
  for (size_t d = 0; d < tensor.sizes.size(); ++d) count += (tensor.sizes[d] - 1) * tensor.strides[d];
  return std::ranges::count(tensor.sizes, 0) > 0 ? 0 : count;
}

Recording::Recording(const Program& program, const Signature& signature, Device device,
                     std::vector<nb::object> arguments, std::span<const size_t> copied, std::vector<int64_t> sizes)
    : plan_(program.plan), sizes_(std::make_shared<std::vector<int64_t>>(std::move(sizes))) {
  for (const size_t position : copied) {
    const Handle given = tensor_from_python(arguments[position]);
    const Footprint layout = footprint_of(given.get());
    buffers_[position] = tensor_from_python(as_object(memory_of(given.get())).attr("clone")());
    arguments[position] = as_object(reinterpret(buffers_[position].get(), layout.sizes, layout.strides));
  }
  const auto run = [&program, &signature, sizes = sizes_](const std::vector<nb::object>& objects) {
    TorchHost host(false, !signature.guarded.empty());
    return to_python(program.run(host, from_python(objects, signature.inputs), *sizes), signature.outputs);
  };
  const nb::object captured = pytorch_helper("capture", "capture")(nb::cpp_function(run), arguments, to_python(device));
  launch_ = captured[0];

  const nb::object tensor_class = nb::module_::import_("torch").attr("Tensor");
  nb::list lent;
  int copies = 0;
  for (const nb::handle result : nb::object(captured[1])) {
    const StorageId storage = plan_.outputs[outputs_.size()].storage;
    const size_t input = std::ranges::find(plan_.inputs, storage) - plan_.inputs.begin();
    const bool is_alone = std::ranges::count(plan_.outputs, storage, &ExecutionPlan::Tensor::storage) == 1;
    if (input < plan_.inputs.size()) {
      outputs_.push_back({Output::Source::Input, {}, input});
    } else if (!nb::isinstance(result, tensor_class)) {
      outputs_.push_back({Output::Source::Constant, nb::borrow(result)});
    } else if (copies < kMostCopiedResults && is_alone && is_cheap_to_copy(result)) {
      outputs_.push_back({Output::Source::Copied, nb::borrow(result)});
      ++copies;
    } else {
      outputs_.push_back({Output::Source::Lent, nb::borrow(result)});
      lent.append(result);
    }
  }
  lease_ = pytorch_helper("capture", "Lease")(lent);
}

std::vector<nb::object> Recording::replay(std::span<const nb::object> arguments, std::span<const RawTensor> tensors,
                                          std::span<const Handle> inputs, std::vector<int64_t>& sizes) const {
  TorchHost host(false);
  for (const auto& [position, buffer] : buffers_) host.copy(buffer, memory_of(tensors[position]));
  launch_();
  sizes = *sizes_;
  std::vector<nb::object> results;
  std::vector<int64_t> room;
  for (const auto& [source, recorded, input] : outputs_) {
    const ExecutionPlan::Tensor& planned = plan_.outputs[results.size()];
    if (source == Output::Source::Constant) {
      results.push_back(recorded);
    } else if (source != Output::Source::Input) {
      results.push_back(recorded.attr(source == Output::Source::Copied ? "clone" : "detach")());
    } else if (planned.whole) {
      results.push_back(arguments[input]);
    } else {
      const auto [geometry, byte_offset] = planned.locate(sizes, room);
      results.push_back(as_object(host.view(inputs[input], geometry, byte_offset)));
    }
  }
  return results;
}

}  // namespace fusile::torch
