#include "kernel/code/builder.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "support/error.h"
#include "support/overloaded.h"

namespace fusile {
namespace {

/// What tells two pure instructions apart.
std::vector<int64_t> key_of(const Instruction& instruction) {
  const Type type = instruction.type;
  std::vector<int64_t> key{static_cast<int64_t>(instruction.op.index()), static_cast<int64_t>(type.dtype), type.lanes};
  key.insert(key.end(), instruction.operands.begin(), instruction.operands.end());
  const auto add = [&](auto value) { key.push_back(static_cast<int64_t>(value)); };
  std::visit(Overloaded{
                 [&](const ins::Constant& constant) { add(to_bits(constant.value, type.dtype)); },
                 [&](const ins::Size& size) { add(size.id); },
                 [&](const ins::Coordinate& coordinate) { add(coordinate.kind); },
                 [&](const ins::Shuffle& shuffle) { std::ranges::for_each(shuffle.lanes, add); },
                 [&](const ins::Apply& apply) { add(apply.op); },
                 [&](const ins::IndexMath& math) { add(math.op); },
                 [](const auto&) {},
             },
             instruction.op);
  return key;
}

}  // namespace

CodeBuilder::CodeBuilder(Code code, Expander expander) : code_(std::move(code)), expander_(std::move(expander)) {}

int CodeBuilder::allocate(Code::Buffer::Space space, DType dtype, int64_t elements, int alignment) {
  code_.buffers.push_back({.space = space, .dtype = dtype, .alignment = alignment, .elements = elements});
  return static_cast<int>(code_.buffers.size()) - 1;
}

Reg CodeBuilder::append(Instruction instruction) {
  code_.instructions.push_back(std::move(instruction));
  return static_cast<Reg>(code_.instructions.size()) - 1;
}

Reg CodeBuilder::share(Instruction instruction) {
  std::vector<int64_t> key = key_of(instruction);
  for (const Scope& scope : scopes_) {
    if (const auto found = scope.instructions.find(key); found != scope.instructions.end()) return found->second;
  }
  return scopes_.back().instructions[std::move(key)] = append(std::move(instruction));
}

Reg CodeBuilder::constant(Scalar value, Type type) { return share({ins::Constant{convert(value, type.dtype)}, type}); }

std::optional<int64_t> CodeBuilder::integer_in(Reg reg) const {
  const auto* fixed = std::get_if<ins::Constant>(&code_.instructions[reg].op);
  if (fixed == nullptr || !std::holds_alternative<int64_t>(fixed->value)) return {};
  return std::get<int64_t>(fixed->value);
}

int CodeBuilder::match_lanes(std::vector<Reg>& operands) {
  int lanes = 1;
  for (const Reg operand : operands) lanes = std::max(lanes, type(operand).lanes);
  for (Reg& operand : operands) operand = widen(operand, lanes);
  return lanes;
}

Reg CodeBuilder::apply(ScalarOp op, std::vector<Reg> operands) {
  if (op == ScalarOp::Copy) return operands[0];
  const int lanes = match_lanes(operands);
  // What tests a shift's count is constant once the axis of a packed code is unrolled.
  const std::optional<int64_t> first = integer_in(operands[0]);
  const std::optional<int64_t> last = integer_in(operands.back());
  if (first && op == ScalarOp::Select) return operands[*first != 0 ? 1 : 2];
  if (first && last && op == ScalarOp::Le) return constant(int64_t{*first <= *last}, {DType::Bool, lanes});
  if (first && last && op == ScalarOp::And) return constant(*first & *last, type(operands[0]));
  if (const Reg narrow = apply_in_32_bits(op, operands); narrow != kNoReg) return narrow;
  if (const Reg expanded = expander_ ? expander_(*this, op, operands) : kNoReg; expanded != kNoReg) return expanded;
  const DType dtype = is_comparison(op) ? DType::Bool : type(operands.back()).dtype;
  return share({ins::Apply{op}, {dtype, lanes}, std::move(operands)});
}

Reg CodeBuilder::cast(Reg value, DType dtype) {
  if (type(value).dtype == dtype) return value;
  if (const std::optional<int64_t> known = integer_in(value); known && is_integer(dtype))
    return constant(*known, {dtype, type(value).lanes});
  if (const auto narrow = narrow_.find(value); narrow != narrow_.end()) return cast(narrow->second.reg, dtype);
  const DType from = type(value).dtype;
  const Reg result = share({ins::Apply{ScalarOp::Cast}, {dtype, type(value).lanes}, {value}});
  if (dtype == DType::Int64 && index_dtype() == DType::Int32 && (from == DType::Int32 || from == DType::Bool)) {
    const Range all{std::numeric_limits<int32_t>::min(), std::numeric_limits<int32_t>::max()};
    narrow_.emplace(result, Narrow{cast(value, DType::Int32), from == DType::Bool ? Range{0, 1} : all});
  }
  return result;
}

Reg CodeBuilder::bitcast(Reg value, DType dtype) {
  if (type(value).dtype == dtype) return value;
  return share({ins::Apply{ScalarOp::Bitcast}, {dtype, type(value).lanes}, {value}});
}

Reg CodeBuilder::reinterpret(Reg value, DType dtype) {
  const Type old = type(value);
  if (old.dtype == dtype) return value;
  return share({ins::Apply{ScalarOp::Bitcast}, {dtype, old.lanes * byte_size(old.dtype) / byte_size(dtype)}, {value}});
}

Reg CodeBuilder::widen(Reg value, int lanes) {
  const Type old = type(value);
  if (old.lanes == lanes) return value;
  FUSILE_CHECK(old.lanes == 1, old.lanes, " lanes meet ", lanes);
  if (const auto* fixed = std::get_if<ins::Constant>(&code_.instructions[value].op)) {
    return constant(fixed->value, {old.dtype, lanes});
  }
  if (const auto narrow = narrow_.find(value); narrow != narrow_.end())
    return widened({widen(narrow->second.reg, lanes), narrow_.at(value).range});
  return share({ins::Splat{}, {old.dtype, lanes}, {value}});
}

Reg CodeBuilder::shuffle(std::vector<Reg> vectors, std::vector<int> lanes) {
  const Type result{type(vectors[0]).dtype, static_cast<int>(lanes.size())};
  return share({ins::Shuffle{std::move(lanes)}, result, std::move(vectors)});
}

Reg CodeBuilder::combine_lanes(ScalarOp combine, Reg vector) {
  for (int half = type(vector).lanes / 2; half > 0; half /= 2) {
    std::vector<int> low(half);
    std::vector<int> high(half);
    std::iota(low.begin(), low.end(), 0);
    std::iota(high.begin(), high.end(), half);
    vector = apply(combine, {shuffle({vector}, low), shuffle({vector}, high)});
  }
  return vector;
}

Reg CodeBuilder::combine_threads(ScalarOp combine, Reg value, int threads, int spacing) {
  for (int distance = 1; distance < threads; distance *= 2)
    value = apply(combine, {value, append({ins::WarpExchange{distance * spacing}, type(value), {value}})});
  return value;
}

Reg CodeBuilder::combine_all(ScalarOp combine, std::span<const Reg> values) {
  if (values.size() == 1) return values[0];
  const size_t half = values.size() / 2;
  return apply(combine, {combine_all(combine, values.first(half)), combine_all(combine, values.subspan(half))});
}

Reg CodeBuilder::both(Reg left, Reg right) {
  if (left == kNoReg || left == right) return right;
  return right == kNoReg ? left : apply(ScalarOp::And, {left, right});
}

Reg CodeBuilder::variable(Reg initial) { return append({ins::Variable{}, type(initial), {initial}}); }
Reg CodeBuilder::read(Reg variable) { return append({ins::Read{}, type(variable), {variable}}); }

void CodeBuilder::write(Reg variable, Reg value) {
  append({ins::Write{}, {}, {variable, widen(value, type(variable).lanes)}});
}

void CodeBuilder::block(const std::function<void()>& body) {
  scopes_.emplace_back();
  body();
  scopes_.pop_back();
  append({ins::End{}});
}

void CodeBuilder::loop(const Expr& start, const Expr& stop, const std::function<void(const Expr&)>& body, int unroll,
                       const std::optional<Expr>& limit) {
  if (known_at_most(stop, start)) return;
  if (stop - start == 1) return body(start);
  const Reg counter = append({ins::Loop{unroll}, {index_dtype()}, {index(start), index(stop), index(1)}});
  block([&] { body(name(counter, limit.value_or(stop))); });
}

void CodeBuilder::when(Reg condition, const std::function<void()>& body) {
  if (condition == kNoReg) return body();
  FUSILE_CHECK(type(condition) == Type{DType::Bool});
  append({ins::If{}, {}, {condition}});
  block(body);
}

}  // namespace fusile
