#pragma once

#include "compile.h"
#include "torch/python.h"

namespace fusile::torch {

/// Plans as `tuner`, a `fusile._tuning.Tuner`, decides. It is called without the GIL, and `tuner` must outlive it.
Planner plan_with(nb::handle tuner, Interruption interruption);

}  // namespace fusile::torch
