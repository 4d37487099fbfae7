#pragma once

#include <optional>

#include "kernel/body/body.h"

// The same body over other axes. Each function visits the same points, and keeps kept axes apart from reduced ones.
namespace fusile {

/// `variable == outer * inner_extent + inner`.
struct Split {
  Expr variable;
  Expr inner_extent;
};
/// A split that moves an axis's high part out of some division in `expr`.
std::optional<Split> find_split(const Expr& expr);

/// With its axes in memory order, and as few of them as need no further division.
Body coalesce_axes(const Body& body);

/// With axes that suit its heaviest access. Those of the output do not if a reshape lies between it and a transpose.
Body regroup_axes(const Body& body);

}  // namespace fusile
