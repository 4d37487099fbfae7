// Eager makes a real operand complex before it computes, and multiplies by the schoolbook formula. So `(inf + 0j) * 2`
// has a NaN in it, and so does a sum, whose second term is multiplied by `alpha`. These formulas keep that.

#include "frontend/aten/complex.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <sstream>

#include "frontend/aten/rules.h"

namespace fusile::aten {
namespace {

constexpr int kReal = 0;
constexpr int kImaginary = 1;

struct Pair {
  Value real;
  Value imaginary;
};

Tensor as_tensor(ValueId value, TensorMeta meta) {
  meta.is_complex = false;
  return {value, meta, value, meta.layout};
}

/// With `is_element`, a real argument is an element of the result, whose imaginary part is zero.
Argument part_of(GraphBuilder& graph, const Argument& argument, int part, bool is_element) {
  const auto& value = argument.value;
  if (const auto* tensor = std::get_if<ComplexTensor>(&value)) return {as_tensor(tensor->parts[part], tensor->meta)};
  if (const auto* number = std::get_if<std::complex<double>>(&value))
    return {part == kReal ? number->real() : number->imag()};
  if (const auto* list = std::get_if<Argument::List>(&value)) {
    Argument::List parts;
    for (const Argument& item : *list) parts.push_back(part_of(graph, item, part, is_element));
    return {std::move(parts)};
  }
  if (part == kReal || !is_element) return argument;
  const auto* tensor = std::get_if<Tensor>(&value);
  if (tensor == nullptr || tensor->is_number) return {0.0};
  const TensorMeta& meta = tensor->meta;
  decline_unless(!is_float8(meta.dtype));
  return {as_tensor(graph.constant(0.0, meta.dtype, meta.device, meta.sizes), meta)};
}

/// The operator being lowered, as two operators on reals.
class ComplexCall {
 public:
  /// Bit k of `elements` tells whether argument k gives elements of the result.
  ComplexCall(GraphBuilder& graph, const Operator& traced, unsigned elements) : graph_(graph), parts_{traced, traced} {
    for (const int part : {kReal, kImaginary}) {
      for (size_t k = 0; k < traced.arguments.size(); ++k)
        parts_[part].arguments[k] = part_of(graph, traced.arguments[k], part, (elements >> k & 1) != 0);
      for (TensorMeta& result : parts_[part].results) result.is_complex = false;
    }
  }

  Call real() const { return {graph_, parts_[kReal]}; }
  Pair operand(int position, DType dtype) const {
    return {real().operand(position, dtype), Call(graph_, parts_[kImaginary]).operand(position, dtype)};
  }
  Pair operand(int position) const { return operand(position, real().dtype()); }
  Pair number(double value) const { return {real().full(value, real().dtype()), real().full(0.0, real().dtype())}; }

  /// The operator's real rule, applied to each part.
  Values by_parts() const {
    const std::array results{real_results(parts_[kReal]), real_results(parts_[kImaginary])};
    Values values;
    for (size_t k = 0; k < results[kReal].size(); ++k)
      values.insert(values.end(), {results[kReal][k], results[kImaginary][k]});
    return values;
  }
  /// The same, applied to `x` in the place of the first argument.
  Value with_first(Value x) const {
    Operator call = parts_[kReal];
    call.arguments[0] = {as_tensor(x.id(), meta_of(x))};
    return real_results(call)[0];
  }
  Value length_of(const Pair& z) const {
    const TensorMeta meta = meta_of(z.real);
    const Argument::List sides{{as_tensor(z.real.id(), meta)}, {as_tensor(z.imaginary.id(), meta)}};
    return real_results({"hypot.default", sides, {meta}, parts_[kReal].settings})[0];
  }

 private:
  static TensorMeta meta_of(Value x) { return {x.dtype(), x.device(), x.sizes(), {contiguous_strides(x.sizes()), 0}}; }

  Values real_results(const Operator& call) const {
    const std::optional<std::vector<ValueId>> results = lower(graph_, call);
    if (!results) throw Declined();
    Values values;
    for (const ValueId result : *results) values.emplace_back(graph_, result);
    return values;
  }

  GraphBuilder& graph_;
  std::array<Operator, 2> parts_;
};

Values both(const Pair& z) { return {z.real, z.imaginary}; }
Pair operator-(const Pair& z) { return {-z.real, -z.imaginary}; }
Pair operator+(const Pair& x, const Pair& y) { return {x.real + y.real, x.imaginary + y.imaginary}; }
Pair operator*(const Pair& x, const Pair& y) {
  return {x.real * y.real - x.imaginary * y.imaginary, x.real * y.imaginary + x.imaginary * y.real};
}

/// Smith's algorithm, which scales by the divisor's longer side so that no square overflows.
Pair operator/(const Pair& x, const Pair& y) {
  const auto [a, b] = x;
  const auto [c, d] = y;
  const Value is_flat = abs(c) >= abs(d);
  const Value longer = where(is_flat, c, d);
  const Value shorter = where(is_flat, d, c);
  const Value is_zero = (c == 0) & (d == 0);
  const Value ratio = shorter / longer;
  const Value scale = 1 / where(is_zero, 0, longer + shorter * ratio);
  return {where(is_zero, a, where(is_flat, a + b * ratio, a * ratio + b)) * scale,
          where(is_zero, b, where(is_flat, b - a * ratio, b * ratio - a)) * scale};
}

Pair on_circle(Value angle) { return {apply(ScalarOp::Cos, {angle}), apply(ScalarOp::Sin, {angle})}; }

/// With the special values of C's `cexp`.
Values exponential(const ComplexCall& call) {
  const auto [x, y] = call.operand(0);
  // The parts may be finite where exp(x) is not, so large factors are split off. On a GPU, eager overflows.
  const double step = std::floor(std::log(largest_finite(x.dtype())));
  Pair z = on_circle(y);
  Value rest = x;
  for (int turn = 0; turn < (call.real().on_cpu() ? 2 : 0); ++turn) {
    const Value factor = where(rest > step, call.number(std::exp(step)).real, 1);
    z = {z.real * factor, z.imaginary * factor};
    rest = where(rest > step, rest - step, rest);
  }
  const Value length = exp(rest);
  const Value has_no_angle = is_infinite(x) & is_nan(z.real);
  return {where(has_no_angle, length, z.real * length),
          where(y == 0, y, where(has_no_angle & (x < 0), 0, z.imaginary * length))};
}

Values complex_power(const ComplexCall& call) {
  const Pair z = call.operand(0);
  const auto [exponent, imaginary] = call.operand(1);
  decline_unless(imaginary.literal() == 0 && (exponent.literal() == 2 || exponent.literal() == 3));
  return both(exponent.literal() == 2 ? z * z : z * z * z);
}

Values complex_sign(const ComplexCall& call) {
  const Pair z = call.operand(0);
  const Value length = call.length_of(z);
  return {where(length == 0, 0, z.real / length), where(length == 0, 0, z.imaginary / length)};
}

Values polar(const ComplexCall& call) {
  const Value length = call.real().tensor(0);
  decline_unless(length.dtype() == call.real().dtype() && call.real().tensor(1).dtype() == length.dtype());
  const auto [cosine, sine] = on_circle(call.real().tensor(1));
  return {length * cosine, length * sine};
}

/// Eager divides by the count as by a complex number.
Values complex_mean(const ComplexCall& call) {
  const Values parts = call.by_parts();
  return both(Pair{parts[kReal], parts[kImaginary]} * call.number(1));
}

Value are_equal(const ComplexCall& call) {
  const Call real = call.real();
  const DType dtype = real.tensor(0).dtype();
  decline_unless(math_dtype(dtype) == dtype && is_float(dtype) &&
                 (!real.is_tensor(1) || real.tensor(1).dtype() == dtype));
  const Pair x = call.operand(0, dtype);
  const Pair y = call.operand(1, dtype);
  return (x.real == y.real) & (x.imaginary == y.imaginary);
}

Pair first_operand(const ComplexCall& call) { return call.operand(0, call.real().tensor(0).dtype()); }

Values interleaved(const ComplexCall& call) {
  const auto [real, imaginary] = call.operand(0);
  return {real.with(interleave(real.graph(), real.id(), imaginary.id()))};
}

Values separated(const ComplexCall& call) {
  const Value pairs = call.real().tensor(0);
  const int last = pairs.rank() - 1;
  return {pairs.slice(last, kReal, 1).squeeze({last}), pairs.slice(last, kImaginary, 1).squeeze({last})};
}

struct ComplexRule {
  std::string_view operators;  ///< as in a Rule
  unsigned elements;           ///< as for a ComplexCall
  std::function<Values(const ComplexCall&)> compute = &ComplexCall::by_parts;
  bool gives_complex = true;
};

std::vector<ComplexRule> complex_rules() {
  using C = const ComplexCall&;
  return {
      {"alias clone detach diagonal expand flip permute repeat roll select.int slice.Tensor split.Tensor "
       "split_with_sizes squeeze squeeze.dim squeeze.dims t transpose.int unbind.int unsqueeze view _unsafe_view "
       "lift_fresh_copy _to_copy cat stack neg sum sum.dim_IntList gather index.Tensor index_select "
       "select_backward slice_backward",
       0b1},
      {"zeros zeros_like new_zeros", 0},
      {"copy select_scatter slice_scatter", 0b11},
      {"where.self", 0b110},
      {"constant_pad_nd masked_fill.Scalar", 0b101},
      {"mean mean.dim", 0b1, complex_mean},
      {"add.Tensor add.Scalar", 0b111,
       [](C call) { return both(call.operand(0) + call.operand(2) * call.operand(1)); }},
      {"sub.Tensor sub.Scalar", 0b111,
       [](C call) { return both(call.operand(0) + -call.operand(2) * call.operand(1)); }},
      {"rsub.Scalar", 0b111, [](C call) { return both(call.operand(1) + -call.operand(2) * call.operand(0)); }},
      {"mul.Tensor mul.Scalar", 0b11, [](C call) { return both(call.operand(0) * call.operand(1)); }},
      {"div.Tensor div.Scalar", 0b11, [](C call) { return both(call.operand(0) / call.operand(1)); }},
      {"reciprocal", 0b1, [](C call) { return both(call.number(1) / call.operand(0)); }},
      {"pow.Tensor_Scalar", 0b11, complex_power},
      {"exp", 0b1, exponential},
      {"sgn", 0b1, complex_sign},
      {"_conj _conj_physical", 0b1,
       [](C call) {
         return Values{call.operand(0).real, -call.operand(0).imaginary};
       }},
      {"polar", 0, polar},
      {"complex", 0,
       [](C call) {
         decline_unless(call.real().tensor(0).dtype() == call.real().tensor(1).dtype());
         return Values{call.real().tensor(0), call.real().tensor(1)};
       }},
      {"view_as_complex", 0, separated},
      {"view_as_real", 0b1, interleaved, false},
      {"abs", 0b1, [](C call) { return Values{call.length_of(call.operand(0))}; }, false},
      {"angle", 0b1,
       [](C call) {
         return Values{apply(ScalarOp::Atan2, {call.operand(0).imaginary, call.operand(0).real})};
       },
       false},
      {"linalg_vector_norm", 0b1, [](C call) { return Values{call.with_first(call.length_of(call.operand(0)))}; },
       false},
      {"isnan", 0b1,
       [](C call) { return Values{is_nan(first_operand(call).real) | is_nan(first_operand(call).imaginary)}; }, false},
      {"eq.Tensor eq.Scalar", 0b11, [](C call) { return Values{are_equal(call)}; }, false},
      {"ne.Tensor ne.Scalar", 0b11, [](C call) { return Values{~are_equal(call)}; }, false},
  };
}

const std::map<std::string, ComplexRule, std::less<>>& complex_table() {
  static const auto table = [] {
    std::map<std::string, ComplexRule, std::less<>> all;
    for (const ComplexRule& rule : complex_rules()) {
      std::istringstream names{std::string(rule.operators)};
      for (std::string name; names >> name;)
        all.emplace(name.find('.') == std::string::npos ? name + ".default" : name, rule);
    }
    return all;
  }();
  return table;
}

/// Eager refuses these in places where tracing does not.
bool is_doubtful(const Operator& call) {
  const bool subtracts = call.name.find("sub") != std::string::npos;
  return std::ranges::any_of(call.arguments, [&](const Argument& argument) {
    const auto* tensor = std::get_if<Tensor>(&argument.value);
    const bool is_bool = std::holds_alternative<bool>(argument.value) || (tensor && tensor->meta.dtype == DType::Bool);
    return subtracts && is_bool;
  });
}

}  // namespace

bool has_complex_lowering(std::string_view name) { return complex_table().contains(name); }

/// The pieces of a Cat would each compute for themselves what the two parts share.
ValueId interleave(GraphBuilder& graph, ValueId real, ValueId imaginary) {
  const Value first(graph, real);
  const Value position = first.with(graph.iota(index_of({2})[0], first.device(), {2}));
  return where(position == 0, first.unsqueeze(first.rank()), first.with(imaginary).unsqueeze(first.rank())).id();
}

std::optional<std::vector<ValueId>> lower_complex(GraphBuilder& graph, const Operator& call) try {
  const ComplexRule& rule = complex_table().at(call.name);
  for (const TensorMeta& meta : call.results)
    decline_unless(meta.is_complex == rule.gives_complex && !is_empty(meta.sizes));
  decline_unless(!call.results.empty() && !is_doubtful(call));
  const Values values = rule.compute(ComplexCall(graph, call, rule.elements));
  std::vector<ValueId> results;
  for (const Value value : values) {
    const TensorMeta& meta = call.results.at(results.size() / (rule.gives_complex ? 2 : 1));
    results.push_back(value.to(meta.dtype).broadcast(meta.sizes).id());
  }
  return results;
} catch (const Declined&) {
  return std::nullopt;
}

}  // namespace fusile::aten
