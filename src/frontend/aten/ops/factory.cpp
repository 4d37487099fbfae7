// Operators that make a tensor, or give one new contents. The traced result says which dtype, device and sizes.

#include "frontend/aten/float8.h"
#include "frontend/aten/rules.h"

namespace fusile::aten {
namespace {

using Contents = std::function<Value(const Call&)>;

/// A factory whose options (dtype, layout, device, pin_memory) begin at argument `options`. Only ATen pins memory.
auto factory(int options, const Contents& contents) {
  return [=](const Call& call) {
    decline_unless(!call.flag(options + 3));
    return contents(call);
  };
}

Contents filled_with(double number) {
  return [=](const Call& call) { return call.full(number, call.dtype()); };
}

Contents argument(int position) {
  return [=](const Call& call) { return call.checked_operand(position); };
}

/// The CPU lets a 16-bit float overflow.
Value scalar(const Call& call) {
  return call.on_cpu() && is_half(call.dtype()) ? call.operand(0) : call.checked_operand(0);
}

Value positions(const Call& call) { return call.iota(index_of(call.sizes())[0], call.sizes()); }

/// `start` and `step` are argument positions, and `step` is absent from the overload that steps by 1.
Contents arange(int start, std::optional<int> step) {
  return [=](const Call& call) {
    if (!call.is_real(start) && !(step && call.is_real(*step))) {
      const Expr position = index_of(call.sizes())[0];
      return call.iota(call.integer(start) + position * (step ? call.integer(*step) : 1), call.sizes());
    }
    decline_unless(is_float(call.dtype()));
    const DType wide = call.on_cpu() && !is_half(call.dtype()) ? DType::Float64 : math_dtype(call.dtype());
    return fma(positions(call).to(wide), step ? call.real(*step) : 1, call.operand(start, wide));
  };
}

/// Each half steps from its own end, so that both ends are exact.
Value linspace(const Call& call) {
  decline_unless(is_float(call.dtype()));
  const Value start = call.checked_operand(0);
  const Value end = call.checked_operand(1);
  const int64_t steps = call.constant(2);
  if (steps == 1) return start;
  const Value step = (end - start) / (steps - 1);
  const Value position = positions(call);
  const Value from_start = position < steps / 2;
  const Value distance = where(from_start, position, position - (steps - 1));
  return fma(step, distance.to(step.dtype()), where(from_start, start, end));
}

Value eye(const Call& call) {
  const Shape index = index_of(call.sizes());
  return call.narrow_iota(index[0] - index[1], call.sizes()) == 0;
}

Value converted(const Call& call, Value x) {
  if (!is_float8(call.dtype()) || x.dtype() == call.dtype()) return x;
  return to_float8(x, call.dtype(), call.settings().float8_saturates);
}

/// The source may have more dimensions than the result, if the extra ones have size 1.
Value copy(const Call& call) {
  const Value source = call.tensor(1);
  return converted(call, source.squeeze(dim_range(0, source.rank() - call.rank())));
}

Value to_copy(const Call& call) { return is_float8(call.dtype()) ? converted(call, call.tensor(0)) : call.operand(0); }

/// In deterministic mode, eager fills it with a value that stands out.
Value uninitialised(const Call& call) {
  decline_unless(!call.settings().deterministic);
  return call.full(0.0, call.dtype());
}

}  // namespace

Rules factory_rules() {
  return {
      {"zeros zeros_like", factory(1, filled_with(0))},
      {"new_zeros", factory(2, filled_with(0))},
      {"empty.memory_format empty_like", factory(1, uninitialised)},
      {"new_empty empty_strided empty_permuted", factory(2, uninitialised)},
      {"new_empty_strided", factory(3, uninitialised)},
      {"ones ones_like", factory(1, filled_with(1))},
      {"new_ones", factory(2, filled_with(1))},
      {"scalar_tensor", factory(1, scalar)},
      {"full full_like", factory(2, argument(1))},
      {"new_full", factory(3, argument(2))},
      {"arange", factory(1, positions)},
      {"arange.start", factory(2, arange(0, std::nullopt))},
      {"arange.start_step", factory(3, arange(0, 2))},
      {"linspace", factory(3, linspace)},
      {"eye", factory(1, eye)},
      {"eye.m", factory(2, eye)},
      {"_to_copy", factory(1, to_copy)},
      {"copy", copy},
      {"fill.Scalar fill.Tensor", argument(1)},
      {"zero", filled_with(0)},
  };
}

}  // namespace fusile::aten
