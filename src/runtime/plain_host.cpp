#include "runtime/plain_host.h"

#include <algorithm>
#include <cstring>
#include <new>
#include <thread>

#include "index/shape.h"
#include "support/error.h"

namespace fusile {
namespace {

constexpr std::align_val_t kAlignment{64};

struct PlainTensor {
  std::shared_ptr<void> storage;
  std::byte* data;
  DType dtype;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
};

const PlainTensor& tensor_of(const Handle& handle) { return *static_cast<const PlainTensor*>(handle.get()); }

Handle make_tensor(std::shared_ptr<void> storage, void* data, const Geometry& geometry) {
  return {new PlainTensor{std::move(storage),
                          static_cast<std::byte*>(data),
                          geometry.dtype,
                          {geometry.sizes.begin(), geometry.sizes.end()},
                          {geometry.strides.begin(), geometry.strides.end()}},
          [](void* tensor) { delete static_cast<PlainTensor*>(tensor); }};
}

void copy_from_dim(const PlainTensor& to, int64_t to_offset, const PlainTensor& from, int64_t from_offset, size_t dim) {
  if (dim == to.sizes.size()) {
    const int bytes = byte_size(to.dtype);
    std::memcpy(to.data + to_offset * bytes, from.data + from_offset * bytes, bytes);
    return;
  }
  for (int64_t i = 0; i < to.sizes[dim]; ++i) {
    copy_from_dim(to, to_offset + i * to.strides[dim], from, from_offset + i * from.strides[dim], dim + 1);
  }
}

[[noreturn]] void refuse(Device device) { throw Error(text("the plain host has no device ", device)); }

}  // namespace

std::shared_ptr<void> PlainHost::allocate_bytes(Device device, int64_t bytes) {
  if (device != kHost) refuse(device);
  return {::operator new(bytes, kAlignment), [](void* block) { ::operator delete(block, kAlignment); }};
}

Handle PlainHost::allocate(Device device, const Geometry& geometry) {
  const Shape sizes(geometry.sizes.begin(), geometry.sizes.end());
  const Shape strides(geometry.strides.begin(), geometry.strides.end());
  const std::shared_ptr<void> memory =
      allocate_bytes(device, (span_of(sizes, strides) * byte_size(geometry.dtype)).hint());
  return make_tensor(memory, memory.get(), geometry);
}

Handle PlainHost::wrap(void* data, const Geometry& geometry) { return make_tensor(nullptr, data, geometry); }

Handle PlainHost::view(const Handle& tensor, const Geometry& geometry, int64_t byte_offset) {
  return make_tensor(tensor_of(tensor).storage, tensor_of(tensor).data + byte_offset, geometry);
}

Handle PlainHost::share(const Handle& value, DType /*dtype*/) { return view(value, geometry(value), 0); }

Geometry PlainHost::geometry(const Handle& tensor) {
  const PlainTensor& plain = tensor_of(tensor);
  return {plain.dtype, plain.sizes, plain.strides};
}

void* PlainHost::data(const Handle& tensor, bool /*for_writing*/) { return tensor_of(tensor).data; }

void PlainHost::copy(const Handle& to, const Handle& from) { copy_from_dim(tensor_of(to), 0, tensor_of(from), 0, 0); }

void PlainHost::parallel_for(int64_t count, const std::function<void(int64_t, int64_t)>& work) {
  const int64_t parts = std::min<int64_t>(threads_, count);
  std::vector<std::jthread> workers;
  for (int64_t part = 1; part < parts; ++part) {
    workers.emplace_back(std::cref(work), count * part / parts, count * (part + 1) / parts);
  }
  if (parts > 0) work(0, count / parts);
}

void* PlainHost::stream(Device device) { refuse(device); }

}  // namespace fusile
