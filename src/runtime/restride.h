#pragma once

#include "runtime/host.h"

namespace fusile {

/// Whether two geometries of equal sizes address their elements alike.
bool same_addresses(const Geometry& left, const Geometry& right);

/// A copy of the tensor with the dtype and the strides of `wanted`, whose sizes it has.
Handle restrided(Host& host, const Handle& tensor, Device device, const Geometry& wanted);

}  // namespace fusile
