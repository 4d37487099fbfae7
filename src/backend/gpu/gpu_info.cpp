#include "backend/gpu/gpu_info.h"

#include "support/text.h"

namespace fusile::gpu {
namespace {

/// What one more kernel on a stream costs, on the host or on the device.
constexpr double kLaunchSeconds = 3e-6;
constexpr int kAdditionsPerCycle = 128;
/// Fitted to an H200 by benchmarks/calibrate.py.
constexpr double kUncoalescedPenalty = 12;
/// Memory is read two sectors at a time.
constexpr int kLineBytes = 64;
/// The sums of so many features fill half of a thread's registers.
constexpr int64_t kMaxHeadSize = 256;
/// Four vectors for each of 512 threads.
constexpr int64_t kMaxTotalledRowBytes = int64_t{4} * 512 * kWidestAccess;
/// Of cuBLAS's rate, what the tiled product reaches on an H100.
constexpr double kShareWithWgmma = 0.87;
constexpr double kShareWithMma = 0.45;
constexpr double kShareInTf32 = 0.27;
constexpr int64_t kMaxPlainMultiplyAdds = 1 << 18;

using Instructions = std::vector<TargetInfo::MatrixInstruction>;

/// The multiply-adds a second of cuBLAS on 16-bit floats, which is about two thirds of NVIDIA's peak.
double library_rate(const GpuInfo& gpu) {
  const int per_cycle = gpu.architecture / 10 == 9 || gpu.architecture / 10 == 10 ? 2048
                        : gpu.architecture == 80                                  ? 1024
                                                                                  : 512;
  return gpu.cycles_per_second * gpu.multiprocessors * per_cycle * 2 / 3;
}

Instructions tf32_instructions(const GpuInfo& gpu) {
  const double rate = library_rate(gpu) / 2;
  return gpu.has_mma()
             ? Instructions{{"mma.tf32", DType::Float32, rate}, {"tiled", DType::Float32, kShareInTf32 * rate, true}}
             : Instructions();
}

Instructions matrix_instructions(const GpuInfo& gpu) {
  const double rate = library_rate(gpu);
  const double share = gpu.has_warp_groups() ? kShareWithWgmma : kShareWithMma;
  Instructions found{{"mma.f16", DType::Float16, rate}};
  if (gpu.architecture >= 75) found.push_back({"mma.s8", DType::Int8, 2 * rate});
  if (gpu.has_mma()) found.push_back({"mma.bf16", DType::BFloat16, rate});
  if (gpu.architecture >= 89) found.push_back({"mma.e4m3", DType::Float8E4M3, 2 * rate});
  for (const DType dtype : {DType::Float16, DType::BFloat16}) {
    if (gpu.has_mma()) found.push_back({"tiled", dtype, share * rate, true});
  }
  return found;
}

}  // namespace

GpuInfo completed(GpuInfo gpu) {
  constexpr double kUsualClock = 1.5e9;
  /// In bytes per cycle and multiprocessor.
  constexpr double kUsualRate = 12;
  constexpr double kHighestRate = 64;
  if (gpu.cycles_per_second <= 0) gpu.cycles_per_second = kUsualClock;
  const double cycles = gpu.cycles_per_second * gpu.multiprocessors;
  if (gpu.bytes_per_second <= 0 || gpu.bytes_per_second > kHighestRate * cycles)
    gpu.bytes_per_second = kUsualRate * cycles;
  gpu.has_clusters &= gpu.multiprocessors > 2 * kMaxClusterBlocks;
  return gpu;
}

TargetInfo describe(const GpuInfo& gpu) {
  const double cycles_per_second = gpu.cycles_per_second * gpu.multiprocessors;
  const std::set<DType> halves = gpu.has_mma() ? std::set{DType::Float16, DType::BFloat16} : std::set<DType>();
  std::set<DType> floats = halves;
  floats.insert(DType::Float32);
  return {.hardware = text("sm_", gpu.architecture, " GPU with ", gpu.multiprocessors, " multiprocessors and ",
                           static_cast<int64_t>(gpu.bytes_per_second / 1e9), " GB/s"),
          .cores = gpu.multiprocessors,
          .register_bytes = 4 * gpu.registers_per_multiprocessor / kMaxBlockThreads,  // in the largest block
          .line_bytes = kLineBytes,
          .core_cache_bytes = gpu.shared_bytes,  // the first-level cache is the same memory
          .shared_cache_bytes = gpu.cache_bytes,
          .matrix_instructions = matrix_instructions(gpu),
          .tf32_instructions = tf32_instructions(gpu),
          .min_persistent_depth = gpu.makes_tensor_maps ? kMinPersistentDepth : 0,
          .attention_dtypes = floats,
          .max_head_size = kMaxHeadSize,
          .rescored_dtypes = halves,
          .max_plain_multiply_adds = kMaxPlainMultiplyAdds,
          .max_gemv_rows = {{DType::Float16, 16}, {DType::BFloat16, 16}, {DType::Float32, 16}},
          .max_totalled_row_bytes = kMaxTotalledRowBytes,
          .launch_seconds = kLaunchSeconds,
          .bytes_per_second = gpu.bytes_per_second,
          .additions_per_second = cycles_per_second * kAdditionsPerCycle,
          .uncoalesced_penalty = kUncoalescedPenalty,
          .wide_alignment = kWidestAccess,
          .narrows_indices = true,
          .scatters_atomically = true,
          .source_suffix = ".cu",
          .source_comment = "//"};
}

}  // namespace fusile::gpu
