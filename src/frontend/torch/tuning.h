#pragma once

#include "autotune/products.h"
#include "compile.h"
#include "frontend/torch/python.h"

namespace fusile::torch {

/// Plans as `tuner`, a `fusile._tuning.Tuner`, decides. It is called without the GIL, and `tuner` must outlive it.
Planner plan_with(nb::handle tuner, std::vector<autotune::RivalProducts> products, Interruption interruption);

}  // namespace fusile::torch
