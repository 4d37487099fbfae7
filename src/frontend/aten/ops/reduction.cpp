// Reductions over any dimensions. 16-bit floats accumulate in float32.

#include <algorithm>
#include <cmath>

#include "frontend/aten/rules.h"

namespace fusile::aten {
namespace {

/// Computes a reduction's results from its sorted dimensions, which it keeps with size 1.
using Reducer = std::function<Values(const Call&, const Dims&)>;

/// Argument `position` names the dimensions, and naming none means all. The traced rank tells whether they stay.
auto over_dims(std::optional<int> position, const Reducer& formula) {
  return [=](const Call& call) {
    const int rank = call.tensor(0).rank();
    Dims dims = position && rank > 0 ? call.dims(*position, rank) : Dims{};
    if (dims.empty()) dims = dim_range(0, rank);
    std::ranges::sort(dims);
    Values results = formula(call, dims);
    if (call.rank() == rank) return results;
    for (Value& result : results) result = result.squeeze(dims);
    return results;
  };
}

auto over_all(const Reducer& formula) { return over_dims(std::nullopt, formula); }

Reducer combine(ScalarOp op) {
  return [=](const Call& call, const Dims& dims) { return Values{call.operand(0).reduce(op, dims)}; };
}

/// Unlike a sum, the extreme of nothing is an error.
Value extreme(Value x, ScalarOp op, const Dims& dims) {
  x.require_at_most(1, reduced_count(x, dims), "there are no elements to reduce");
  return x.reduce(op, dims);
}

Reducer extreme_only(ScalarOp op) {
  return [=](const Call& call, const Dims& dims) { return Values{extreme(call.operand(0), op, dims)}; };
}

Reducer combine_truth(ScalarOp op) {
  return [=](const Call& call, const Dims& dims) { return Values{call.operand(0, DType::Bool).reduce(op, dims)}; };
}

/// For these overloads alone, an empty list of dimensions means none.
auto truth_over_list(ScalarOp op) {
  return [=](const Call& call) {
    if (call.has(1) && call.integers(1).empty()) return Values{call.operand(0, DType::Bool)};
    return over_dims(1, combine_truth(op))(call);
  };
}

Values average(const Call& call, const Dims& dims) { return {mean(call.operand(0, math_dtype(call.dtype())), dims)}; }

Values nan_sum(const Call& call, const Dims& dims) {
  // Choosing among 16-bit floats would take narrower masks than their comparison gives.
  const Value x = call.tensor(0);
  const Value numbers = where(is_nan(x), 0, x.widened());
  return {sum(x.dtype() == call.dtype() ? numbers : numbers.to(call.dtype()), dims)};
}

Values count_nonzero(const Call& call, const Dims& dims) {
  return {sum(call.operand(0, DType::Bool).to(DType::Int64), dims)};
}

Values extremes(const Call& call, const Dims& dims) {
  return {extreme(call.tensor(0), ScalarOp::Min, dims), extreme(call.tensor(0), ScalarOp::Max, dims)};
}

/// The extreme, and the first position that holds it. If there is a NaN, that is the extreme.
Reducer extreme_and_position(ScalarOp op) {
  return [=](const Call& call, const Dims& dims) {
    const Value x = call.tensor(0);
    const Value best = extreme(x, op, dims);
    const Value matches = is_float(x.dtype()) ? (x == best) | is_nan(x) : x == best;
    Shape span(x.rank(), 1);
    for (const int dim : dims) span[dim] = x.size(dim);
    const Value position = call.narrow_iota(flatten_index(index_of(span), span), span);
    const int64_t nowhere = std::get<int64_t>(identity_of(ScalarOp::Min, position.dtype()));
    return Values{best, where(matches, position, nowhere).reduce(ScalarOp::Min, dims)};
  };
}

Reducer position_of(ScalarOp op) {
  return [=](const Call& call, const Dims& dims) {
    decline_unless(call.tensor(0).dtype() != DType::Bool);
    return Values{extreme_and_position(op)(call, dims)[1]};
  };
}

/// For float32 on the CPU, where eager has float64, so that squares neither overflow nor vanish.
Spread wide_spread_of(Value x, const Dims& dims) {
  const Value estimate = mean(x, dims);
  const Value rough = where(abs(estimate) <= largest_finite(x.dtype()), estimate, 0).to(DType::Float64);
  const Value distances = x.to(DType::Float64) - rough;
  const Value excess = sum(distances, dims);
  const Value correction = excess / count(distances, dims);
  return {rough + correction, maximum(sum(square(distances), dims) - excess * correction, 0)};
}

/// The variance and the mean.
Values variance(const Call& call, const Dims& dims) {
  const Value x = call.operand(0);
  decline_unless(is_float(call.tensor(0).dtype()) && !(call.has(2) && std::isnan(call.real(2))));
  const auto [centre, squares] = call.on_cpu() && (x.dtype() == DType::Float32 || x.dtype() == DType::BFloat16)
                                     ? wide_spread_of(x.widened(), dims)
                                     : spread_of(x, dims);
  const Value freedom = maximum(count(x, dims).to(squares.dtype()) - (call.has(2) ? call.real(2) : 1), 0);
  return {squares / freedom, centre};
}

Values deviation(const Call& call, const Dims& dims) {
  const Values moments = variance(call, dims);
  return {sqrt(moments[0]), moments[1]};
}

Values log_sum_exp(const Call& call, const Dims& dims) {
  const Value x = call.operand(0);
  decline_unless(x.rank() == 0 || !call.integers(1).empty());
  const Value largest = x.reduce(ScalarOp::Max, dims);
  const Value shift = where(is_infinite(largest), 0, largest);
  return {log_of_summed_exps(x - shift, dims) + shift};
}

Values vector_norm(const Call& call, const Dims& dims) {
  const Value x = call.operand(0).widened();
  const double order = call.real(1);
  if (std::isinf(order)) return {abs(x).reduce(order > 0 ? ScalarOp::Max : ScalarOp::Min, dims)};
  if (order == 0) return {sum((x != 0).to(x.dtype()), dims)};
  if (order == 1 || reduced_count(x, dims) == 1) return {sum(abs(x), dims)};
  if (order == 2) return {sqrt(sum(square(x), dims))};
  return {pow(sum(pow(abs(x), order), dims), 1 / order)};
}

}  // namespace

Rules reduction_rules() {
  using enum ScalarOp;
  return {
      {"sum", over_all(combine(Add))},
      {"sum.dim_IntList", over_dims(1, combine(Add))},
      {"nansum", over_dims(1, nan_sum)},
      {"count_nonzero count_nonzero.dim_IntList", over_dims(1, count_nonzero)},
      {"mean", over_all(average)},
      {"mean.dim", over_dims(1, average)},
      {"prod", over_all(combine(Mul))},
      {"prod.dim_int", over_dims(1, combine(Mul))},
      {"min amin", over_dims(1, extreme_only(Min))},
      {"max amax", over_dims(1, extreme_only(Max))},
      {"aminmax", over_dims(1, extremes)},
      {"min.dim", over_dims(1, extreme_and_position(Min))},
      {"max.dim", over_dims(1, extreme_and_position(Max))},
      {"argmin", over_dims(1, position_of(Min))},
      {"argmax", over_dims(1, position_of(Max))},
      {"any any.dim", over_dims(1, combine_truth(Or))},
      {"all all.dim", over_dims(1, combine_truth(And))},
      {"any.dims", truth_over_list(Or)},
      {"all.dims", truth_over_list(And)},
      {"var.correction var_mean.correction", over_dims(1, variance)},
      {"std.correction std_mean.correction", over_dims(1, deviation)},
      {"logsumexp", over_dims(1, log_sum_exp)},
      {"linalg_vector_norm", over_dims(2, vector_norm)},
  };
}

}  // namespace fusile::aten
