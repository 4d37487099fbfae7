// Running totals along one dimension.

#include "frontend/aten/ops/indexing.h"
#include "frontend/aten/rules.h"

namespace fusile::aten {
namespace {

/// A GPU gives each row to one warp at most, so few long rows are scanned in chunks of this length.
constexpr int64_t kChunk = 512;
constexpr int64_t kRowsToFillAGpu = 4096;

Value scan(const Call& call, ScalarOp combine, Value x, int dim) {
  decline_unless(!is_float8(x.dtype()));
  const Expr length = x.size(dim);
  const bool is_narrow = element_count(x.sizes()).hint() < kRowsToFillAGpu * length.hint();
  if (call.on_cpu() || length.hint() <= 8 * kChunk || !is_narrow) return x.with(x.graph().scan(combine, x.id(), dim));

  const Value identity = call.full(identity_of(combine, x.dtype()), x.dtype());
  const Expr count = ceil_div(length, kChunk);
  const Value whole = padded(x, dim, 0, count * kChunk - length, identity);
  Shape sizes = x.sizes();
  sizes[dim] = kChunk;
  sizes.insert(sizes.begin() + dim, count);
  const Value chunks = whole.reshape(sizes);
  const Value totals = scan(call, combine, chunks.reduce(combine, {dim + 1}), dim);
  const Value before = padded(totals, dim, 1, 0, identity).slice(dim, 0, count);
  return apply(combine, {before, scan(call, combine, chunks, dim + 1)}).reshape(whole.sizes()).slice(dim, 0, length);
}

auto running(ScalarOp combine) {
  return [=](const Call& call) {
    const DType dtype = call.dtype();
    decline_unless(dtype != DType::Bool);
    // On the CPU, eager accumulates float32 in float64.
    const Value x =
        at_least_1d(call.operand(0)).to(call.on_cpu() && dtype == DType::Float32 ? DType::Float64 : math_dtype(dtype));
    return scan(call, combine, x, call.dim(1, x.rank())).reshape(call.sizes());
  };
}

/// The position is the last one so far that holds the running extreme, or a NaN.
auto running_extreme(ScalarOp combine) {
  return [=](const Call& call) {
    const Value given = at_least_1d(call.tensor(0));
    const Value x = given.dtype() == DType::Bool ? given.to(DType::UInt8) : given.widened();
    const int dim = call.dim(1, x.rank());
    const Value extreme = scan(call, combine, x, dim);
    const Value candidates = where((x == extreme) | is_nan(x), call.iota(index_of(x.sizes())[dim], x.sizes()), 0);
    const Value positions = scan(call, ScalarOp::Max, candidates, dim);
    // Of 0.0 and -0.0 the later one counts, which only the CPU's scan sees to.
    const Value values = is_float(x.dtype()) && !call.on_cpu() ? gather_along(given, dim, positions) : extreme;
    return Values{values.reshape(call.sizes()), positions.reshape(call.sizes())};
  };
}

}  // namespace

Rules scan_rules() {
  return {
      {"cumsum", running(ScalarOp::Add)},
      {"cumprod", running(ScalarOp::Mul)},
      {"cummax", running_extreme(ScalarOp::Max)},
      {"cummin", running_extreme(ScalarOp::Min)},
  };
}

}  // namespace fusile::aten
