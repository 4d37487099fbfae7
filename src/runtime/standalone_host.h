#pragma once

#include "runtime/gpu/driver.h"
#include "runtime/plain_host.h"

namespace fusile {

/// The host of a C++ program: its Environment, and defaults for what that leaves out. It copies only dense tensors.
class StandaloneHost : public PlainHost {
 public:
  /// `gpu` is the context of the one GPU that will be used, if there is one. It is current while the host lives.
  StandaloneHost(const Environment& environment, const gpu::Context* gpu);

  bool lends_cpu_memory() const override { return static_cast<bool>(environment_.allocate); }
  void copy(const Handle& to, const Handle& from) override;
  void parallel_for(int64_t count, const std::function<void(int64_t, int64_t)>& work) override;
  void* stream(Device /*device*/) override { return environment_.stream; }

 protected:
  std::shared_ptr<void> allocate_bytes(Device device, int64_t bytes) override;

 private:
  const Environment& environment_;
  std::optional<gpu::CurrentContext> gpu_;
};

}  // namespace fusile
