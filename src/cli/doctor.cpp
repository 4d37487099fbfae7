#include "cli/doctor.h"

#include "backend/cpu/llvm/jit.h"
#include "backend/gpu/nvidia/driver.h"
#include "backend/gpu/nvidia/nvrtc.h"
#include "compile.h"
#include "support/error.h"

namespace fusile::cli {
namespace {

std::string describe_cpu() {
  const cpu::CpuInfo processor = cpu::host_cpu();
  std::string result = text(native_target({})->info().hardware, ", ", available_cores(), " threads;");
  for (const char* feature : {"sse4.2", "avx", "avx2", "fma", "f16c", "avx512f", "neon"}) {
    if (processor.has(feature)) result += text(' ', feature);
  }
  return result;
}

std::string describe_gpus() {
  std::vector<std::string> gpus;
  for (int index = 0; index < gpu::device_count(); ++index) {
    const Device device{Device::Kind::Cuda, index};
    gpus.push_back(text(device, " is a ", native_target(device)->info().hardware));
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
