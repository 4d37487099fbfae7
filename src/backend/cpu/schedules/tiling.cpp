#include "backend/cpu/schedules/tiling.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "backend/cpu/schedules/choose.h"

namespace fusile::cpu {

namespace {

struct Part {
  Expr first;
  Expr length;
};

/// Part `number` of [0, total), when each part but the last has `size` elements.
Part part_of(const Expr& total, const Expr& size, const Expr& number) {
  const Expr first = number * size;
  return {first, min(size, total - first)};
}

}  // namespace

Tiling::Tiling(const Body& body, std::span<const int> axes, const Tile& tile) : body_(body), tile_(tile) {
  const auto inner = axes.end() - std::min<int64_t>(tile.inner_axes, std::ssize(axes));
  const auto row = inner == axes.begin() ? inner : inner - 1;
  plane_axes_.assign(axes.begin(), row);
  row_axis_.assign(row, inner);
  inner_axes_.assign(inner, axes.end());
  planes_ = element_count(extents(body, plane_axes_));
  height_ = element_count(extents(body, row_axis_));
  width_ = element_count(extents(body, inner_axes_));
  grid_ = {planes_, ceil_div(height_, tile.rows), ceil_div(width_, tile.columns)};
  lanes_ = width_ == 1 ? 1 : static_cast<int>(tile.lanes);
}

void Tiling::for_each_segment(CodeBuilder& code, const Emitter& outside, const Expr& tile,
                              const std::function<void(Segment&)>& visit) const {
  const Shape place = unflatten_index(tile, grid_);
  const Part rows = part_of(height_, tile_.rows, place[1]);
  const Part columns = part_of(width_, tile_.columns, place[2]);
  Emitter plane = outside.at(plane_axes_, place[0]);
  plane.hoist();
  const auto visit_row = [&](const Expr& step) {
    const Expr row = rows.first + step;
    Segment segment{plane.at(row_axis_, row), place[0] * height_ + row, columns.first, columns.length,
                    std::gcd(known_divisor(width_), tile_.columns)};
    segment.emitter.hoist();
    visit(segment);
  };
  code.loop(0, rows.length, visit_row, 1, min(height_, tile_.rows));
}

Points Tiling::points_at(CodeBuilder& code, const Segment& segment, const Expr& vector, int unrolled,
                         bool masked) const {
  const Expr step = vector * lanes_ + CodeBuilder::lane(lanes_);
  const Reg mask = masked ? code.less(step, segment.length) : kNoReg;
  return {segment.emitter.at(inner_axes_, segment.first + step, mask), segment.first + step, unrolled};
}

void Tiling::sweep(CodeBuilder& code, const Segment& segment, int unroll,
                   const std::function<void(Points&)>& visit) const {
  const Expr longest = min(width_, tile_.columns);
  const int trip_points = lanes_ * unroll;
  const Expr trips = floor_div(segment.length, trip_points);
  const auto visit_trip = [&](const Expr& trip) {
    for (int unrolled = 0; unrolled < unroll; ++unrolled) {
      Points points = points_at(code, segment, trip * unroll + unrolled, unrolled, false);
      visit(points);
    }
  };
  code.loop(0, trips, visit_trip, 1, floor_div(longest, trip_points));

  if (segment.divisor % trip_points == 0) return;
  const auto visit_rest = [&](const Expr& vector) {
    Points points = points_at(code, segment, vector, 0, segment.divisor % lanes_ != 0);
    visit(points);
  };
  code.loop(trips * unroll, ceil_div(segment.length, lanes_), visit_rest, 1, ceil_div(longest, lanes_));
}

void Tiling::sweep_aligned(CodeBuilder& code, Segment segment, const Expr& offset, int unroll,
                           const std::function<void(Points&)>& visit) const {
  const Expr start = segment.emitter.at(inner_axes_, segment.first).locate(offset);
  if (known_divisor(start) % lanes_ == 0) return sweep(code, segment, unroll, visit);
  // With the quotient behind a name, `start` cancels out of the offset, which is then plainly a multiple of the lanes.
  constexpr int64_t kAnyOffset = int64_t{1} << 48;
  const Expr lead = code.name(code.index(ceil_div(start, lanes_)), kAnyOffset) * lanes_ - start;
  const Expr length = segment.length;
  segment.length = min(lead, length);
  Points head = points_at(code, segment, 0, 0, true);
  visit(head);

  segment.first += lead;
  segment.length = code.name(code.index(length - segment.length), min(width_, tile_.columns) + 1);
  segment.divisor = 1;
  sweep(code, segment, unroll, visit);
}

bool Tiling::is_consecutive(const Access& access) const {
  return !inner_axes_.empty() && stride_along(body_, access, inner_axes_.back()) == 1;
}

void Tiling::prefetch(CodeBuilder& code, Emitter points, int64_t ahead) const {
  for (const Access& access : accesses(body_)) {
    const bool is_streamed = !access.is_store && std::popcount(access.axes) == body_.axes.size();
    if (!(is_streamed || is_large_load(body_, access)) || access.offset.mentions(Role::Data) || !is_consecutive(access))
      continue;
    const int per_cache_line = kCacheLineBytes / byte_size(body_.buffers[access.buffer].dtype);
    for (int lane = 0; lane < lanes_; lane += per_cache_line) {
      const Expr offset = substitute(points.locate(access.offset), Role::Lane, Shape{lane}) + ahead;
      code.append({ins::Prefetch{access.buffer}, {}, {code.index(offset)}});
    }
  }
}

void Tiling::prefetch_below(CodeBuilder& code, Emitter& points) const {
  for (const Access& access : accesses(body_)) {
    if (row_axis_.empty() || !is_consecutive(access)) continue;
    prefetch_along(body_, code, points, access, row_axis_[0], access.is_store ? 1 : tile_.rows);
  }
}

void prefetch_along(const Body& body, CodeBuilder& code, Emitter& points, const Access& access, int axis,
                    int64_t steps) {
  const std::optional<Expr> stride = stride_along(body, access, axis);
  if (!stride || *stride == 0 || stride->mentions(Role::Axis) || access.offset.mentions(Role::Data)) return;
  const Expr offset = substitute(points.locate(access.offset), Role::Lane, Shape{0});
  code.append({ins::Prefetch{access.buffer}, {}, {code.index(offset + *stride * steps)}});
}

}  // namespace fusile::cpu
