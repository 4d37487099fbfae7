#include "runtime/host.h"

namespace fusile {

void* Host::scratch(Device device, int64_t bytes) {
  if (device == kHost && !lends_cpu_memory()) {
    if (void* pooled = cpu_scratch_.emplace_back(bytes).data()) return pooled;
  }
  const int64_t stride = 1;
  return data(allocated_scratch_.emplace_back(allocate(device, {DType::UInt8, {&bytes, 1}, {&stride, 1}})), true);
}

void Host::wait_for(Device device) {
  if (device == kHost) return;
  uint8_t byte = 0;
  const Geometry scalar{DType::UInt8, {}, {}};
  copy(wrap(&byte, scalar), allocate(device, scalar));
}

void Host::release_scratch() {
  cpu_scratch_.clear();
  allocated_scratch_.clear();
}

}  // namespace fusile
