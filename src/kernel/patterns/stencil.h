#pragma once

#include <optional>
#include <vector>

#include "kernel/patterns/accesses.h"

namespace fusile {

/// A window has at most so many points, and at most so many along one axis.
constexpr int64_t kMaxTaps = 128;
constexpr int64_t kMaxTapsInLine = 32;

/// Whether neighbouring points of a thread share what they load and compute, as they can if each lane has a register.
inline bool shares_windows(const TargetInfo& target) { return !target.shuffles_lanes; }

/// A body whose neighbouring points load the same elements, or neighbouring ones. Its *taps* are the short axes of the
/// window:
///
///     max(x[y, x], x[y, x + 1], ...)                no taps: the window is spelled out in the terms
///     sum over k of x[c, l + k] * w[c, k]           the reduced k
///     sum over l of x[c, l + k] * g[c, l]           the kept k, in the gradient of those filters
///     sum over j of x[i, j] * y[j, i]               no taps, but the loads cross
struct Window {
  std::vector<int> taps;  ///< outermost first
  /// Whether an element is loaded for several points of the other axes.
  bool overlaps;
  /// Whether large tensors of a reduction are consecutive along different axes.
  bool crosses = false;
};

/// Nothing if the body has no window, or has an index that comes from memory.
std::optional<Window> find_window(const Body& body);

/// The value of an access's offset at one point, given by axis, if each size has its hint.
int64_t offset_at(const Expr& offset, std::span<const int64_t> point);

/// A point far enough from the edges that no index is clamped there, and whose position any vector's length divides.
std::vector<int64_t> inner_point(const Body& body);

/// As `typical_stride`, but also where an index is divided, as in the gradient of a convolution with a stride.
double mean_stride(const Body& body, const Access& access, int axis);

/// A pad is a choice at each of its edges, and the guard of the load within is true just where all of them choose it.
/// This makes each such choice one between that load and zero, by that guard.
void simplify_padding(Body& body);

}  // namespace fusile
