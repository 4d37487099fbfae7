#pragma once

#include <array>
#include <optional>
#include <vector>

#include "kernel/patterns/accesses.h"

namespace fusile {

/// The two heaviest groups of accesses that disagree about which axis is innermost, and the body's axes as four
/// virtual dimensions. Each dimension is some axes, outermost first, walked as one. From NCHW to NHWC:
///
///     sides[0].axes = (h, w)   sides[1].axes = (c)   common = ()   rest = (n)
///
/// and from [a, b, 3] to [b, a, 3]:
///
///     sides[0].axes = (b)      sides[1].axes = (a)   common = (3)  rest = ()
///
/// An access that is in neither group is made wherever its value is needed.
struct Transposition {
  struct Side {
    std::vector<Access> accesses;  ///< the heaviest first
    std::vector<int> axes;         ///< along which that one is consecutive, just outside `common`
  };
  std::array<Side, 2> sides;
  std::vector<int> common;  ///< innermost on both sides
  std::vector<int> rest;
};

/// Nothing if all accesses agree, or if the body has a loop order of its own.
std::optional<Transposition> find_transposition(const Body& body);

/// Whether each row of a side's heaviest access starts at a multiple of so many bytes, if the first one does.
bool rows_are_aligned(const Body& body, const Transposition& transposition, int side, int bytes);

}  // namespace fusile
