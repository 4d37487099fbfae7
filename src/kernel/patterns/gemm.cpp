#include "kernel/patterns/gemm.h"

#include <algorithm>

#include "kernel/patterns/stencil.h"

namespace fusile {
namespace {

/// Each has a block of sums in the cache.
constexpr size_t kMaxGemmProducts = 3;
/// Own axes of so many points leave few lanes idle, so they need not run on into the next axis.
constexpr int64_t kManyPositions = 256;
constexpr int64_t kWholeVectors = 16;
constexpr int64_t kShortStride = 4;
constexpr int64_t kColumnsOfTask = 32;

bool find_products(Gemm& gemm) {
  const Body& body = gemm.body;
  const auto axes_of = [&](const Gemm::Factor& factor) { return body.terms[factor.value].axes; };
  const auto is_loaded = [&](const Gemm::Factor& factor) {
    return body.terms[factor.value].stage == 0 && factor.load.bytes >= 0;
  };
  for (TermId id = 0; id < body.terms.size(); ++id) {
    const auto* sum = body.terms[id].as<term::Reduce>();
    if (sum == nullptr) continue;
    const Term& multiplication = body.terms[body.terms[id].operands[0]];
    if (!sum->is_dot || sum->is_gemv || !multiplication.applies(ScalarOp::Mul)) return false;
    const Gemm::Factor left = factor_at(body, multiplication.operands[0]);
    const Gemm::Factor right = factor_at(body, multiplication.operands[1]);
    if (!is_loaded(left) || !is_loaded(right) || gemm.products.size() == kMaxGemmProducts) return false;
    gemm.products.push_back({id, {left, right}});
    if (axes_of(left) != axes_of(gemm.factor(0)) || axes_of(right) != axes_of(gemm.factor(1))) return false;
  }
  return true;
}

/// Whether the axis counts the elements of a 32-bit word, and the words run along a kept axis.
bool fills_word(const Body& body, const Access& load, int axis) {
  const int64_t steps = 4 / byte_size(body.buffers[load.buffer].dtype);
  const auto has_words = [&](int kept) { return typical_stride(body, load, kept) == static_cast<double>(steps); };
  return steps > 1 && body.axes[axis].extent == steps && hinted_stride(body, load, axis) == 1 &&
         std::ranges::any_of(listed(load.axes & ~body.reduced_axes()), has_words);
}

/// The line is the longest run of axes along which no address jumps and no guard changes.
void find_depth_axes(Gemm& gemm) {
  const Body& body = gemm.body;
  const AxisSet depth = body.reduced_axes();
  std::vector<Access> loads = accesses(body);
  std::erase_if(loads, [&](const Access& access) { return (access.axes & depth) == 0; });
  AxisSet guarded = 0;
  for (const Term& term : body.terms) guarded |= term.as<term::NonNegative>() != nullptr ? term.axes : 0;
  const auto& [first, second] = gemm.products[0].factors;
  const std::vector<int> order = by_stride(body, (first.load.bytes > second.load.bytes ? first : second).load, depth);
  std::vector<int> run;
  for (const int axis : order) {
    const std::array pair{run.empty() ? axis : run.back(), axis};
    const auto goes_on = [&](const Access& load) {
      return is_linear(body, load, pair) || fills_word(body, load, axis);
    };
    if ((guarded & set_of(pair)) != 0 || !std::ranges::all_of(loads, goes_on)) run.clear();
    run.push_back(axis);
    if (gemm.count(run).hint() >= gemm.count(gemm.line).hint() || gemm.line.empty()) gemm.line = run;
  }
  std::ranges::copy_if(order, std::back_inserter(gemm.groups),
                       [&](int axis) { return (set_of(gemm.line) >> axis & 1) == 0; });
  for (Gemm::Product& product : gemm.products) {
    for (Gemm::Factor& factor : product.factors) {
      const int64_t stride = hinted_stride(body, factor.load, gemm.line.back());
      // A window's pixels are as near as its taps, and make longer vectors. Codes that share a byte leave the
      // activations a short stride.
      const auto is_better = [&](int axis) {
        const int64_t own = hinted_stride(body, factor.load, axis);
        const bool is_longer = gemm.count(gemm.line).hint() < kWholeVectors &&
                               body.axes[axis].extent.hint() >= 2 * gemm.count(gemm.line).hint();
        return own > 0 && (own < stride || (own <= kShortStride && is_longer));
      };
      if (gemm.line.size() > 1 && fills_word(body, factor.load, gemm.line.back()))
        factor.word = body.axes[gemm.line.back()].extent.hint();
      factor.runs_along_line = factor.word == 1 && stride > 0 && stride <= kShortStride &&
                               std::ranges::none_of(listed(factor.load.axes & ~depth), is_better);
    }
  }
}

/// Vectors must not run across a jump in the factor's address, unless nothing better can be had.
bool act_as_one(const Gemm& gemm, int side, std::span<const int> axes) {
  const Gemm::Factor& factor = gemm.factor(side);
  if (is_linear(gemm.body, factor.load, axes)) return true;
  const Access store = first_store(gemm.body);
  const int64_t positions = gemm.count(axes.subspan(1)).hint();
  const bool has_linear_results = is_linear(gemm.body, store, axes);
  if (factor.runs_along_line) {
    // Its positions are scalars, but for the results'. Scattering those costs little beside long sums or idle tiles.
    const int64_t depth = gemm.count(gemm.line).hint() * gemm.count(gemm.groups).hint();
    return has_linear_results || stride_along(gemm.body, store, axes.back()) != 1 ||
           positions < std::min(depth / 2, kManyPositions);
  }
  const bool has_whole_vectors = exact_div(gemm.body.axes[axes.back()].extent, kWholeVectors).has_value();
  return has_linear_results && (has_whole_vectors || (gemm.slides(side) && positions < kManyPositions));
}

/// False if there are totals, but not such that one task can have all that goes into each. No hint may decide that,
/// since each variant of a kernel has others, and no other schedule takes such totals.
bool find_kept_axes(Gemm& gemm) {
  const Body& body = gemm.body;
  const std::array varying{body.terms[gemm.factor(0).value].axes, body.terms[gemm.factor(1).value].axes};
  const AxisSet kept = set_of(by_stride(body, first_store(body), ~body.reduced_axes()));
  AxisSet outer = kept;
  for (const int side : {0, 1}) {
    const AxisSet own = varying[side] & ~varying[1 - side] & kept;
    const auto totals_side = [&](const Body::Store& store) {
      return store.totals_columns() && store.axes == kept && axes_in(store.offset) == (kept & ~own) &&
             !body.buffers[store.buffer].shares_memory;
    };
    if (std::ranges::all_of(body.stores, totals_side)) gemm.totalled = side;
    std::vector<int>& axes = gemm.own[side] = by_stride(body, gemm.factor(side).load, own);
    while (gemm.totalled != side && axes.size() > 1 && !act_as_one(gemm, side, axes)) axes.erase(axes.begin());
    outer &= ~set_of(axes);
  }
  gemm.outer = by_stride(body, accesses(body).back(), outer);
  return gemm.totalled ? gemm.reuses_both() : std::ranges::none_of(body.stores, &Body::Store::totals_columns);
}

}  // namespace

Gemm::Factor factor_at(const Body& body, TermId value) {
  std::vector<bool> is_source(body.terms.size());
  is_source[value] = true;
  mark_operands(body, is_source);
  const Term& term = body.terms[value];
  Gemm::Factor factor{value, term.applies(ScalarOp::Cast) ? term.operands[0] : value, {.bytes = -1}};
  for (const Access& access : accesses(body)) {
    if (!access.is_store && is_source[access.id] && access.bytes > factor.load.bytes) factor.load = access;
  }
  return factor;
}

int64_t Gemm::typical_count(std::span<const int> axes) const {
  constexpr int64_t kMiddling = 128;
  const Expr all = count(axes);
  return std::max<int64_t>({all.hint(), std::min(all.range().max, kMiddling), 1});
}

int Gemm::inner_factor() const {
  if (totalled) return 1 - *totalled;
  return !own[0].empty() && stride_along(body, first_store(body), own[0].back()) == 1 ? 0 : 1;
}

bool Gemm::starves_cores() const {
  return totalled && count(outer).hint() * count(own[1 - *totalled]).hint() < body.target->cores * kColumnsOfTask;
}

bool Gemm::slides(int side) const {
  const Access& load = factor(side).load;
  const std::vector<int> kept = listed(load.axes & ~body.reduced_axes());
  const auto overlaps = [&](int tap) {
    const double step = typical_stride(body, load, tap);
    const double reach = step * static_cast<double>(body.axes[tap].extent.hint());
    return std::ranges::any_of(kept, [&](int axis) {
      const double stride = typical_stride(body, load, axis);
      return stride < reach && step < stride * static_cast<double>(body.axes[axis].extent.hint());
    });
  };
  return std::ranges::any_of(listed(load.axes & body.reduced_axes()), overlaps);
}

std::optional<int> Gemm::stencil_image() const {
  for (const int side : {0, 1}) {
    if (own[1 - side].empty() && !own[side].empty() && slides(side)) return side;
  }
  return {};
}

bool Gemm::allows_tf32() const {
  return std::ranges::all_of(products,
                             [&](const Product& each) { return body.terms[each.sum].as<term::Reduce>()->allows_tf32; });
}

DType Gemm::narrow_dtype(int side) const {
  const auto dtype_of = [&](const Product& product) { return body.terms[product.factors[side].narrow].dtype; };
  const DType first = dtype_of(products[0]);
  return std::ranges::all_of(products, [&](const Product& each) { return dtype_of(each) == first; }) ? first : dtype();
}

bool Gemm::is_plain(int side, DType dtype) const {
  return std::ranges::all_of(products, [&](const Product& product) {
    const Term& term = body.terms[product.factors[side].narrow];
    return term.as<term::Load>() != nullptr && term.operands.empty() && term.dtype == dtype;
  });
}

std::optional<Gemm> find_gemm(const Body& body) {
  const AxisSet depth = body.reduced_axes();
  if (!has_dot(body) || depth == 0 || body.nested_axes() != 0) return {};
  if (std::ranges::any_of(body.stores, [&](const Body::Store& store) { return (store.axes & depth) != 0; })) return {};
  Gemm gemm{body};
  simplify_padding(gemm.body);
  if (!find_products(gemm)) return {};
  find_depth_axes(gemm);
  if (!find_kept_axes(gemm)) return {};
  // Only the blocked schedule shares a factor.
  const auto shares_one = [&](const Gemm::Product& product) {
    return product.factors[0].value == gemm.factor(0).value || product.factors[1].value == gemm.factor(1).value;
  };
  if (gemm.products.size() > 1 && (!gemm.reuses_both() || !std::ranges::all_of(gemm.products, shares_one))) return {};
  return gemm;
}

bool is_tiled_gemm(const Body& body) {
  const std::optional<Gemm> gemm = find_gemm(body);
  return gemm && gemm->reuses_both();
}

}  // namespace fusile
