#pragma once

#include <cstddef>
#include <cstdint>
#include "kernel/target_info.h"
#include "runtime/gpu/kernel.h"

namespace fusile::gpu {

constexpr int kWarpThreads = 32;
constexpr int kMaxBlockThreads = 1024;
/// The largest cluster that every GPU with clusters can launch.
constexpr int kMaxClusterBlocks = 8;
/// The widest load or store of one thread.
constexpr int kWidestAccess = 16;
/// A shallower product waits for memory, which several small blocks hide better than a persistent one.
constexpr int64_t kMinPersistentDepth = 384;

/// What schedules and the cost model know about a device.
struct GpuInfo {
  int architecture;  ///< 90 for sm_90
  int multiprocessors;
  int threads_per_multiprocessor;
  double cycles_per_second;
  double bytes_per_second;
  /// The most that a kernel's parameters may take up.
  size_t parameter_bytes = 4096;
  /// The most shared memory that a block may have, if its kernel asks for it.
  int64_t shared_bytes = kMaxSharedBytes;
  /// Whether blocks can form clusters, which run at the same time and read each other's shared memory.
  bool has_clusters = false;
  int registers_per_multiprocessor = 64 << 10;
  int64_t cache_bytes = 0;  ///< of the second level
  /// Whether it has programmatic dependent launch, in CUDA graphs too.
  bool starts_kernels_early = false;
  /// Whether a kernel can describe a tensor to the tensor memory accelerator, and has `wgmma` to feed with it.
  bool makes_tensor_maps = false;

  /// Whether it has the shape of `ins::Mma`, which came with Ampere.
  bool has_mma() const { return architecture >= 80; }
  /// Whether it has `wgmma`, which is Hopper's alone.
  bool has_warp_groups() const { return architecture == 90; }
  /// How many threads run at once.
  int64_t resident_threads() const { return int64_t{multiprocessors} * threads_per_multiprocessor; }
};

/// The description that the driver gave, made safe to plan with. That of a MIG slice may lack rates, or have the
/// memory's rate of the whole GPU. And the CUDA guide warns that a small slice cannot hold a cluster of the full size.
GpuInfo completed(GpuInfo gpu);

TargetInfo describe(const GpuInfo& gpu);

}  // namespace fusile::gpu
