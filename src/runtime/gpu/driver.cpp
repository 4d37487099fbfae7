#include "runtime/gpu/driver.h"

#include <array>
#include "runtime/gpu/library.h"

namespace fusile::gpu {
namespace {

/// CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
constexpr int kMaxDynamicSharedBytes = 8;
constexpr int kPreferredSharedCarveout = 9;

/// CUlaunchAttribute, as CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
struct EarlyStart {
  int id = 6;
  alignas(8) std::array<int, 16> value{1};
};

/// CUlaunchConfig
struct LaunchConfig {
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned shared_bytes;
  void* stream;
  const EarlyStart* attributes;
  unsigned attribute_count;
};

struct Driver {
  Library library{{"libcuda.so.1"}, "It comes with the NVIDIA driver."};
  int (*init)(unsigned flags) = library["cuInit"];
  int (*describe)(int status, const char** message) = library["cuGetErrorString"];
  int (*get_version)(int* version) = library["cuDriverGetVersion"];
  int (*get_count)(int* count) = library["cuDeviceGetCount"];
  int (*get_device)(int* device, int index) = library["cuDeviceGet"];
  int (*get_attribute)(int* value, int attribute, int device) = library["cuDeviceGetAttribute"];
  int (*retain_context)(void** context, int device) = library["cuDevicePrimaryCtxRetain"];
  int (*release_context)(int device) = library["cuDevicePrimaryCtxRelease_v2"];
  int (*get_context)(void** context) = library["cuCtxGetCurrent"];
  int (*get_current_device)(int* device) = library["cuCtxGetDevice"];
  int (*set_context)(void* context) = library["cuCtxSetCurrent"];
  int (*push_context)(void* context) = library["cuCtxPushCurrent_v2"];
  int (*pop_context)(void** context) = library["cuCtxPopCurrent_v2"];
  int (*load_module)(void** module, const void* image) = library["cuModuleLoadData"];
  int (*unload_module)(void* module) = library["cuModuleUnload"];
  int (*wait_for_context)() = library["cuCtxSynchronize"];
  int (*get_capture_status)(void* stream, int* status) = library["cuStreamIsCapturing"];
  int (*get_function)(void** function, void* module, const char* name) = library["cuModuleGetFunction"];
  int (*set_attribute)(void* function, int attribute, int value) = library["cuFuncSetAttribute"];
  int (*allocate)(void** memory, size_t bytes, void* stream) = library["cuMemAllocAsync"];
  int (*release)(void* memory, void* stream) = library["cuMemFreeAsync"];
  int (*copy)(void* to, const void* from, size_t bytes, void* stream) = library["cuMemcpyAsync"];
  int (*wait)(void* stream) = library["cuStreamSynchronize"];
  int (*launch)(const LaunchConfig* config, void* function, void** arguments,
                void** extra) = library["cuLaunchKernelEx"];
};

const Driver& driver() {
  static const Driver functions;
  return functions;
}

}  // namespace

void check(int status, const char* action) {
  if (status == 0) return;
  const char* message = nullptr;
  driver().describe(status, &message);
  throw Error(text("CUDA error ", status, " while ", action, ": ", message != nullptr ? message : "unknown error"));
}

Context::Context(int device_index) {
  check(driver().init(0), "starting the driver");
  check(driver().get_device(&device_, device_index), text("opening cuda:", device_index).c_str());
  check(driver().retain_context(&handle_, device_), "opening the device's context");
}

Context::~Context() { driver().release_context(device_); }

std::optional<int> Context::attribute(int which) const {
  int value = 0;
  return driver().get_attribute(&value, which, device_) == 0 ? std::optional(value) : std::nullopt;
}

int Context::architecture() const {
  constexpr int kMajor = 75;
  constexpr int kMinor = 76;
  return 10 * attribute(kMajor).value() + attribute(kMinor).value();
}

void* Context::load(const std::string& image) const {
  const CurrentContext current(*this);
  void* module = nullptr;
  check(driver().load_module(&module, image.c_str()), "loading a kernel");
  return module;
}

void* Context::function(void* module, const Entry& entry) const {
  const CurrentContext current(*this);
  void* function = nullptr;
  check(driver().get_function(&function, module, entry.name.c_str()), "loading a kernel");
  if (const auto bytes = static_cast<int>(entry.dynamic_shared_bytes); bytes > kMaxSharedBytes) {
    check(driver().set_attribute(function, kMaxDynamicSharedBytes, bytes), "asking for shared memory");
  }
  if (entry.shared_percent > 0)
    check(driver().set_attribute(function, kPreferredSharedCarveout, entry.shared_percent), "dividing the cache");
  return function;
}

void Context::unload(void* module) const {
  if (driver().push_context(handle_) != 0) return;
  // A device that has failed says so to whoever uses it next.
  if (driver().wait_for_context() == 0) driver().unload_module(module);
  void* popped = nullptr;
  driver().pop_context(&popped);
}

CurrentContext::CurrentContext(const Context& context) {
  check(driver().push_context(context.handle_), "entering the device's context");
}

CurrentContext::~CurrentContext() {
  void* popped = nullptr;
  driver().pop_context(&popped);
}

void provide_context(int device_index) {
  void* context = nullptr;
  check(driver().get_context(&context), "looking for a context");
  if (context != nullptr) return;
  int device = 0;
  check(driver().get_device(&device, device_index), "opening the device");
  check(driver().retain_context(&context, device), "opening the device's context");
  check(driver().set_context(context), "entering the device's context");
}

int current_device() {
  int device = 0;
  check(driver().get_current_device(&device), "looking for a context");
  return device;
}

int driver_version() {
  int version = 0;
  check(driver().get_version(&version), "querying the driver");
  return version;
}

int device_count() {
  int count = 0;
  check(driver().init(0), "starting the driver");
  check(driver().get_count(&count), "counting the devices");
  return count;
}

std::shared_ptr<void> allocate_on_stream(size_t bytes, void* stream) {
  void* memory = nullptr;
  check(driver().allocate(&memory, bytes, stream), "allocating memory");
  return {memory, [stream](void* own) { driver().release(own, stream); }};
}

void copy_and_wait(void* to, const void* from, size_t bytes, void* stream) {
  check(driver().copy(to, from, bytes, stream), "copying");
  check(driver().wait(stream), "waiting for the stream");
}

bool is_capturing(void* stream) {
  int status = 0;
  // The default stream cannot be captured, and refuses the question while another is.
  if (stream != nullptr) check(driver().get_capture_status(stream, &status), "querying a stream");
  return status != 0;
}

void launch(void* function, const Entry& entry, unsigned blocks, unsigned threads, void** arguments, void* stream,
            bool early) {
  const EarlyStart attribute;
  const auto shared_bytes = static_cast<unsigned>(entry.dynamic_shared_bytes);
  const LaunchConfig config{{blocks, 1, 1}, {threads, 1, 1}, shared_bytes, stream, &attribute, early ? 1U : 0U};
  check(driver().launch(&config, function, arguments, nullptr), "launching a kernel");
}

}  // namespace fusile::gpu
