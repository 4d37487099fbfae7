#include "backend/gpu/nvidia/target.h"

#include "backend/gpu/nvidia/nvrtc.h"
#include "backend/gpu/target.h"
#include "runtime/gpu/module.h"
#include "support/error.h"

namespace fusile::gpu {
namespace {

/// CUdevice_attribute
enum Attribute {
  kClockKilohertz = 13,
  kMultiprocessors = 16,
  kMemoryClockKilohertz = 36,
  kMemoryBusBits = 37,
  kCacheBytes = 38,
  kThreadsPerMultiprocessor = 39,
  kCapabilityMajor = 75,
  kCapabilityMinor = 76,
  kRegistersPerMultiprocessor = 82,
  kSharedBytesOnRequest = 97,
  kClusterLaunch = 120,
};

GpuInfo ask_driver(const Context& context) {
  const auto get = [&](Attribute attribute) {
    const std::optional<int> value = context.attribute(attribute);
    require(value.has_value(), "the CUDA driver does not give the device's attribute ", int{attribute});
    return *value;
  };
  // A slice of a GPU, a virtual one or an old driver may not have these.
  const auto get_or_zero = [&](Attribute attribute) { return context.attribute(attribute).value_or(0); };
  const double transfers_per_second = 2e3 * get_or_zero(kMemoryClockKilohertz);  // on both edges of the clock
  return completed(
      {.architecture = 10 * get(kCapabilityMajor) + get(kCapabilityMinor),
       .multiprocessors = get(kMultiprocessors),
       .threads_per_multiprocessor = get(kThreadsPerMultiprocessor),
       .cycles_per_second = 1e3 * get_or_zero(kClockKilohertz),
       .bytes_per_second = transfers_per_second * get_or_zero(kMemoryBusBits) / 8,
       .parameter_bytes = driver_version() >= 12010 ? size_t{32764} : size_t{4096},  // the limit rose in CUDA 12.1
       .shared_bytes = get(kSharedBytesOnRequest),
       .has_clusters = get_or_zero(kClusterLaunch) != 0,
       .registers_per_multiprocessor = get(kRegistersPerMultiprocessor),
       .cache_bytes = get_or_zero(kCacheBytes)});
}

}  // namespace

std::shared_ptr<const Target> make_target(int device_index) {
  const auto context = std::make_shared<const Context>(device_index);
  GpuInfo gpu = ask_driver(*context);
  // The first call refuses a GPU that is too old. Graphs capture such launches since CUDA 12.3.
  gpu.starts_kernels_early = compiled_architecture(gpu.architecture) >= 90 && driver_version() >= 12030;
  gpu.makes_tensor_maps = compiles_tensor_maps(gpu.architecture);
  const auto compiler = [=](const std::string& source) { return compile_module(source, gpu.architecture); };
  return std::make_shared<GpuTarget>(gpu, compiler, driver_loader(context));
}

}  // namespace fusile::gpu
