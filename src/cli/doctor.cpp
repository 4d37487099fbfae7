#include "cli/doctor.h"

#include "backend/cpu/llvm/object_code.h"
#include "backend/gpu/nvidia/nvrtc.h"
#include "compile.h"
#include "runtime/gpu/driver.h"
#include "support/error.h"

namespace fusile::cli {
namespace {

std::string describe(const TargetInfo& target) {
  std::vector<std::string_view> instructions;
  for (const TargetInfo::MatrixInstruction& each : target.matrix_instructions) instructions.push_back(each.name);
  return text(target.hardware, ": ", target.cores, " cores, ", target.register_bytes, " bytes of registers, caches of ",
              target.core_cache_bytes >> 10, " and ", target.shared_cache_bytes >> 10, " KiB, ",
              join(instructions, " "));
}

std::string describe_cpu() { return text(describe(native_target(kHost)->info()), "; ", available_cores(), " threads"); }

std::string describe_gpus() {
  std::vector<std::string> gpus;
  for (int index = 0; index < gpu::device_count(); ++index) {
    const Device device{Device::Kind::Cuda, index};
    gpus.push_back(text(device, " is a ", describe(native_target(device)->info())));
  }
  return gpus.empty() ? "none" : join(gpus, "; ");
}

}  // namespace

std::string describe(const Cache& cache) {
  const int64_t bytes = cache.shrink_to(std::numeric_limits<int64_t>::max());
  return text(cache.folder().string(), ": ", bytes, " bytes",
              cache.most_bytes() == 0 ? ", turned off" : text(" of at most ", cache.most_bytes() >> 20, " MB"));
}

std::string diagnose(const std::string& pytorch) {
  const std::vector<std::pair<const char*, std::function<std::string()>>> checks{
      {"Fusile   ", [] { return text(FUSILE_VERSION ", with LLVM ", cpu::llvm_version()); }},
      {"CPU      ", describe_cpu},
      {"PyTorch  ", [&] { return pytorch; }},
      {"NVRTC    ", gpu::nvrtc_version},
      {"Driver   ",
       [] { return text("for CUDA ", gpu::driver_version() / 1000, '.', gpu::driver_version() % 1000 / 10); }},
      {"GPUs     ", describe_gpus},
      {"Cache    ", [] { return describe(Cache::from_environment()); }}};
  std::string report;
  for (const auto& [label, check] : checks) {
    try {
      report += text(label, check(), '\n');
    } catch (const Error& error) {
      report += text(label, "not usable: ", error.what(), '\n');
    }
  }
  return report;
}

}  // namespace fusile::cli
