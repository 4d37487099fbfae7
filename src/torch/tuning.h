#pragma once

#include "compile.h"
#include "torch/python.h"
#include "tune/products.h"

namespace fusile::torch {

/// Plans as `tuner`, a `fusile._tuning.Tuner`, decides. It is called without the GIL, and `tuner` must outlive it.
Planner plan_with(nb::handle tuner, std::vector<tune::RivalProducts> products, Interruption interruption);

}  // namespace fusile::torch
