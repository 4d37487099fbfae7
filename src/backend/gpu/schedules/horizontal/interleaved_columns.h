#pragma once

#include "backend/gpu/launch.h"
#include "kernel/target.h"

namespace fusile::gpu {

/// A member of a bundle in which a thread owns one vector of the output's columns, and walks down some rows. However
/// narrow the members are, neighbouring threads then write neighbouring elements.
struct InterleavedColumns {
  int lanes;  ///< a power of two that divides the number of columns
  int unroll;
  int trips;  ///< of `unroll` rows each
};

/// The code's Block coordinate is the band of rows, of which there are `Launch::blocks`, and its Thread coordinate the
/// vector within a row.
Launch lower(const Body& body, const Assumptions& assumptions, const InterleavedColumns& how);

}  // namespace fusile::gpu
