#include "frontend/torch/host/host.h"

#include <algorithm>

#include <nanobind/stl/vector.h>

#include "frontend/torch/python.h"
#include "support/error.h"

namespace fusile::torch {
namespace {

int32_t code_of(DType dtype) { return abi().dtype_codes[static_cast<size_t>(dtype)]; }
int32_t code_of(Device::Kind kind) { return abi().device_codes[static_cast<size_t>(kind)]; }

DType dtype_of(const Handle& tensor) {
  const auto& codes = abi().dtype_codes;
  return static_cast<DType>(std::ranges::find(codes, query<int32_t>(abi().dtype, tensor.get())) - codes.begin());
}

int64_t rank_of(const Geometry& geometry) { return static_cast<int64_t>(geometry.sizes.size()); }

/// The C ABI loses the exception. From Python, this raises PyTorch's own OutOfMemoryError.
Handle allocate_from_python(Device device, const Geometry& geometry) {
  const nb::gil_scoped_acquire gil;
  const auto as_list = [](std::span<const int64_t> numbers) { return std::vector(numbers.begin(), numbers.end()); };
  const nb::module_ torch = nb::module_::import_("torch");
  const nb::object tensor =
      torch.attr("empty_strided")(as_list(geometry.sizes), as_list(geometry.strides),
                                  nb::arg("dtype") = to_python(geometry.dtype), nb::arg("device") = to_python(device));
  return tensor_from_python(tensor);
}

}  // namespace

Handle own_tensor(RawTensor tensor) {
  return {tensor, [](void* raw) { abi().release(raw); }};
}

Footprint footprint_of(RawTensor tensor) {
  const Abi& torch = abi();
  const auto rank = static_cast<size_t>(query<int64_t>(torch.rank, tensor));
  return {query<void*>(torch.const_data, tensor),
          static_cast<int64_t>(torch.element_bytes(query<int32_t>(torch.dtype, tensor))),
          {query<int64_t*>(torch.sizes, tensor), rank},
          {query<int64_t*>(torch.strides, tensor), rank}};
}

bool is_on(RawTensor tensor, Device device) {
  return query<int32_t>(abi().device_type, tensor) == code_of(device.kind) &&
         (device == kHost || query<int32_t>(abi().device_index, tensor) == device.index);
}

Handle TorchHost::allocate(Device device, const Geometry& geometry) {
  RawTensor tensor = nullptr;
  const Status status = abi_.empty_strided(rank_of(geometry), geometry.sizes.data(), geometry.strides.data(),
                                           code_of(geometry.dtype), code_of(device.kind), device.index, &tensor);
  return status == 0 ? own_tensor(tensor) : allocate_from_python(device, geometry);
}

Handle TorchHost::wrap(void* data, const Geometry& geometry) {
  return own_tensor(query<RawTensor>(abi_.from_blob, data, rank_of(geometry), geometry.sizes.data(),
                                     geometry.strides.data(), 0, code_of(geometry.dtype), code_of(Device::Kind::Cpu),
                                     0));
}

Handle TorchHost::view(const Handle& tensor, const Geometry& geometry, int64_t byte_offset) {
  const DType dtype = dtype_of(tensor);
  if (dtype == geometry.dtype) {
    return own_tensor(query<RawTensor>(abi_.reinterpret, tensor.get(), rank_of(geometry), geometry.sizes.data(),
                                       geometry.strides.data(), byte_offset / byte_size(dtype)));
  }
  const int64_t own_offset = query<int64_t>(abi_.storage_offset, tensor.get()) * byte_size(dtype);
  const Handle start = view(tensor, {dtype, {}, {}}, -own_offset);
  return own_tensor(query<RawTensor>(abi_.retype, start.get(), own_offset + byte_offset, code_of(geometry.dtype),
                                     rank_of(geometry), geometry.sizes.data(), geometry.strides.data()));
}

Handle TorchHost::share(const Handle& value, DType dtype) {
  if (dtype != DType::Opaque) return own_tensor(query<RawTensor>(abi_.share, value.get()));
  const nb::gil_scoped_acquire gil;
  return own_object(nb::borrow(static_cast<PyObject*>(value.get())));
}

Geometry TorchHost::geometry(const Handle& tensor) {
  if (!query<bool>(abi_.is_defined, tensor.get())) return {DType::Opaque, {}, {}};
  const auto rank = static_cast<size_t>(query<int64_t>(abi_.rank, tensor.get()));
  return {dtype_of(tensor),
          {query<int64_t*>(abi_.sizes, tensor.get()), rank},
          {query<int64_t*>(abi_.strides, tensor.get()), rank}};
}

void* TorchHost::data(const Handle& tensor, bool for_writing) {
  void* data = query<void*>(for_writing ? abi_.mutable_data : abi_.const_data, tensor.get());
  if (data == nullptr && query<int64_t>(abi_.element_count, tensor.get()) > 0) {
    throw Error("a compiled function was given a tensor that has elements but no memory");
  }
  return data;
}

void TorchHost::copy(const Handle& to, const Handle& from) {
  check(abi_.copy(to.get(), from.get(), 0), "copy a tensor");
}

Handle TorchHost::begin_step(size_t /*number*/, const std::string& name) {
  if (!is_profiled_ || name.empty()) return {};
  return {query<void*>(abi_.begin_event, name.c_str(), nullptr, nullptr, 0),
          [](void* event) { abi().end_event(event); }};
}

int TorchHost::thread_count() { return static_cast<int>(query<uint32_t>(abi_.thread_count)); }

void TorchHost::parallel_for(int64_t count, const std::function<void(int64_t, int64_t)>& work) {
  auto part = std::cref(work);
  const auto run_part = [](int64_t begin, int64_t end, void* context) {
    (*static_cast<decltype(part)*>(context))(begin, end);
  };
  check(abi_.parallel_for(0, count, 1, +run_part, &part), "run a parallel loop");
}

void* TorchHost::stream(Device device) {
  if (!cuda_ || cuda_->device_index() != device.index) cuda_.emplace(device.index);
  return cuda_->stream();
}

}  // namespace fusile::torch
