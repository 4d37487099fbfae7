#pragma once

#include <memory>

#include "runtime/gpu/driver.h"

// A GPU's memory. The device's context must be current, but what is returned may be dropped on any thread.

namespace fusile::gpu {

/// Of every allocation. cuBLAS asks for it, and it keeps rows on whole lines of the cache.
constexpr int64_t kAlignment = 256;

/// For what lasts long, since freeing it waits for the device. It is never null.
std::shared_ptr<void> allocate(std::shared_ptr<const Context> context, int64_t bytes);

/// Memory that is allocated and freed in the order of streams. Unlike the device's own pool, it keeps what is freed.
class MemoryPool {
 public:
  MemoryPool(std::shared_ptr<const Context> context, int device_index);

  /// It is never null.
  void* allocate(int64_t bytes, void* stream) const;
  static void release(void* memory, void* stream);
  /// Gives the driver back all that is known to be free.
  void trim() const;

 private:
  std::shared_ptr<void> handle_;
};

/// Between any two kinds of memory. Both must last until the stream has done it.
void queue_copy(void* to, const void* from, int64_t bytes, void* stream);
void queue_zeros(void* to, int64_t bytes, void* stream);
void wait_for_stream(void* stream);

/// Whether code on that device can use the address, which holds for both kinds if the memory is managed or pinned.
bool is_addressable(const void* address, Device device);

}  // namespace fusile::gpu
