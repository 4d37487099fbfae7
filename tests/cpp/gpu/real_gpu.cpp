#include "gpu/real_gpu.h"

#include <algorithm>
#include <numeric>

#include "backend/gpu/nvidia/library.h"
#include "backend/gpu/nvidia/target.h"
#include "gpu/serial_launcher.h"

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
  CopyingKernel(Body body, std::unique_ptr<Kernel> kernel) : body_(std::move(body)), kernel_(std::move(kernel)) {}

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

  const std::string& source() const override { return kernel_->source(); }

 private:
  Body body_;
  std::unique_ptr<Kernel> kernel_;
};

class CopyingTarget final : public Target {
 public:
  TargetInfo info() const override { return gpu_->info(); }
  Schedule choose(const Body& body, const Assumptions& assumptions) const override {
    return gpu_->choose(body, assumptions);
  }
  std::vector<Schedule> alternatives(const Body& body, const Assumptions& assumptions) const override {
    return gpu_->alternatives(body, assumptions);
  }
  std::vector<Schedule> neighbours(const Body& body, const Assumptions& assumptions,
                                   const Schedule& schedule) const override {
    return gpu_->neighbours(body, assumptions, schedule);
  }
  std::unique_ptr<Kernel> compile(const Body& body, const Assumptions& assumptions,
                                  const Schedule& schedule) const override {
    return std::make_unique<CopyingKernel>(body, gpu_->compile(body, assumptions, schedule));
  }
  // Bundles run on a GPU in the Python tests.
  std::vector<Schedule> bundle_schedules(const Bundle&) const override { return {}; }
  std::unique_ptr<Kernel> compile_bundle(const Bundle&, std::span<const Assumptions>, const Schedule&) const override {
    return nullptr;
  }

 private:
  std::shared_ptr<const Target> gpu_ = make_target(0);
};

}  // namespace

std::shared_ptr<const Target> make_real_gpu() { return std::make_shared<CopyingTarget>(); }

}  // namespace fusile::gpu
