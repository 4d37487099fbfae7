#pragma once

#include <memory>
#include <string>

#include <optional>
#include "runtime/gpu/kernel.h"

namespace fusile::gpu {

/// Throws Error unless the CUresult is a success. `action` is such as "loading a kernel".
void check(int status, const char* action);

/// A device's primary context, which is the one that PyTorch uses. Every method may be called on any thread, whatever
/// context is current there. Failures are thrown as Error.
class Context {
 public:
  explicit Context(int device_index);
  ~Context();
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  /// A CUdevice_attribute, if the driver has it for this device.
  std::optional<int> attribute(int which) const;
  /// 90 for sm_90.
  int architecture() const;

  /// The CUmodule for a cubin or PTX.
  void* load(const std::string& image) const;
  /// The CUfunction, ready to be launched with the entry's shared memory.
  void* function(void* module, const Entry& entry) const;
  /// Waits for the device, which may still be running the module. In a child of `fork` it does nothing.
  void unload(void* module) const;

 private:
  friend class CurrentContext;

  int device_ = 0;
  void* handle_ = nullptr;
};

/// Makes a context current on this thread for a scope.
class CurrentContext {
 public:
  explicit CurrentContext(const Context& context);
  ~CurrentContext();
  CurrentContext(const CurrentContext&) = delete;
  CurrentContext& operator=(const CurrentContext&) = delete;
};

/// Makes the device's primary context current for good, unless this thread has a context already.
void provide_context(int device_index);

/// That of this thread's context.
int current_device();

/// Such as 12040 for CUDA 12.4.
int driver_version();
int device_count();

/// Memory that is allocated, and freed, in the order of the stream's work. Its context must be current for both.
std::shared_ptr<void> allocate_on_stream(size_t bytes, void* stream);
/// Between any two kinds of memory, after the stream's earlier work.
void copy_and_wait(void* to, const void* from, size_t bytes, void* stream);

/// Whether what is queued on the stream goes into a CUDA graph.
bool is_capturing(void* stream);

/// Queues a launch and returns. The arguments are copied. The function's context must be current.
void launch(void* function, const Entry& entry, unsigned blocks, unsigned threads, void** arguments, void* stream,
            bool early);

}  // namespace fusile::gpu
