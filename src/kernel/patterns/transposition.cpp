#include "kernel/patterns/transposition.h"

#include <algorithm>
#include <map>

namespace fusile {
namespace {

/// Elements further apart than this hardly share cache lines, whichever way they are walked.
constexpr int64_t kMaxInnerStride = 4;
/// A dimension of this length fills the side of a tile.
constexpr int64_t kTileSide = 64;

/// An access, and the axes along which it is consecutive, innermost first.
struct Run {
  Access access;
  std::vector<int> axes;
};

Run run_of(const Body& body, const Access& access) {
  std::multimap<int64_t, int> by_stride;
  for (int axis = 0; axis < body.axes.size(); ++axis) {
    if (const int64_t stride = hinted_stride(body, access, axis)) by_stride.emplace(stride, axis);
  }
  Run run{access};
  int64_t end = 0;
  for (const auto& [stride, axis] : by_stride) {
    if (run.axes.empty() ? stride > kMaxInnerStride : stride != end) break;
    run.axes.push_back(axis);
    end = stride * body.axes[axis].extent.hint();
  }
  return run;
}

/// The runs that have `axis` at `depth`, and are not broadcast along `other`.
std::vector<Run> led_by(const Body& body, const std::vector<Run>& runs, size_t depth, int axis, int other) {
  std::vector<Run> group;
  for (const Run& run : runs) {
    if (run.axes[depth] == axis && stride_along(body, run.access, other) != 0) group.push_back(run);
  }
  return group;
}

double bytes_of(const std::vector<Run>& runs) {
  double bytes = 0;
  for (const Run& run : runs) bytes += run.access.bytes;
  return bytes;
}

using Groups = std::array<std::vector<Run>, 2>;

std::optional<Groups> heaviest_groups(const Body& body, const std::vector<Run>& runs, size_t depth) {
  std::vector<int> leaders;
  for (const Run& run : runs) {
    if (std::ranges::count(leaders, run.axes[depth]) == 0) leaders.push_back(run.axes[depth]);
  }
  std::optional<Groups> best;
  for (size_t i = 0; i < leaders.size(); ++i) {
    for (size_t j = 0; j < i; ++j) {
      Groups pair{led_by(body, runs, depth, leaders[j], leaders[i]), led_by(body, runs, depth, leaders[i], leaders[j])};
      if (pair[0].empty() || pair[1].empty()) continue;
      if (!best || bytes_of(pair[0]) + bytes_of(pair[1]) > bytes_of((*best)[0]) + bytes_of((*best)[1])) best = pair;
    }
  }
  return best;
}

/// Whether a dimension has no use for another axis, which would cost the other side a division for each row. Where
/// tiles cross shared memory, full and aligned ones are worth that.
bool is_long_enough(const Body& body, const Expr& extent) {
  const int64_t length = extent.hint();
  if (length < kTileSide) return false;
  return body.target->shuffles_lanes || !extent.constant() || length % kTileSide == 0 ||
         (length >= 8 * kTileSide && length % 8 == 0);
}

/// Whether the other side's vectors run on into this side's axes, as whole registers must if it is short, and could not
/// if this side had `next` too. A pixel shuffle's output has such a side.
bool would_break_lines(const Body& body, const Transposition& transposition, int side, int next) {
  constexpr int64_t kShortSide = 16;
  const std::vector<int>& own = transposition.sides[side].axes;
  const auto& [accesses, others] = transposition.sides[1 - side];
  const auto length_of = [&](const std::vector<int>& axes) { return element_count(extents(body, axes)).hint(); };
  return body.target->shuffles_lanes && length_of(others) < std::min(kShortSide, length_of(own)) &&
         is_linear(body, accesses[0], std::array{own.back(), others.front()}) &&
         !is_linear(body, accesses[0], std::array{next, own.front()});
}

/// The sides take axes from their runs in turn, the shorter first, until each meets one that the other has.
Transposition share_out_axes(const Body& body, const Groups& groups, std::vector<int> common) {
  Transposition result{.common = std::move(common), .rest = memory_order(body)};
  for (const int axis : result.common) std::erase(result.rest, axis);
  const auto extent_of = [&](int side) { return element_count(extents(body, result.sides[side].axes)); };
  const auto grow = [&](int side) {
    std::vector<int>& axes = result.sides[side].axes;
    const std::vector<int>& run = groups[side][0].axes;
    const size_t taken = result.common.size() + axes.size();
    if (taken == run.size() || std::ranges::count(result.rest, run[taken]) == 0) return false;
    if (!axes.empty() && is_long_enough(body, extent_of(side)) &&
        mergeable_suffix(body, std::array{run[taken], axes[0]}) < 2) {
      return false;
    }
    if (!axes.empty() && would_break_lines(body, result, side, run[taken])) return false;
    axes.insert(axes.begin(), run[taken]);
    std::erase(result.rest, run[taken]);
    return true;
  };
  for (const int side : {0, 1}) {
    grow(side);
    for (const Run& run : groups[side]) result.sides[side].accesses.push_back(run.access);
  }
  for (bool grew = true; grew;) {
    const int shorter = extent_of(0).hint() <= extent_of(1).hint() ? 0 : 1;
    grew = grow(shorter) || grow(1 - shorter);
  }
  return result;
}

}  // namespace

std::optional<Transposition> find_transposition(const Body& body) {
  if (body.axes.size() < 2 || !body.is_pointwise()) return {};
  std::vector<Run> runs;
  for (const Access& access : accesses(body)) runs.push_back(run_of(body, access));
  std::ranges::stable_sort(runs, std::greater(), [](const Run& run) { return run.access.bytes; });

  std::vector<int> common;
  while (true) {
    const size_t depth = common.size();
    std::erase_if(runs, [&](const Run& run) { return run.axes.size() == depth; });
    if (runs.empty()) return {};
    if (const auto groups = heaviest_groups(body, runs, depth)) return share_out_axes(body, *groups, common);
    common.insert(common.begin(), runs[0].axes[depth]);
    std::erase_if(runs, [&](const Run& run) { return run.axes[depth] != common[0]; });
  }
}

bool rows_are_aligned(const Body& body, const Transposition& transposition, int side, int bytes) {
  const Access& heaviest = transposition.sides[side].accesses[0];
  const auto is_aligned = [&](int axis) {
    return hinted_stride(body, heaviest, axis) * byte_size(body.buffers[heaviest.buffer].dtype) % bytes == 0;
  };
  return std::ranges::all_of(transposition.sides[1 - side].axes, is_aligned) &&
         std::ranges::all_of(transposition.rest, is_aligned);
}

}  // namespace fusile
