#pragma once

#include "compile.h"
#include "frontend/torch/python.h"

namespace fusile::torch {

/// Plans as `tuner`, a `fusile._autotune.tuner.Tuner`, decides. It is called without the GIL, and `tuner` must outlive
/// it.
Planner plan_with(nb::handle tuner, Interruption interruption);

}  // namespace fusile::torch
