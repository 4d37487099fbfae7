#include "gpu/real_gpu.h"

#include <algorithm>
#include <numeric>

#include "backend/gpu/nvidia/target.h"
#include "gpu/serial_launcher.h"
#include "runtime/gpu/library.h"
#include "testing/forwarding_target.h"

namespace fusile::gpu {
namespace {

struct Driver {
  Library library{{"libcuda.so.1"}, ""};
  int (*retain_context)(void** context, int device) = library["cuDevicePrimaryCtxRetain"];
  int (*release_context)(int device) = library["cuDevicePrimaryCtxRelease_v2"];
  int (*set_context)(void* context) = library["cuCtxSetCurrent"];
  int (*allocate)(void** memory, size_t bytes) = library["cuMemAlloc_v2"];
  int (*free)(void* memory) = library["cuMemFree_v2"];
  int (*copy)(void* to, const void* from, size_t bytes) = library["cuMemcpy"];
};

/// The device memory of one run.
class Session final : public SerialLauncher {
 public:
  Session() {
    void* context = nullptr;
    FUSILE_CHECK(driver_.retain_context(&context, 0) == 0 && driver_.set_context(context) == 0);
  }
  ~Session() override {
    std::ranges::for_each(allocations_, driver_.free);
    driver_.release_context(0);
  }

  void* scratch(Device /*device*/, int64_t bytes) override {
    FUSILE_CHECK(driver_.allocate(&allocations_.emplace_back(), std::max<int64_t>(bytes, 1)) == 0);
    return allocations_.back();
  }
  void copy(void* to, const void* from, size_t bytes) const {
    const int status = driver_.copy(to, from, bytes);
    FUSILE_CHECK(status == 0, "CUDA error ", status);
  }

 private:
  Driver driver_;
  std::vector<void*> allocations_;
};

class CopyingKernel final : public Kernel {
 public:
  CopyingKernel(Body body, std::unique_ptr<Kernel> kernel)
      : Kernel(kernel->image()), body_(std::move(body)), kernel_(std::move(kernel)) {}

  void run(std::span<void* const> buffers, std::span<const int64_t> sizes, Launcher& /*launcher*/) const override {
    const auto begin = [&](size_t i) { return reinterpret_cast<uintptr_t>(buffers[i]); };
    const auto bytes = [&](size_t i) {
      return evaluate(body_.buffers[i].span, sizes) * byte_size(body_.buffers[i].dtype);
    };
    std::vector<size_t> order(buffers.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, begin);

    // Buffers that overlap share an allocation, and all keep their alignment.
    Session session;
    std::vector<void*> copies(buffers.size());
    for (auto first = order.begin(); first != order.end();) {
      const uintptr_t base = begin(*first) / 64 * 64;
      uintptr_t end = begin(*first);
      auto last = first;
      for (; last != order.end() && begin(*last) <= end; ++last) end = std::max(end, begin(*last) + bytes(*last));
      auto* memory = static_cast<char*>(session.scratch(body_.device, static_cast<int64_t>(end - base)));
      for (; first != last; ++first) copies[*first] = memory + (begin(*first) - base);
    }
    for (const size_t i : order) session.copy(copies[i], buffers[i], bytes(i));
    kernel_->run(copies, sizes, session);
    for (const size_t i : order) {
      if (body_.buffers[i].written) session.copy(buffers[i], copies[i], bytes(i));
    }
  }

 private:
  Body body_;
  std::unique_ptr<Kernel> kernel_;
};

/// A kernel must be loaded right after it is compiled, as the harness does. Bundles run on a GPU in the Python tests.
class CopyingTarget final : public ForwardingTarget {
 public:
  CopyingTarget() : ForwardingTarget(make_target(0)) {}

  KernelImage compile(const Bundle& kernel, const Schedule& schedule) const override {
    last_compiled_ = kernel.body();
    return inner->compile(kernel, schedule);
  }

  std::unique_ptr<Kernel> load(KernelImage image) const override {
    return std::make_unique<CopyingKernel>(last_compiled_, inner->load(std::move(image)));
  }

 private:
  mutable Body last_compiled_;
};

}  // namespace

std::shared_ptr<const Target> make_real_gpu() { return std::make_shared<CopyingTarget>(); }

}  // namespace fusile::gpu
