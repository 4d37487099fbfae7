#pragma once

#include "frontend/aten/rules.h"

namespace fusile::aten {

/// `convolution_backward` of a depthwise convolution, with each gradient as one sum whose dimensions include the taps.
Values depthwise_backward_by_windows(const Call& call, const op::Dot::Window& window);

}  // namespace fusile::aten
