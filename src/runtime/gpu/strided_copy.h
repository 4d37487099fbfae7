#pragma once

#include <span>

#include "runtime/gpu/kernel.h"

namespace fusile::gpu {

/// Copies a tensor between two layouts on a GPU, with any strides and at any alignment.
class StridedCopy {
 public:
  struct Side {
    void* data;
    std::span<const int64_t> strides;  ///< in elements
  };

  explicit StridedCopy(const Loader& loader);

  /// The tensor has from 1 to 2^40 elements. The device's context must be current.
  void queue(Side to, Side from, std::span<const int64_t> sizes, int64_t element_bytes, void* stream) const;

 private:
  Module module_;
};

}  // namespace fusile::gpu
