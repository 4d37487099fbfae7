#pragma once

#include <functional>
#include <memory>

#include "runtime/gpu/driver.h"

// The order of work on a GPU. Unless a function takes a Context, the device's must be current.

namespace fusile::gpu {

/// Unlike a handle, it is never that of another stream, on any thread.
uint64_t stream_id(void* stream);

/// Returns once all work on the device is done. It keeps clear of the making of a Recording, which it would break.
void wait_for_device();
void unload_after_waiting(void* module);

/// The end of the work that a stream has been given so far. It may be dropped on any thread.
class Event {
 public:
  Event(std::shared_ptr<const Context> context, void* stream);

  bool has_passed() const;
  /// What the stream is given from now on starts after the event.
  void hold_back(void* stream) const;

 private:
  std::shared_ptr<void> handle_;
};

/// Work that is launched as a whole, with the addresses that it was recorded with: a CUDA graph.
class Recording {
 public:
  /// `queue` gives the work to a stream, on which nothing runs.
  Recording(std::shared_ptr<const Context> context, const std::function<void(void* stream)>& queue);

  void launch(void* stream) const;

 private:
  std::shared_ptr<void> handle_;
};

/// Owns one of the driver's objects. It is released with its context current, unless the driver can no longer be used,
/// as at exit or in a child of `fork`.
std::shared_ptr<void> owned(std::shared_ptr<const Context> context, void* object, std::function<void(void*)> release);

}  // namespace fusile::gpu
