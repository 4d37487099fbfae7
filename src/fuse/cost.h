#pragma once

#include "kernel/body.h"
#include "kernel/target.h"

namespace fusile {

/// The cost model: how long one call of the body's kernel is expected to take.
double estimate_seconds(const Body& body, const Machine& machine);

}  // namespace fusile
