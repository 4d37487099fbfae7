// Pooling. A small window is unrolled into shifted views, which makes a pointwise kernel. A large one is a reduction.
// Large windows that overlap are pooled along one dimension at a time: 13 + 13 taps for each result, and not 13 * 13.

#include "frontend/aten/ops/pooling.h"

#include <cmath>
#include <numeric>

#include "frontend/aten/rules.h"

namespace fusile::aten {
namespace {

constexpr int64_t kMaxUnrolledTaps = 32;
/// A GPU's schedule unrolls a short reduction too, and then what comes before it is not computed at many indices.
constexpr int64_t kMaxUnrolledTapsOnGpu = 9;

/// The windows along one dimension. `start` and `end` depend on the result's index, and may lie in the padding.
struct Axis {
  int dim;
  Expr start;
  Expr end;
  Expr taps;  ///< of the longest window
  Expr dilation = 1;
  Expr padding = 0;   ///< as the user gave it
  Expr overhang = 0;  ///< how far the last window reaches past the input
  /// If the input's border stands in for the padding.
  std::optional<Expr> last = {};

  Expr unclamped(const Expr& tap) const { return start + tap * dilation; }
  /// A short window repeats its last element.
  Expr position(const Expr& tap) const {
    const Expr in_window = min(unclamped(tap), end - 1);
    return last ? max(min(in_window, *last), 0) : in_window;
  }
};
using Axes = std::vector<Axis>;

/// Arguments 1 to 3 are the window's size, stride and padding. Each has one number per axis, or one for all.
Axes sliding_axes(const Call& call, int count, const Shape& dilations) {
  const Shape strides = call.integers(call.integers(2).empty() ? 1 : 2);
  Axes axes;
  for (int k = 0, dim = call.rank() - count; k < count; ++k, ++dim) {
    const auto own = [&](const Shape& numbers) { return along_axis(numbers, k); };
    const Expr taps = own(call.integers(1));
    const Expr padding = own(call.integers(3));
    const Expr span = (taps - 1) * own(dilations) + 1;
    const Expr start = index_of(call.sizes())[dim] * own(strides) - padding;
    const Expr last_end = (call.sizes()[dim] - 1) * own(strides) - padding + span;
    axes.push_back(
        {dim, start, start + span, taps, own(dilations), padding, max(last_end - call.tensor(0).size(dim), 0)});
  }
  return axes;
}

Axes adaptive_axes(const Call& call, int count) {
  Axes axes;
  for (int dim = call.rank() - count; dim < call.rank(); ++dim) {
    const Expr size = call.tensor(0).size(dim);
    const Expr windows = call.sizes()[dim];
    const Expr window = index_of(call.sizes())[dim];
    decline_unless(size != 0);
    axes.push_back({dim, floor_div(window * size, windows), ceil_div((window + 1) * size, windows),
                    longest_adaptive_window(size, windows)});
  }
  return axes;
}

/// The sets of axes that are pooled one after another.
std::vector<Axes> passes_over(const Call& call, const Axes& axes) {
  const auto hinted_count = [](const Shape& sizes) { return static_cast<double>(element_count(sizes).hint()); };
  Shape sizes = call.tensor(0).sizes();
  double taps = 1;
  double work_apart = 0;
  std::vector<Axes> apart;
  for (const Axis& axis : axes) {
    sizes[axis.dim] = call.sizes()[axis.dim];
    taps *= static_cast<double>(axis.taps.hint());
    work_apart += hinted_count(sizes) * static_cast<double>(axis.taps.hint());
    apart.push_back({axis});
  }
  const bool pays = (call.on_cpu() || taps > kMaxUnrolledTaps) && 2 * work_apart < hinted_count(sizes) * taps;
  return pays ? apart : std::vector<Axes>(1, axes);
}

/// The same element of every window, or all of their elements along extra dimensions.
struct Tap {
  const Axes& axes;
  Shape index;  ///< one for each axis
  Shape sizes;
  Shape position;  ///< in the tensor that is pooled, and perhaps in its padding

  /// The padding holds the identity of the operation `padding`.
  Value of(const Call& call, Value x, ScalarOp padding) const {
    const Value fill = call.full(identity_of(padding, x.dtype()), x.dtype());
    Shape map = position;
    for (const Axis& axis : axes) {
      x = padded(x, axis.dim, axis.padding, axis.overhang, fill);
      map[axis.dim] += axis.padding;
    }
    return x.view(sizes, map);
  }
};

/// Combines `term` over each window of a tensor of `sizes`.
Value over_windows(const Call& call, Shape sizes, const Axes& axes, ScalarOp combine,
                   const std::function<Value(const Tap&)>& term) {
  Shape window;
  for (const Axis& axis : axes) {
    sizes[axis.dim] = call.sizes()[axis.dim];
    window.push_back(axis.taps);
  }
  return over_taps(call, sizes, window, combine, [&](const Shape& index, const Shape& tap_sizes) {
    Shape position = index_of(sizes);
    for (size_t k = 0; k < axes.size(); ++k) position[axes[k].dim] = axes[k].position(index[k]);
    return term({axes, index, tap_sizes, position});
  });
}

/// The maxima, and the position of the first in each window, or of the last NaN, counted within the pooled dimensions.
Values maxima(const Call& call, const Axes& axes) {
  Value best = call.tensor(0);
  const Shape input_sizes = best.sizes();
  const Shape plane(input_sizes.end() - std::ssize(axes), input_sizes.end());
  const DType dtype = call.narrow_iota(element_count(plane), {}).dtype();
  const int64_t nowhere = std::get<int64_t>(identity_of(ScalarOp::Min, dtype));
  // A NaN's key is its position with the bits inverted, so that the least key is the one that is wanted.
  std::optional<Value> keys;
  for (const Axes& pass : passes_over(call, axes)) {
    const Value x = best;
    const auto element = [&](const Tap& tap) { return tap.of(call, x, ScalarOp::Max); };
    best = over_windows(call, x.sizes(), pass, ScalarOp::Max, element).to(x.dtype());
    keys = over_windows(call, x.sizes(), pass, ScalarOp::Min, [&](const Tap& tap) {
      const Shape in_plane(tap.position.end() - std::ssize(plane), tap.position.end());
      const Value key =
          keys ? tap.of(call, *keys, ScalarOp::Min) : call.iota(flatten_index(in_plane, plane), tap.sizes).to(dtype);
      const Value matches = element(tap) == best.view(tap.sizes, index_of(best.sizes()));
      return where(is_nan(element(tap)), keys ? key : ~key, where(matches, key, nowhere));
    });
  }
  // Where the padding ties with the maximum, so does every element.
  Shape first_inside;
  for (const Axis& axis : axes) first_inside.push_back(max(axis.start, mod(axis.start, axis.dilation)));
  const Value first = call.iota(flatten_index(first_inside, plane), call.sizes()).to(dtype);
  const Value key = keys.value();
  return {best,
          where(best == call.full(identity_of(ScalarOp::Max, best.dtype()), best.dtype()), first, maximum(key, ~key))};
}

Value averages(const Call& call, const Axes& axes, const Expr& divisor) {
  Value total = call.tensor(0);
  for (const Axes& pass : passes_over(call, axes)) {
    total = over_windows(call, total.sizes(), pass, ScalarOp::Add, [&](const Tap& tap) {
      Expr repeats;
      for (size_t k = 0; k < pass.size(); ++k)
        repeats += pass[k].unclamped(tap.index[k]) - pass[k].position(tap.index[k]);
      const Value element = tap.of(call, total, ScalarOp::Add);
      return repeats == 0 ? element : where(call.narrow_iota(repeats, tap.sizes) == 0, element, 0);
    });
  }
  return over_count(call, total, divisor);
}

/// A window that reaches the padding holds the border too, and an element that repeats changes no maximum. So across
/// the CPU's vectors no tap needs a guard. But what one pass leaves for the next would not follow the input's layout.
Axes with_borders(const Call& call, Axes axes) {
  if (!call.on_cpu() || passes_over(call, axes).size() > 1) return axes;
  const Shape& strides = call.traced(0).meta.layout.strides;
  for (Axis& axis : axes) {
    if (axis.dilation != 1 || strides[axis.dim] == 1 || axis.padding + axis.overhang == 0) continue;
    axis.last = call.tensor(0).size(axis.dim) - 1;
    axis.padding = axis.overhang = 0;
  }
  return axes;
}

auto max_pool(int count) {
  return
      [=](const Call& call) { return maxima(call, with_borders(call, sliding_axes(call, count, call.integers(4)))); };
}

auto adaptive_max_pool(int count) {
  return [=](const Call& call) { return maxima(call, adaptive_axes(call, count)); };
}

auto average_pool(int count) {
  return [=](const Call& call) {
    const Axes axes = sliding_axes(call, count, {1});
    Expr elements = 1;
    for (const Axis& axis : axes) {
      const Expr counted_padding = call.flag(5) ? axis.padding : 0;
      elements *= min(axis.end, call.tensor(0).size(axis.dim) + counted_padding) - max(axis.start, -counted_padding);
    }
    decline_unless(!call.has(6) || call.constant(6) != 0);
    return averages(call, axes, call.has(6) ? call.integer(6) : elements);
  };
}

auto adaptive_average_pool(int count) {
  return [=](const Call& call) {
    const Axes axes = adaptive_axes(call, count);
    Expr elements = 1;
    for (const Axis& axis : axes) elements *= axis.end - axis.start;
    return averages(call, axes, elements);
  };
}

}  // namespace

Expr longest_adaptive_window(const Expr& size, const Expr& windows) {
  if (const auto even = exact_div(size, windows)) return *even;
  return ceil_div(size + windows - std::gcd(known_divisor(size), known_divisor(windows)), windows);
}

// A GPU's division takes longer than the rest of a 16-bit window. A reciprocal in two parts gives the same quotient,
// since that of a small integer is never near a tie. It could differ only near the underflow of float32.
Value over_count(const Call& call, Value total, const Expr& count) {
  constexpr int64_t kMaxCount = 1 << 16;
  const int64_t known = count.constant().value_or(0);
  if (call.on_cpu() || !is_half(call.dtype()) || known <= 0 || known > kMaxCount)
    return total / call.narrow_iota(count, total.sizes()).to(math_dtype(call.dtype()));
  const double exact = 1 / static_cast<double>(known);
  // Both parts are positive, so that an infinity stays one.
  const auto nearest = static_cast<float>(exact);
  const double high = nearest > exact ? std::nextafter(nearest, 0.0F) : nearest;
  return high == exact ? total * high : fma(total, high, total * (exact - high));
}

Value over_taps(const Call& call, const Shape& result_sizes, const Shape& window, ScalarOp combine,
                const std::function<Value(const Shape& tap, const Shape& sizes)>& term) {
  const int64_t most = call.on_cpu() ? kMaxUnrolledTaps : kMaxUnrolledTapsOnGpu;
  if (const auto taps = element_count(window).constant(); taps && *taps <= most) {
    Value result = term(Shape(window.size()), result_sizes);
    for (int64_t tap = 1; tap < *taps; ++tap)
      result = apply(combine, {result, term(unflatten_index(tap, window), result_sizes)});
    return result.widened();
  }
  Shape sizes = result_sizes;
  sizes.insert(sizes.end(), window.begin(), window.end());
  const auto rank = static_cast<int>(result_sizes.size());
  const Dims dims = dim_range(rank, static_cast<int>(sizes.size()));
  return term(index_variables(Role::Dim, window, rank), sizes).reduce(combine, dims).squeeze(dims);
}

// Pooling in one dimension is traced as pooling in two.
Rules pooling_rules() {
  return {
      {"max_pool2d_with_indices", max_pool(2)},
      {"max_pool3d_with_indices", max_pool(3)},
      {"avg_pool2d", average_pool(2)},
      {"avg_pool3d", average_pool(3)},
      {"adaptive_max_pool2d", adaptive_max_pool(2)},
      {"adaptive_max_pool3d", adaptive_max_pool(3)},
      {"_adaptive_avg_pool2d", adaptive_average_pool(2)},
      {"_adaptive_avg_pool3d", adaptive_average_pool(3)},
  };
}

}  // namespace fusile::aten
