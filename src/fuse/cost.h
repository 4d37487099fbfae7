#pragma once

#include "kernel/body/body.h"

namespace fusile {

/// What a kernel moves, if it touches no element twice.
double distinct_bytes(const Body& body);

/// What the cost model sees of a kernel.
struct Features {
  double bytes;            ///< `distinct_bytes`
  double scattered_bytes;  ///< those for which neighbouring lanes do not touch neighbouring elements
  double distant_bytes;    ///< those of them for which each lane touches a cache line of its own
  double work;             ///< in additions
};
Features features_of(const Body& body);

/// The cost model: how long one call of the body's kernel is expected to take.
double estimate_seconds(const Body& body);

}  // namespace fusile
