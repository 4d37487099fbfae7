#include "runtime/gpu/memory.h"

#include <algorithm>
#include <array>
#include <limits>

#include "runtime/gpu/library.h"
#include "runtime/gpu/streams.h"

namespace fusile::gpu {
namespace {

/// CUmemPoolProps, for a device's own memory.
struct PoolProperties {
  int allocation_type = 1;
  int handle_types = 0;
  int location_type = 1;
  int device = 0;
  std::array<uint64_t, 9> reserved = {};
};
constexpr int kReleaseThreshold = 4;

/// CUpointer_attribute: the type of memory, whether it is managed, and its device.
constexpr std::array kPointerAttributes{2, 8, 9};
/// CUmemorytype, or 0 for memory that the driver does not know.
constexpr unsigned kDeviceMemory = 2;

struct MemoryDriver {
  Library library{{"libcuda.so.1"}, "It comes with the NVIDIA driver."};
  int (*allocate)(void** memory, size_t bytes) = library["cuMemAlloc_v2"];
  int (*release)(void* memory) = library["cuMemFree_v2"];
  int (*create_pool)(void** pool, const PoolProperties* properties) = library["cuMemPoolCreate"];
  int (*destroy_pool)(void* pool) = library["cuMemPoolDestroy"];
  int (*set_pool_attribute)(void* pool, int attribute, void* value) = library["cuMemPoolSetAttribute"];
  int (*trim_pool)(void* pool, size_t kept_bytes) = library["cuMemPoolTrimTo"];
  int (*allocate_from)(void** memory, size_t bytes, void* pool, void* stream) = library["cuMemAllocFromPoolAsync"];
  int (*release_on)(void* memory, void* stream) = library["cuMemFreeAsync"];
  int (*copy)(void* to, const void* from, size_t bytes, void* stream) = library["cuMemcpyAsync"];
  int (*fill)(void* to, unsigned char byte, size_t bytes, void* stream) = library["cuMemsetD8Async"];
  int (*wait)(void* stream) = library["cuStreamSynchronize"];
  int (*describe)(unsigned count, const int* attributes, void** values,
                  const void* address) = library["cuPointerGetAttributes"];
};

const MemoryDriver& memories() {
  static const MemoryDriver functions;
  return functions;
}

void check_allocation(int status, int64_t bytes) {
  if (status != 0) check(status, text("allocating ", bytes, " bytes").c_str());
}

}  // namespace

std::shared_ptr<void> allocate(std::shared_ptr<const Context> context, int64_t bytes) {
  void* memory = nullptr;
  check_allocation(memories().allocate(&memory, std::max<int64_t>(bytes, 1)), bytes);
  return owned(std::move(context), memory, [](void* own) {
    wait_for_device();
    memories().release(own);
  });
}

MemoryPool::MemoryPool(std::shared_ptr<const Context> context, int device_index) {
  const CurrentContext current(*context);
  const PoolProperties properties{.device = device_index};
  void* pool = nullptr;
  check(memories().create_pool(&pool, &properties), "making a pool of memory");
  handle_ = owned(std::move(context), pool, memories().destroy_pool);
  uint64_t kept_bytes = std::numeric_limits<uint64_t>::max();
  check(memories().set_pool_attribute(pool, kReleaseThreshold, &kept_bytes), "making a pool of memory");
}

void* MemoryPool::allocate(int64_t bytes, void* stream) const {
  void* memory = nullptr;
  check_allocation(memories().allocate_from(&memory, std::max<int64_t>(bytes, 1), handle_.get(), stream), bytes);
  return memory;
}

void MemoryPool::release(void* memory, void* stream) { check(memories().release_on(memory, stream), "freeing memory"); }

void MemoryPool::trim() const { check(memories().trim_pool(handle_.get(), 0), "freeing memory"); }

void queue_copy(void* to, const void* from, int64_t bytes, void* stream) {
  if (bytes > 0) check(memories().copy(to, from, bytes, stream), "copying");
}

void queue_zeros(void* to, int64_t bytes, void* stream) {
  if (bytes > 0) check(memories().fill(to, 0, bytes, stream), "clearing memory");
}

void wait_for_stream(void* stream) { check(memories().wait(stream), "waiting for the stream"); }

bool is_addressable(const void* address, Device device) {
  unsigned type = 0;
  unsigned is_managed = 0;
  int index = 0;
  std::array<void*, kPointerAttributes.size()> values{&type, &is_managed, &index};
  check(memories().describe(values.size(), kPointerAttributes.data(), values.data(), address), "querying an address");
  if (type == kDeviceMemory && is_managed == 0) return device == Device{Device::Kind::Cuda, index};
  return device == kHost || type != 0;
}

}  // namespace fusile::gpu
