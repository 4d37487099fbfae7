#pragma once

#include <functional>

#include "frontend/aten/call.h"

namespace fusile::aten {

/// An argument of pooling has one number for each axis, or one for all.
inline Expr along_axis(const Shape& numbers, int axis) { return numbers.size() == 1 ? numbers[0] : numbers.at(axis); }

Expr longest_adaptive_window(const Expr& size, const Expr& windows);

/// `total / count`, for a result of the call's dtype.
Value over_count(const Call& call, Value total, const Expr& count);

/// Combines `term` over every tap of a `window`. A small window is unrolled, and a large one is a reduction, whose taps
/// are extra dimensions after the result's. `term` is given the tap, and the sizes that its value must have.
Value over_taps(const Call& call, const Shape& result_sizes, const Shape& window, ScalarOp combine,
                const std::function<Value(const Shape& tap, const Shape& sizes)>& term);

}  // namespace fusile::aten
