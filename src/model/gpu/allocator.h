#pragma once

#include <atomic>
#include <optional>

#include "runtime/gpu/memory.h"

namespace fusile::model {

/// The stream of a call.
struct CallStream {
  void* handle;
  uint64_t id;
};

/// A session's memory on its GPU. A block may be dropped at any time and on any thread, even by a garbage collector
/// during a capture, or after its stream is gone. So it is only freed by a later call, on that call's stream. Only the
/// last block of a session that has ended waits for the device.
class Allocator {
 public:
  struct Block {
    void* data;
    int64_t bytes;
    /// The id of the stream that the caller may use it on. None if only the session's calls do, which are in order.
    std::optional<uint64_t> stream;
    /// Whether the caller has taken it to a second stream.
    std::atomic<bool> has_left_stream = false;
  };

  Allocator(const std::shared_ptr<const gpu::Context>& context, int device_index);

  /// For the session's own use.
  std::shared_ptr<Block> allocate(int64_t bytes, const CallStream& stream);
  std::shared_ptr<Block> allocate_result(int64_t bytes, const CallStream& stream);
  /// Frees what has been dropped. The stream must follow all earlier calls of the session.
  void collect(const CallStream& stream);
  /// Waits for the device, and gives the driver back all that has been dropped.
  void release_all();

 private:
  struct Heap;
  std::shared_ptr<Heap> heap_;
};

}  // namespace fusile::model
