// Pooling. A small window is unrolled into shifted views, which makes a pointwise kernel. A large one is a reduction.

#include "aten/pooling.h"

#include <numeric>

#include "aten/rules.h"

namespace fusile::aten {
namespace {

constexpr int64_t kMaxUnrolledTaps = 32;

/// The windows along one dimension. `start` and `end` depend on the result's index, and may lie in the padding.
struct Axis {
  int dim;
  Expr start;
  Expr end;
  Expr taps;  ///< of the longest window
  Expr dilation = 1;
  Expr padding = 0;   ///< as the user gave it
  Expr overhang = 0;  ///< how far the last window reaches past the input

  Expr unclamped(const Expr& tap) const { return start + tap * dilation; }
  /// A short window repeats its last element.
  Expr position(const Expr& tap) const { return min(unclamped(tap), end - 1); }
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

/// The same element of every window, or all of their elements along extra dimensions.
struct Tap {
  Shape index;  ///< one for each axis
  Shape sizes;
  Value value;
};

/// Combines `term` over each window. The padding holds the identity of the operation `padding`.
Value over_windows(const Call& call, const Axes& axes, ScalarOp combine, ScalarOp padding,
                   const std::function<Value(const Tap&)>& term) {
  Value x = call.tensor(0);
  const Value fill = call.full(identity_of(padding, x.dtype()), x.dtype());
  Shape window;
  for (const Axis& axis : axes) {
    x = padded(x, axis.dim, axis.padding, axis.overhang, fill);
    window.push_back(axis.taps);
  }
  return over_taps(call, window, combine, [&](const Shape& index, const Shape& sizes) {
    Shape map = index_of(call.sizes());
    for (size_t k = 0; k < axes.size(); ++k) map[axes[k].dim] = axes[k].position(index[k]) + axes[k].padding;
    return term({index, sizes, x.view(sizes, map)});
  });
}

/// The position of the first maximum in each window, or of the last NaN, counted within the pooled dimensions.
Value position_of_maximum(const Call& call, const Axes& axes, Value best) {
  const Shape input_sizes = call.tensor(0).sizes();
  const Shape plane(input_sizes.end() - std::ssize(axes), input_sizes.end());
  const DType dtype = call.narrow_iota(element_count(plane), {}).dtype();
  // A NaN's key is its position with the bits inverted, so that the least key is the one that is wanted.
  const Value key = over_windows(call, axes, ScalarOp::Min, ScalarOp::Max, [&](const Tap& tap) {
    Shape index;
    for (size_t k = 0; k < axes.size(); ++k) index.push_back(axes[k].position(tap.index[k]));
    const Value position = call.iota(flatten_index(index, plane), tap.sizes).to(dtype);
    const Value matches = tap.value == best.view(tap.sizes, index_of(call.sizes()));
    const int64_t nowhere = std::get<int64_t>(identity_of(ScalarOp::Min, dtype));
    return where(is_nan(tap.value), ~position, where(matches, position, nowhere));
  });
  // Where the padding ties with the maximum, so does every element.
  Shape first_inside;
  for (const Axis& axis : axes) first_inside.push_back(max(axis.start, mod(axis.start, axis.dilation)));
  const Value first = call.iota(flatten_index(first_inside, plane), call.sizes()).to(dtype);
  return where(best == call.full(identity_of(ScalarOp::Max, best.dtype()), best.dtype()), first, maximum(key, ~key));
}

Values maxima(const Call& call, const Axes& axes) {
  const Value best = over_windows(call, axes, ScalarOp::Max, ScalarOp::Max, [](const Tap& tap) { return tap.value; });
  return {best, position_of_maximum(call, axes, best)};
}

Value averages(const Call& call, const Axes& axes, const Expr& divisor) {
  const Value total = over_windows(call, axes, ScalarOp::Add, ScalarOp::Add, [&](const Tap& tap) {
    Expr repeats;
    for (size_t k = 0; k < axes.size(); ++k)
      repeats += axes[k].unclamped(tap.index[k]) - axes[k].position(tap.index[k]);
    return repeats == 0 ? tap.value : where(call.narrow_iota(repeats, tap.sizes) == 0, tap.value, 0);
  });
  return total / call.narrow_iota(divisor, call.sizes()).to(total.dtype());
}

auto max_pool(int count) {
  return [=](const Call& call) { return maxima(call, sliding_axes(call, count, call.integers(4))); };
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

Value over_taps(const Call& call, const Shape& window, ScalarOp combine,
                const std::function<Value(const Shape& tap, const Shape& sizes)>& term) {
  if (const auto taps = element_count(window).constant(); taps && *taps <= kMaxUnrolledTaps) {
    Value result = term(Shape(window.size()), call.sizes());
    for (int64_t tap = 1; tap < *taps; ++tap)
      result = apply(combine, {result, term(unflatten_index(tap, window), call.sizes())});
    return result.widened();
  }
  Shape sizes = call.sizes();
  sizes.insert(sizes.end(), window.begin(), window.end());
  const Dims dims = dim_range(call.rank(), static_cast<int>(sizes.size()));
  return term(index_variables(Role::Dim, window, call.rank()), sizes).reduce(combine, dims).squeeze(dims);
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
