#include "backend/gpu/nvidia/nvrtc.h"

#include <algorithm>
#include <memory>
#include <vector>

#include "runtime/gpu/library.h"
#include "support/cache.h"

namespace fusile::gpu {
namespace {

/// Generated code passes its tables as `__grid_constant__` parameters, which came with Volta.
constexpr int kOldestArchitecture = 70;

struct Nvrtc {
  Library library{{"libnvrtc.so.13", "libnvrtc.so.12"},
                  "NVRTC comes with CUDA builds of PyTorch; otherwise put its folder on LD_LIBRARY_PATH."};
  int (*version)(int* major, int* minor) = library["nvrtcVersion"];
  const char* (*describe)(int status) = library["nvrtcGetErrorString"];
  int (*create)(void** program, const char* source, const char* name, int header_count, const char* const* headers,
                const char* const* header_names) = library["nvrtcCreateProgram"];
  int (*destroy)(void** program) = library["nvrtcDestroyProgram"];
  int (*compile)(void* program, int option_count, const char* const* options) = library["nvrtcCompileProgram"];
  int (*log_size)(void* program, size_t* size) = library["nvrtcGetProgramLogSize"];
  int (*log)(void* program, char* log) = library["nvrtcGetProgramLog"];
  int (*architecture_count)(int* count) = library["nvrtcGetNumSupportedArchs"];
  int (*architectures)(int* ascending) = library["nvrtcGetSupportedArchs"];
  int (*ptx_size)(void* program, size_t* size) = library["nvrtcGetPTXSize"];
  int (*ptx)(void* program, char* ptx) = library["nvrtcGetPTX"];
  int (*cubin_size)(void* program, size_t* size) = library["nvrtcGetCUBINSize"];
  int (*cubin)(void* program, char* cubin) = library["nvrtcGetCUBIN"];
};

const Nvrtc& nvrtc() {
  static const Nvrtc functions;
  return functions;
}

void check(int status) {
  if (status != 0) throw Error(text("NVRTC failed: ", nvrtc().describe(status)));
}

struct DestroyProgram {
  void operator()(void* program) const { nvrtc().destroy(&program); }
};

std::string fetch(void* program, int (*get_size)(void*, size_t*), int (*get)(void*, char*)) {
  size_t size = 0;
  check(get_size(program, &size));
  std::string bytes(size, '\0');
  check(get(program, bytes.data()));
  return bytes;
}

std::string run_compiler(const std::string& source, const std::vector<const char*>& options, bool gives_ptx) {
  void* program = nullptr;
  check(nvrtc().create(&program, source.c_str(), "fusile.cu", 0, nullptr, nullptr));
  const std::unique_ptr<void, DestroyProgram> owner(program);

  const int status = nvrtc().compile(program, static_cast<int>(options.size()), options.data());
  if (status == 0)
    return gives_ptx ? fetch(program, nvrtc().ptx_size, nvrtc().ptx)
                     : fetch(program, nvrtc().cubin_size, nvrtc().cubin);
  std::string log = fetch(program, nvrtc().log_size, nvrtc().log);
  std::erase(log, '\0');
  FUSILE_FAIL(nvrtc().describe(status), "\n", log, "\n", source);
}

std::pair<int, int> version() {
  int major = 0;
  int minor = 0;
  check(nvrtc().version(&major, &minor));
  return {major, minor};
}

}  // namespace

std::string nvrtc_version() { return text(version().first, '.', version().second); }

bool compiles_tensor_maps(int architecture) { return architecture == 90 && version() >= std::pair(12, 5); }

int compiled_architecture(int architecture) {
  int count = 0;
  check(nvrtc().architecture_count(&count));
  std::vector<int> known(count);
  check(nvrtc().architectures(known.data()));
  const int oldest = std::max(known.at(0), kOldestArchitecture);
  require(architecture >= oldest, "with NVRTC ", nvrtc_version(), ", Fusile needs sm_", oldest, " or newer, not sm_",
          architecture);
  return *std::prev(std::ranges::upper_bound(known, architecture));
}

std::string compile_module(const std::string& source, int architecture) {
  const int known = compiled_architecture(architecture);
  const bool gives_ptx = known != architecture;
  const bool needs_hopper = source.find("wgmma.") != std::string::npos;
  const std::string target =
      text("--gpu-architecture=", gives_ptx ? "compute_" : "sm_", known, needs_hopper ? "a" : "");
  // Division and square root are IEEE by default, and subnormals are kept.
  std::vector<const char*> options{target.c_str(), "--std=c++17", "--fmad=false", "--disable-warnings"};
  // This skips declaring textures and the device runtime, which is much of a small kernel's time.
  if (version() >= std::pair(12, 4)) options.push_back("--minimal");

  const std::string key = text("NVRTC ", nvrtc_version(), ' ', join(options, " "), '\n', source);
  return Cache::from_environment().find_or_make(key, [&] { return run_compiler(source, options, gives_ptx); });
}

}  // namespace fusile::gpu
