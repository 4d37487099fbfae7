#include "cuda/nvrtc.h"

#include <memory>
#include <vector>

#include "cuda/library.h"
#include "support/cache.h"

namespace fusile::cuda {
namespace {

constexpr int kInvalidOption = 5;  // NVRTC_ERROR_INVALID_OPTION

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

std::string run_compiler(const std::string& source, const std::vector<const char*>& options, int architecture) {
  void* program = nullptr;
  check(nvrtc().create(&program, source.c_str(), "fusile.cu", 0, nullptr, nullptr));
  const std::unique_ptr<void, DestroyProgram> owner(program);

  const int status = nvrtc().compile(program, static_cast<int>(options.size()), options.data());
  if (status == 0) return fetch(program, nvrtc().cubin_size, nvrtc().cubin);
  std::string log = fetch(program, nvrtc().log_size, nvrtc().log);
  std::erase(log, '\0');
  if (status == kInvalidOption) throw Error(text("This NVRTC cannot compile for sm_", architecture, ": ", log));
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

std::string compile_to_cubin(const std::string& source, int architecture) {
  const std::string target = text("--gpu-architecture=sm_", architecture);
  // Division and square root are IEEE by default, and subnormals are kept.
  std::vector<const char*> options{target.c_str(), "--std=c++17", "--fmad=false", "--disable-warnings"};
  // This skips declaring textures and the device runtime, which is much of a small kernel's time.
  if (version() >= std::pair(12, 4)) options.push_back("--minimal");

  const std::string key = text("NVRTC ", nvrtc_version(), ' ', join(options, " "), '\n', source);
  return Cache::from_environment().find_or_make(key, [&] { return run_compiler(source, options, architecture); });
}

}  // namespace fusile::cuda
