// The gradients of pooling. Argument 0 is the gradient of the result, and argument 1 the input. Each element of the
// input collects from the few windows that it lies in, which needs no atomics.

#include "frontend/aten/ops/indexing.h"
#include "frontend/aten/ops/pooling.h"
#include "frontend/aten/rules.h"

namespace fusile::aten {
namespace {

/// The windows along one dimension that may hold the result's element.
struct Cover {
  int dim;
  Expr first;
  Expr last;  ///< it may be less than `first`, or past the final window
  Expr most;  ///< of them, for any element
  /// How many elements a window is averaged over.
  std::function<Expr(const Expr& window)> elements;
  /// If set, so many windows that give nothing follow the final one, and `most - 1` come before the first. A GPU's
  /// stencil then finds a window's neighbours at constant distances, as it would not if their numbers were clamped.
  std::optional<Expr> overhang = {};
};
using Covers = std::vector<Cover>;

/// Arguments 2 to 4 are the window's size, stride and padding.
Covers sliding_covers(const Call& call, int count, const Shape& dilations, bool counts_padding = false) {
  const Shape strides = call.integers(call.integers(3).empty() ? 2 : 3);
  Covers covers;
  for (int k = 0, dim = call.rank() - count; k < count; ++k, ++dim) {
    const Expr stride = along_axis(strides, k);
    const Expr padding = along_axis(call.integers(4), k);
    const Expr span = (along_axis(call.integers(2), k) - 1) * along_axis(dilations, k) + 1;
    const Expr most = ceil_div(span, stride);
    const Expr position = index_of(call.sizes())[dim] + padding;
    const Expr counted = counts_padding ? padding : 0;
    const auto elements = [=, size = call.sizes()[dim]](const Expr& window) {
      const Expr start = window * stride - padding;
      return min(start + span, size + counted) - max(start, -counted);
    };
    covers.push_back({dim, floor_div(position - span, stride) + 1, floor_div(position, stride), most, elements});
    if (!call.on_cpu())
      covers.back().overhang =
          max(floor_div(call.sizes()[dim] - 1 + padding, stride) + 1 - call.tensor(0).size(dim), 0);
  }
  return covers;
}

Covers adaptive_covers(const Call& call, int count) {
  Covers covers;
  for (int dim = call.rank() - count; dim < call.rank(); ++dim) {
    const Expr size = call.sizes()[dim];
    const Expr windows = call.tensor(0).size(dim);
    const Expr position = index_of(call.sizes())[dim];
    const auto elements = [=](const Expr& window) {
      return ceil_div((window + 1) * size, windows) - floor_div(window * size, windows);
    };
    covers.push_back({dim, floor_div(position * windows, size), ceil_div((position + 1) * windows, size) - 1,
                      longest_adaptive_window(windows, size), elements});
  }
  return covers;
}

/// Gives one window's element of a tensor that has the sizes of argument 0.
using WindowReader = std::function<Value(Value)>;

/// Sums what each window gives. `share` is given the sizes of its result.
Value collect(const Call& call, const Covers& covers,
              const std::function<Value(const Shape& sizes, const WindowReader& read)>& share) {
  const Value gradient = call.tensor(0);
  if (is_empty(gradient.sizes())) return call.full(0.0, call.dtype());
  Shape counts;
  for (const Cover& cover : covers) counts.push_back(cover.most);
  return over_taps(call, call.sizes(), counts, ScalarOp::Add, [&](const Shape& tap, const Shape& sizes) {
    Shape window = index_of(call.sizes());
    Expr excess = 0;
    for (size_t k = 0; k < covers.size(); ++k) {
      const Expr final = gradient.size(covers[k].dim) - 1;
      const Expr wanted = covers[k].last - tap[k];
      window[covers[k].dim] = covers[k].overhang ? wanted + covers[k].most - 1 : max(min(wanted, final), 0);
      excess += max(covers[k].first - wanted, 0);
      if (!covers[k].overhang) excess += max(-wanted, 0) + max(wanted - final, 0);
    }
    const auto read = [&](Value x) {
      for (const Cover& cover : covers) {
        if (cover.overhang) x = padded(x, cover.dim, cover.most - 1, *cover.overhang, call.full(0.0, x.dtype()));
      }
      return x.view(sizes, window);
    };
    return where(call.narrow_iota(excess, sizes) == 0, share(sizes, read), 0);
  });
}

Value averaged(const Call& call, const Covers& covers, const std::optional<Expr>& divisor) {
  const Value gradient = call.tensor(0);
  Expr elements = 1;
  for (const Cover& cover : covers) elements *= cover.elements(index_of(gradient.sizes())[cover.dim]);
  const Value each = over_count(call, gradient, divisor.value_or(elements));
  return collect(call, covers, [&](const Shape& /*sizes*/, const WindowReader& read) { return read(each); });
}

/// Most elements get nothing, so it is less work to send each gradient to its maximum.
Value scattered(const Call& call, int count, Value positions) {
  const Shape sizes = positions.sizes();
  Selection selection{{}, {index_of(sizes), dim_range(call.rank() - count, call.rank()), false}};
  for (int dim = call.rank() - 1; dim >= call.rank() - count; --dim) {
    const Value size = call.iota(call.sizes()[dim], {});
    selection.where.map[dim] = 0;
    selection.indices.insert(selection.indices.begin(), dim == call.rank() - count ? positions : positions % size);
    positions = positions / size;
  }
  return put(call, call.full(0.0, math_dtype(call.dtype()), call.sizes()), selection, call.tensor(0), ScalarOp::Add);
}

/// Positions that were saved narrow are cheaper to compare as they are.
Value before_widening(Value positions) {
  const Node& node = positions.graph()[positions.id()];
  return node.applies(ScalarOp::Cast) && is_integer(positions.with(node.operands[0]).dtype())
             ? positions.with(node.operands[0])
             : positions;
}

auto max_pool_backward(int count) {
  return [=](const Call& call) {
    const Value positions = call.tensor(7);
    // A GPU would add in another order on each run, where eager's kernel does not.
    if (call.on_cpu()) return scattered(call, count, positions);
    const Shape index = index_of(call.sizes());
    const Expr own =
        flatten_index({index.end() - count, index.end()}, {call.sizes().end() - count, call.sizes().end()});
    const Value saved = before_widening(positions);
    return collect(
        call, sliding_covers(call, count, call.integers(5)), [&](const Shape& sizes, const WindowReader& read) {
          const Value wanted = saved.dtype() == DType::Int64 ? call.iota(own, sizes) : call.narrow_iota(own, sizes);
          return where(read(saved).to(wanted.dtype()) == wanted, read(call.tensor(0)), 0);
        });
  };
}

auto average_pool_backward(int count) {
  return [=](const Call& call) {
    return averaged(call, sliding_covers(call, count, {1}, call.flag(6)),
                    call.has(7) ? std::optional(call.integer(7)) : std::nullopt);
  };
}

auto adaptive_max_pool_backward(int count) {
  return [=](const Call& call) { return scattered(call, count, call.tensor(2)); };
}

auto adaptive_average_pool_backward(int count) {
  return [=](const Call& call) { return averaged(call, adaptive_covers(call, count), {}); };
}

}  // namespace

Rules pooling_backward_rules() {
  return {
      {"max_pool2d_with_indices_backward", max_pool_backward(2)},
      {"max_pool3d_with_indices_backward", max_pool_backward(3)},
      {"avg_pool2d_backward", average_pool_backward(2)},
      {"avg_pool3d_backward", average_pool_backward(3)},
      {"adaptive_max_pool2d_backward", adaptive_max_pool_backward(2)},
      {"adaptive_max_pool3d_backward", adaptive_max_pool_backward(3)},
      {"_adaptive_avg_pool2d_backward", adaptive_average_pool_backward(2)},
      {"_adaptive_avg_pool3d_backward", adaptive_average_pool_backward(3)},
  };
}

}  // namespace fusile::aten
