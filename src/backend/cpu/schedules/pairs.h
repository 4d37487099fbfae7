#pragma once

#include <span>

#include "kernel/code/emitter.h"

// Pairs that a pointwise kernel interleaves, as of complex numbers. Vectors along a pair would have two lanes. So they
// run along the axis before it, the body is computed for each half, and a shuffle joins the two:
//
//     re = [a0 a1 a2 a3], im = [b0 b1 b2 b3]    is stored as    [a0 b0 a1 b1 a2 b2 a3 b3]
namespace fusile::cpu {

/// Whether the last of `axes`, which are in memory order, is such a pair's.
bool stores_pairs(const Body& body, std::span<const int> axes);

/// `points` has all axes placed but that one.
void store_pairs(const Body& body, CodeBuilder& code, Emitter& points, int axis, int lanes);

}  // namespace fusile::cpu
