#pragma once

#include "backend/gpu/gpu_info.h"
#include "kernel/target.h"

namespace fusile::gpu {

/// The whole back end but for what compiles and runs its source, so that tests can do those without a GPU.
class GpuTarget final : public Target {
 public:
  /// Gives the module that `loader` takes. It is called from many threads.
  using Compiler = std::function<std::string(const std::string& source)>;

  GpuTarget(const GpuInfo& gpu, Compiler compiler, Loader loader)
      : Target(describe(gpu)), gpu_(gpu), compiler_(std::move(compiler)), loader_(std::move(loader)) {}

  const GpuInfo& gpu() const { return gpu_; }

  Schedule choose(const Bundle& kernel) const override;
  std::vector<Schedule> neighbours(const Bundle& kernel, const Schedule& schedule) const override;
  KernelImage compile(const Bundle& kernel, const Schedule& schedule) const override;
  std::unique_ptr<Kernel> load(KernelImage image) const override { return gpu::load(std::move(image), loader_); }

 private:
  KernelImage compile_launches(const Bundle& kernel, const Schedule& schedule) const;

  GpuInfo gpu_;
  Compiler compiler_;
  Loader loader_;
};

}  // namespace fusile::gpu
