#include "backend/gpu/nvidia/architectures.h"

#include <array>

namespace fusile::gpu {
namespace {

/// The limits on threads and on shared memory are the architecture's. The other numbers only guide schedules.
constexpr GpuInfo typical(int architecture, int threads, int64_t shared_kib, int multiprocessors, double gigahertz,
                          double gigabytes_per_second, int64_t cache_mib) {
  return {.architecture = architecture,
          .multiprocessors = multiprocessors,
          .threads_per_multiprocessor = threads,
          .cycles_per_second = 1e9 * gigahertz,
          .bytes_per_second = 1e9 * gigabytes_per_second,
          .shared_bytes = shared_kib << 10,
          .has_clusters = architecture >= 90,
          .cache_bytes = cache_mib << 20,
          .starts_kernels_early = architecture >= 90};
}

constexpr std::array kTypicalGpus{
    typical(75, 1024, 64, 40, 1.6, 320, 4),        // T4
    typical(80, 2048, 163, 108, 1.4, 2000, 40),    // A100
    typical(86, 1536, 99, 72, 1.7, 600, 6),        // A10
    typical(89, 1536, 99, 142, 2.5, 860, 96),      // L40S
    typical(90, 2048, 227, 132, 2.0, 3350, 50),    // H100
    typical(100, 2048, 227, 148, 2.0, 7700, 126),  // B200
    typical(120, 1536, 99, 170, 2.4, 1790, 96),    // RTX 5090
};

}  // namespace

std::span<const GpuInfo> typical_gpus() { return kTypicalGpus; }

}  // namespace fusile::gpu
