#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime/kernel.h"
#include "runtime/pool.h"

namespace fusile {

/// One reference to a tensor of the host's, or to an opaque object.
class Handle {
 public:
  Handle() = default;
  Handle(void* object, void (*release)(void*)) : object_(object, Release{release}) {}

  void* get() const { return object_.get(); }
  explicit operator bool() const { return object_ != nullptr; }

 private:
  struct Release {
    void (*function)(void*);
    void operator()(void* object) const { function(object); }
  };
  std::unique_ptr<void, Release> object_;
};

/// The shape of a tensor. It borrows its numbers.
struct Geometry {
  DType dtype;
  std::span<const int64_t> sizes;
  std::span<const int64_t> strides;
};

/// The process that a program is a guest in: its tensors, threads and streams. A host serves one call at a time, so
/// each calling thread has its own.
class Host : public Launcher {
 public:
  /// A tensor with a storage of its own that just holds it.
  virtual Handle allocate(Device device, const Geometry& geometry) = 0;
  /// A tensor over CPU memory that it does not own.
  virtual Handle wrap(void* data, const Geometry& geometry) = 0;
  /// A tensor that shares the storage of `tensor`, and starts `byte_offset` after its first element.
  virtual Handle view(const Handle& tensor, const Geometry& geometry, int64_t byte_offset) = 0;
  /// Another reference to the same tensor or, if `dtype` is Opaque, object.
  virtual Handle share(const Handle& value, DType dtype) = 0;
  /// Valid as long as the tensor is.
  virtual Geometry geometry(const Handle& tensor) = 0;
  /// The address of the first element.
  virtual void* data(const Handle& tensor, bool for_writing) = 0;
  /// The tensors have equal sizes and dtypes.
  virtual void copy(const Handle& to, const Handle& from) = 0;

  /// Whether the CPU's temporaries must come from `allocate`, and not from Fusile's own pool.
  virtual bool lends_cpu_memory() const { return false; }
  /// Where a Pooled storage lies, if the host has planned that.
  virtual void* planned_memory(int /*storage*/) { return nullptr; }
  /// Whether it has seen to it that no input which is written overlaps another.
  virtual bool has_ruled_out_overlap() const { return false; }
  /// The step lasts as long as the handle. `name` is for profilers, and empty for a call that they see by themselves.
  virtual Handle begin_step(size_t /*number*/, const std::string& /*name*/) { return {}; }
  /// Shows what a step has left in one of the signature's probes.
  virtual void inspect(size_t /*step*/, int /*probe*/, const Handle& /*tensor*/) {}

  /// Returns once the work that was queued on the device is done.
  void wait_for(Device device);
  void* scratch(Device device, int64_t bytes) final;
  /// Ends the step that asked for scratch memory.
  void release_scratch();

 private:
  std::vector<PooledBlock> cpu_scratch_;
  std::vector<Handle> allocated_scratch_;
};

/// An operator that the host runs. It may run on many threads at once.
class LibraryCall {
 public:
  struct Traits {
    int result_count = 1;
    /// It is handed its one result, and writes into it.
    bool fills_result = false;
    /// It may hold on to an operand after it returns, so none may lie in memory that the program reuses.
    bool keeps_operands = false;
    /// Its name in a profile, unless it reports to the profiler by itself.
    std::string event = {};
  };

  virtual ~LibraryCall() = default;
  virtual Traits traits() const = 0;
  /// Sets `results`, by position, and the entries of `sizes` that the call binds.
  virtual void run(Host& host, std::span<const Handle> operands, std::span<Handle> results,
                   std::span<int64_t> sizes) const = 0;
};

}  // namespace fusile
