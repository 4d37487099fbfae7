#pragma once

#include "graph/graph.h"

namespace fusile {

using StorageId = int;

/// A block of memory, or an opaque object.
struct Storage {
  enum class Kind : uint8_t {
    Input,      ///< the argument at `position`; offsets count from its first element
    Result,     ///< made by a library call; offsets count from its first element
    Allocated,  ///< the program allocates it for kernels to write
  };
  Kind kind = Kind::Allocated;
  DType dtype = DType::Opaque;
  Device device;
  Expr elements;
  int position = -1;
  /// Of an Allocated one: the position of a dead input whose memory it may take over.
  int donor = -1;

  int64_t hinted_bytes() const { return elements.hint() * byte_size(dtype); }
};

/// A tensor within a storage. The layout is in elements of `dtype`, which need not be the storage's.
struct Place {
  StorageId storage = -1;
  DType dtype = DType::Opaque;
  Shape sizes;
  Strided layout;
};

}  // namespace fusile
