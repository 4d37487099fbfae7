#pragma once

#include <mutex>

#include "fusile/model.h"
#include "runtime/gpu/driver.h"
#include "runtime/gpu/strided_copy.h"
#include "runtime/program.h"

namespace fusile::model {

/// The GPU that a package is loaded on. It may be used from many threads at once.
class GpuDevice {
 public:
  explicit GpuDevice(int index);

  Device device() const { return {Device::Kind::Cuda, index_}; }
  const std::shared_ptr<const gpu::Context>& context() const { return context_; }
  /// Such as "sm_90".
  std::string target() const;

  /// For a host that plans all its memory. Its kernels are unloaded with it.
  Program load(std::string_view program) const;
  /// Copies them into one block, and gives their addresses there. One that is empty gets some address too.
  std::pair<std::shared_ptr<void>, std::vector<const void*>> upload(std::span<const std::string_view> weights) const;
  /// Runs a program on weights, and waits for its results.
  std::vector<Handle> run_once(std::string_view program, std::vector<Handle> operands) const;
  const gpu::StridedCopy& strided_copy() const;

 private:
  Program read(std::string_view program) const;
  gpu::Module load_module(const std::string& code, const std::vector<gpu::Entry>& entries) const;

  int index_;
  std::shared_ptr<const gpu::Context> context_;
  mutable std::mutex copy_mutex_;
  mutable std::optional<gpu::StridedCopy> strided_copy_;
};

/// As `fusile::copy_to`.
Array copied_to(Device device, const Array& array, void* stream);

}  // namespace fusile::model
