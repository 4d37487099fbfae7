#include "backend/cpu/cpu_info.h"

#include <llvm-c/TargetMachine.h>
#include <unistd.h>

#include <span>

#include "backend/cpu/llvm/llvm_handle.h"
#include "runtime/cpu/kernel.h"
#include "support/text.h"

namespace fusile::cpu {
namespace {

// One core's rates. Those of the cost model were fitted to a Zen 3 by benchmarks/calibrate.py.
constexpr double kBytesPerSecond = 22.5e9;
constexpr double kVectorAdditionsPerSecond = 3.75e9;
constexpr double kUncoalescedPenalty = 20;
constexpr double kLaunchSeconds = 2e-6;
constexpr double kCachedBytesPerSecond = 100e9;
constexpr double kInstructionsPerSecond = 6e9;

std::vector<TargetInfo::MatrixInstruction> matrix_instructions(const CpuInfo& processor, double additions_per_second) {
  std::vector<TargetInfo::MatrixInstruction> found;
  const auto add = [&](std::string_view name, DType product, const Atom& atom, double rate) {
    const int lanes = processor.lanes(atom);
    // Bytes that are widened are packed on each call, so nothing is gained by storing them in words.
    found.push_back({name, product, rate * additions_per_second * lanes / processor.lanes(), true,
                     int64_t{lanes} * processor.panel_vectors(atom),
                     atom.element == DType::Int16 ? 1 : atom.elements()});
  };
  // Without FMA, the blocked product multiplies and then adds.
  const bool has_fma = processor.has("fma");
  for (const DType product : {DType::Float32, DType::BFloat16, DType::Float16})
    add(has_fma ? "fma" : "sse", product, kAtoms[0], has_fma ? 1 : 0.5);
  for (const Atom& atom : std::span(kAtoms).subspan(1)) {
    if (processor.has(atom.feature)) add(atom.feature, atom.product, atom, atom.rate);
  }
  if (processor.has("amx-fp16")) found.push_back({"amx-fp16", DType::Float16, 16 * additions_per_second});
  return found;
}

/// A GEMV multiplies with float32 FMA, which keeps up with memory for about 8 rows.
std::map<DType, int64_t> max_gemv_rows(const CpuInfo& processor) {
  std::map<DType, int64_t> rows{{DType::Float32, 32}, {DType::BFloat16, 32}, {DType::Float16, 32}};
  if (processor.has("avx512bf16")) rows[DType::BFloat16] = processor.has("amx-bf16") ? 8 : 16;
  return rows;
}

}  // namespace

bool CpuInfo::has(std::string_view feature) const {
  // LLVM has no names for these on AArch64, which always has them.
  if ((feature == "fma" || feature == "f16c") && is_arm()) return true;
  return text(',', features, ',').find(text(",+", feature, ',')) != std::string::npos;
}

CpuInfo host_cpu() {
  CpuInfo host{Message(LLVMGetHostCPUName()).get(), Message(LLVMGetHostCPUFeatures()).get(),
               static_cast<int>(sysconf(_SC_NPROCESSORS_CONF))};
#ifdef __aarch64__
  // LLVM would name SVE too, for which no schedule is made. Under emulation it finds nothing.
  host.name = instruction_set("neon").processor;
  host.features = instruction_set("neon").features;
#endif
  // A virtual machine may hide its caches.
  if (const int64_t bytes = sysconf(_SC_LEVEL2_CACHE_SIZE); bytes > 0) host.core_cache_bytes = bytes;
  if (const int64_t bytes = sysconf(_SC_LEVEL3_CACHE_SIZE); bytes > 0) host.shared_cache_bytes = bytes;
  while (host.features.find("+amx") != std::string::npos && !may_use_tiles())
    host.features[host.features.find("+amx")] = '-';
  return host;
}

CpuInfo cpu_with(const InstructionSet& set) {
  CpuInfo processor = &set == best_instruction_set() ? host_cpu() : CpuInfo{.cores = host_cpu().cores};
  processor.name = set.processor;
  processor.features = set.features;
  for (std::string_view base = set.extends; !base.empty(); base = instruction_set(base).extends)
    processor.features += text(',', instruction_set(base).features);
  return processor;
}

TargetInfo describe(const CpuInfo& processor) {
  constexpr int64_t kMaxHeadSize = 512;
  const double additions_per_second = kVectorAdditionsPerSecond * processor.lanes() * processor.cores;
  TargetInfo info{
      .hardware = text(processor.name, " CPU with ", processor.lanes(), " lanes"),
      .cores = processor.cores,
      .register_bytes = int64_t{processor.vector_registers()} * processor.lanes() * byte_size(DType::Float32),
      .line_bytes = kCacheLineBytes,
      .core_cache_bytes = processor.core_cache_bytes,
      .shared_cache_bytes = processor.shared_cache_bytes,
      .matrix_instructions = matrix_instructions(processor, additions_per_second),
      .max_head_size = kMaxHeadSize,
      .vector_elements = processor.lanes(),
      .max_gemv_rows = max_gemv_rows(processor),
      // A kernel so short that its launch counts runs on one core, so the launch is scaled as that core's work is.
      .launch_seconds = kLaunchSeconds / processor.cores,
      .bytes_per_second = kBytesPerSecond * processor.cores,
      .additions_per_second = additions_per_second,
      .uncoalesced_penalty = kUncoalescedPenalty,
      .wide_alignment = kCacheLineBytes,
      .shuffles_lanes = true,
      .least_masked_bytes = processor.has("avx512bw") ? 2 : 4,
      .faults_on_division_by_zero = true,
      .source_suffix = ".ll",
      .source_comment = ";"};
  for (const DType dtype : {DType::Float32, DType::BFloat16, DType::Float16}) {
    if (info.has_fastest_schedule(dtype)) info.attention_dtypes.insert(dtype);
  }
  return info;
}

double streaming_bytes(const TargetInfo& cpu) {
  // A virtual machine is told of the whole cache, which it shares with others.
  constexpr int64_t kLikelyBytesPerCore = 4 << 20;
  const int64_t own = std::min(cpu.shared_cache_bytes, std::max(cpu.cores, 8) * kLikelyBytesPerCore);
  return 0.75 * static_cast<double>(own);
}

double seconds_on_one_core(double instructions, double bytes) {
  return instructions / kInstructionsPerSecond + bytes / kCachedBytesPerSecond;
}

}  // namespace fusile::cpu
