#include "kernel/patterns/stencil.h"

#include <algorithm>
#include <cmath>

#include "kernel/patterns/gemm.h"

namespace fusile {
namespace {

/// Loads that are further apart than so many steps along every axis have nothing to do with each other.
constexpr double kMaxReach = 8;

bool is_short_axis(const Body& body, int axis) {
  const std::optional<int64_t> extent = body.axes[axis].extent.constant();
  return extent && *extent > 0 && *extent <= kMaxTapsInLine;
}

std::vector<Access> loads_of(const Body& body) {
  std::vector<Access> loads = accesses(body);
  std::erase_if(loads, [](const Access& access) { return access.is_store; });
  return loads;
}

/// The steps of the tap that make one step along one of `others`, at the fewest. Infinite if the two do not interleave.
double steps_of_tap(const Body& body, const Access& load, int tap, AxisSet others) {
  const double step = mean_stride(body, load, tap);
  double fewest = HUGE_VAL;
  for (const int axis : listed(load.axes & others)) {
    const double stride = mean_stride(body, load, axis);
    if (step > 0 && stride > 0 && step < stride * static_cast<double>(body.axes[axis].extent.hint()))
      fewest = std::min(fewest, stride / step);
  }
  return fewest;
}

bool have_crossing_layouts(const Body& body, std::span<const Access> loads) {
  constexpr int64_t kMinSide = 16;
  const auto runs_along = [&](AxisSet axes) {
    return std::ranges::any_of(loads, [&](const Access& load) {
      const auto is_consecutive = [&](int axis) {
        return hinted_stride(body, load, axis) == 1 && body.axes[axis].extent.hint() >= kMinSide;
      };
      return load.bytes >= point_count(body, ~AxisSet{0}) &&
             std::ranges::any_of(listed(load.axes & axes), is_consecutive);
    });
  };
  return runs_along(body.reduced_axes()) && runs_along(~body.reduced_axes());
}

/// Whether the results of short rows lie otherwise than the rows do.
bool transposes_rows(const Body& body, const Access& load) {
  constexpr double kMaxRow = 8;
  constexpr int64_t kMinSide = 8;
  const AxisSet kept = ~body.reduced_axes();
  const auto consecutive_axis = [&](const Access& access) {
    const std::vector<int> axes = listed(access.axes & kept);
    const auto found = std::ranges::find_if(axes, [&](int axis) {
      return hinted_stride(body, access, axis) == 1 && body.axes[axis].extent.hint() >= kMinSide;
    });
    return found == axes.end() ? std::nullopt : std::optional(*found);
  };
  const std::optional<int> read = consecutive_axis(load);
  const std::optional<int> written = consecutive_axis(accesses(body).back());
  return point_count(body, body.reduced_axes()) <= kMaxRow && load.bytes >= point_count(body, ~AxisSet{0}) && read &&
         written && read != written;
}

/// Nothing unless the reduced axes are all short.
std::optional<Window> find_reduced_window(const Body& body, std::span<const Access> loads) {
  const AxisSet reduced = body.reduced_axes();
  const auto is_short = [&](int axis) { return is_short_axis(body, axis); };
  if (!std::ranges::all_of(listed(reduced), is_short) || point_count(body, reduced) > kMaxTaps) return {};
  const Access& largest = *std::ranges::max_element(loads, {}, &Access::bytes);
  Window window{by_stride(body, largest, reduced), false,
                have_crossing_layouts(body, loads) || transposes_rows(body, largest)};
  for (const Access& load : loads) {
    for (const int tap : window.taps)
      window.overlaps |= steps_of_tap(body, load, tap, ~reduced) < static_cast<double>(body.axes[tap].extent.hint());
  }
  return window;
}

/// Such sums are made in one pass, by many threads.
std::optional<Window> find_kept_window(const Body& body, std::span<const Access> loads) {
  const AxisSet reduced = body.reduced_axes();
  if (std::ranges::any_of(body.terms, [](const Term& term) { return term.stage > 1; }) ||
      std::ranges::any_of(body.stores, [&](const Body::Store& store) { return (store.axes & reduced) != 0; }))
    return {};
  // An axis of a few channels may lie just as taps do that fill their stride, so those are the second choice.
  for (const bool overlaps : {true, false}) {
    for (const Access& load : loads) {
      std::vector<int> taps = by_stride(body, load, load.axes & ~reduced);
      std::erase_if(taps, [&](int axis) {
        const auto extent = static_cast<double>(body.axes[axis].extent.hint());
        const double steps = is_short_axis(body, axis) ? steps_of_tap(body, load, axis, reduced) : HUGE_VAL;
        return overlaps ? steps >= extent : steps > extent;
      });
      while (point_count(body, set_of(taps)) > (overlaps ? kMaxTaps : kMaxTapsInLine)) taps.erase(taps.begin());
      if (!taps.empty()) return Window{taps, overlaps};
    }
  }
  return have_crossing_layouts(body, loads) ? std::optional(Window{{}, false, true}) : std::nullopt;
}

std::optional<Window> find_spelled_window(const Body& body, std::span<const Access> loads) {
  const std::vector<int64_t> point = inner_point(body);
  std::optional<Window> window;
  for (auto load = loads.begin(); load != loads.end(); ++load) {
    const auto first = std::find_if(loads.begin(), load, [&](const Access& other) {
      return other.buffer == load->buffer && other.axes == load->axes && other.offset != load->offset;
    });
    if (first == load) continue;
    const auto distance =
        static_cast<double>(std::abs(offset_at(load->offset, point) - offset_at(first->offset, point)));
    for (const int axis : listed(load->axes)) {
      const double stride = mean_stride(body, *load, axis);
      const auto extent = static_cast<double>(body.axes[axis].extent.hint());
      const double steps = distance / std::max(stride, 0.125);
      if (steps == std::floor(steps) && steps <= std::min(kMaxReach, extent - 1)) return Window{{}, true};
      if (distance < stride && stride <= kMaxReach) window = Window{{}, false};
    }
  }
  return window;
}

}  // namespace

int64_t offset_at(const Expr& offset, std::span<const int64_t> point) {
  if (!offset.mentions(Role::Axis)) return offset.hint();
  if (offset.kind() == Expr::Kind::Variable) return point[offset.id()];
  int64_t result = offset_at(offset.operands()[0], point);
  for (const Expr& operand : offset.operands().subspan(1)) {
    const int64_t value = offset_at(operand, point);
    const int64_t divisor = std::max<int64_t>(value, 1);
    const auto remainder = [&] { return (result % divisor + divisor) % divisor; };
    // clang-format off
    switch (offset.kind()) {
      case Expr::Kind::Sum: result += value; break;
      case Expr::Kind::Product: result *= value; break;
      case Expr::Kind::FloorDiv: result = (result - remainder()) / divisor; break;
      case Expr::Kind::Mod: result = remainder(); break;
      case Expr::Kind::Min: result = std::min(result, value); break;
      default: result = std::max(result, value);
    }
    // clang-format on
  }
  return result;
}

std::vector<int64_t> inner_point(const Body& body) {
  constexpr int64_t kMargin = 8;
  std::vector<int64_t> point;
  for (const Body::Axis& axis : body.axes) point.push_back(axis.extent.hint() > kMaxTapsInLine ? kMargin : 0);
  return point;
}

double mean_stride(const Body& body, const Access& access, int axis) {
  constexpr int64_t kWholePeriods = 12;
  std::vector<int64_t> point = inner_point(body);
  const int64_t start = offset_at(access.offset, point);
  const int64_t extent = body.axes[axis].extent.hint();
  const int64_t steps = extent > kWholePeriods ? kWholePeriods : std::max<int64_t>((extent - 1) / 2 * 2, 1);
  point[axis] += steps;
  return static_cast<double>(std::abs(offset_at(access.offset, point) - start)) / static_cast<double>(steps);
}

std::optional<Window> find_window(const Body& body) {
  const auto is_looked_up = [](const Term& term) { return term.as<term::CheckedIndex>() != nullptr; };
  if (body.is_ordered() || body.totals_columns() || body.nested_axes() != 0 || body.points().hint() == 0 ||
      std::ranges::any_of(body.terms, is_looked_up))
    return {};
  if (has_dot(body)) {
    const std::optional<Gemm> gemm = find_gemm(body);
    if (!gemm || gemm->reuses_both()) return {};
  }
  const std::vector<Access> loads = loads_of(body);
  if (loads.empty()) return {};
  if (body.reduced_axes() == 0) return body.has_reduction() ? std::nullopt : find_spelled_window(body, loads);
  const std::optional<Window> window = find_reduced_window(body, loads);
  return window ? window : find_kept_window(body, loads);
}

void simplify_padding(Body& body) {
  const auto is_zero = [&](TermId id) {
    const auto* constant = body.terms[id].as<term::Constant>();
    return constant != nullptr && to_bits(constant->value, body.terms[id].dtype) == 0;
  };
  std::vector<TermId> padded(body.terms.size(), kNoTerm);
  for (TermId id = 0; id < body.terms.size(); ++id) {
    Term& term = body.terms[id];
    if (term.as<term::Load>() != nullptr && term.guard != kNoTerm) padded[id] = id;
    if (!term.applies(ScalarOp::Select) || body.terms[term.operands[0]].as<term::NonNegative>() == nullptr) continue;
    for (const int side : {1, 2}) {
      const TermId load = padded[term.operands[side]];
      if (load == kNoTerm || !is_zero(term.operands[3 - side])) continue;
      term.operands = {body.terms[load].guard, load, term.operands[3 - side]};
      padded[id] = load;
      break;
    }
  }
}

}  // namespace fusile
