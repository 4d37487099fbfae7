#include "runtime/standalone_host.h"

#include <algorithm>
#include <cstring>

#include "index/shape.h"
#include "runtime/cpu/thread_pool.h"
#include "support/error.h"
#include "support/parallel.h"

namespace fusile {

StandaloneHost::StandaloneHost(const Environment& environment, const gpu::Context* gpu)
    : PlainHost(environment.threads == 0 ? available_cores() : environment.threads), environment_(environment) {
  if (environment.threads < 0) throw Error(text("a run cannot use ", environment.threads, " threads"));
  if (!environment.allocate != !environment.release)
    throw Error("an Environment needs both allocate and release, or neither");
  if (gpu != nullptr) gpu_.emplace(*gpu);
}

std::shared_ptr<void> StandaloneHost::allocate_bytes(Device device, int64_t bytes) {
  if (bytes == 0) return nullptr;
  if (environment_.allocate) {
    void* memory = environment_.allocate(device, bytes);
    if (memory == nullptr) throw Error(text("the Environment could not allocate ", bytes, " bytes on ", device));
    return {memory, [release = environment_.release, device](void* own) { release(device, own); }};
  }
  if (device.kind == Device::Kind::Cpu) return PlainHost::allocate_bytes(device, bytes);
  return gpu::allocate_on_stream(bytes, environment_.stream);
}

void StandaloneHost::copy(const Handle& to, const Handle& from) {
  const Geometry layout = geometry(to);
  const Shape sizes(layout.sizes.begin(), layout.sizes.end());
  FUSILE_CHECK(std::ranges::equal(layout.strides, geometry(from).strides) &&
               is_dense(sizes, {layout.strides.begin(), layout.strides.end()}));
  const int64_t bytes = element_count(sizes).hint() * byte_size(layout.dtype);
  if (bytes == 0) return;
  if (gpu_) return gpu::copy_and_wait(data(to, true), data(from, false), bytes, environment_.stream);
  std::memcpy(data(to, true), data(from, false), bytes);
}

void StandaloneHost::parallel_for(int64_t count, const std::function<void(int64_t, int64_t)>& work) {
  const std::function<void(int)> one = [&](int number) { work(number, number + 1); };
  if (environment_.parallel_for) return environment_.parallel_for(static_cast<int>(count), one);
  run_on_thread_pool(static_cast<int>(count), one);
}

}  // namespace fusile
