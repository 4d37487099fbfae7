#pragma once

#include "runtime/host.h"

namespace fusile {

/// A host for the CPU that needs only the standard library.
class PlainHost : public Host {
 public:
  explicit PlainHost(int threads = 1) : threads_(threads) {}

  Handle allocate(Device device, const Geometry& geometry) override;
  Handle wrap(void* data, const Geometry& geometry) override;
  Handle view(const Handle& tensor, const Geometry& geometry, int64_t byte_offset) override;
  Handle share(const Handle& value, DType dtype) override;
  Geometry geometry(const Handle& tensor) override;
  void* data(const Handle& tensor, bool for_writing) override;
  void copy(const Handle& to, const Handle& from) override;

  int thread_count() override { return threads_; }
  void parallel_for(int64_t count, const std::function<void(int64_t, int64_t)>& work) override;
  void* stream(Device device) override;

 protected:
  /// Aligned to 64 bytes.
  virtual std::shared_ptr<void> allocate_bytes(Device device, int64_t bytes);

 private:
  int threads_;
};

}  // namespace fusile
