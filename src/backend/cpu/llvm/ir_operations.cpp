#include "backend/cpu/llvm/ir_operations.h"

#include <cmath>
#include <map>

#include "support/error.h"

namespace fusile::cpu {
namespace {

bool is_signed(DType dtype) { return is_integer(dtype) && dtype != DType::UInt8; }

IrValue zero(const IrType& type) { return {type, "zeroinitializer"}; }

IrValue intrinsic(IrWriter& ir, std::string_view name, const std::vector<IrValue>& operands) {
  return ir.call(operands[0].type, text("llvm.", name, '.', operands[0].type.mangled()), operands);
}

IrValue is_nan(IrWriter& ir, const IrValue& value) { return ir.compare("fcmp uno", value, value); }

IrValue call_per_lane(IrWriter& ir, std::string_view function, const std::vector<IrValue>& operands) {
  IrValue result = zero(operands[0].type);
  for (int lane = 0; lane < result.type.lanes; ++lane) {
    std::vector<IrValue> arguments;
    arguments.reserve(operands.size());
    for (const IrValue& operand : operands) arguments.push_back(ir.extract(operand, lane));
    result = ir.insert(result, ir.call({result.type.element}, function, arguments), lane);
  }
  return result;
}

/// The first select is x86's own minimum or maximum, which passes on a NaN in `second` only. A constant goes first,
/// where the test for NaN folds away.
IrValue float_extremum(IrWriter& ir, std::string_view predicate, IrValue first, IrValue second) {
  if (second.is_constant()) std::swap(first, second);
  const IrValue chosen = ir.select(ir.compare(predicate, first, second), first, second);
  return ir.select(is_nan(ir, first), first, chosen);
}

/// LLVM 14 holds that a quotient of two numbers that are not below zero is not below zero either, though 1 / -0 is
/// (llvm/llvm-project#58046). The fence hides the division from that analysis, and becomes no instruction.
IrValue float_quotient(IrWriter& ir, const IrValue& dividend, const IrValue& divisor) {
  return intrinsic(ir, "arithmetic.fence", {ir.binary("fdiv", dividend, divisor)});
}

IrValue float_operation(IrWriter& ir, ScalarOp op, DType dtype, const std::vector<IrValue>& operands) {
  using enum ScalarOp;
  static const std::map<ScalarOp, std::string_view> kOpcodes = {{Add, "fadd"},    {Sub, "fsub"},    {Mul, "fmul"},
                                                                {Eq, "fcmp oeq"}, {Ne, "fcmp une"}, {Lt, "fcmp olt"},
                                                                {Le, "fcmp ole"}};
  static const std::map<ScalarOp, std::string_view> kIntrinsics = {
      {Abs, "fabs"},  {Fma, "fma"},     {Sqrt, "sqrt"},      {Floor, "floor"},
      {Ceil, "ceil"}, {Trunc, "trunc"}, {Round, "nearbyint"}};
  if (op == Neg) return ir.define(operands[0].type, text("fneg ", operands[0]));
  if (op == Div) return float_quotient(ir, operands[0], operands[1]);
  if (op == Min || op == Max) return float_extremum(ir, op == Min ? "fcmp olt" : "fcmp ogt", operands[0], operands[1]);
  if (is_comparison(op)) return ir.compare(kOpcodes.at(op), operands[0], operands[1]);
  if (kOpcodes.contains(op)) return ir.binary(kOpcodes.at(op), operands[0], operands[1]);
  if (kIntrinsics.contains(op)) return intrinsic(ir, kIntrinsics.at(op), operands);
  return call_per_lane(ir, text(info(op).name, dtype == DType::Float32 ? "f" : ""), operands);
}

IrValue integer_operation(IrWriter& ir, ScalarOp op, DType dtype, const std::vector<IrValue>& operands) {
  using enum ScalarOp;
  static const std::map<ScalarOp, std::string_view> kOpcodes = {{Add, "add"}, {Sub, "sub"}, {Mul, "mul"}, {And, "and"},
                                                                {Or, "or"},   {Xor, "xor"}, {Shl, "shl"}};
  const IrValue& left = operands.front();
  const IrValue& right = operands.back();
  const char sign = is_signed(dtype) ? 's' : 'u';
  switch (op) {
    case Neg:
      return ir.binary("sub", zero(left.type), left);
    case Abs:
      return is_signed(dtype) ? intrinsic(ir, "abs", {left, literal({"i1"}, 0)}) : left;
    case Not:
      return ir.binary("xor", left, -1);
    case Div:
    case Rem:
      return ir.binary(text(sign, op == Div ? "div" : "rem"), left, right);
    case Shr:
      return ir.binary(is_signed(dtype) ? "ashr" : "lshr", left, right);
    case Min:
    case Max:
      return intrinsic(ir, text(sign, op == Min ? "min" : "max"), operands);
    case Eq:
    case Ne:
      return ir.compare(op == Eq ? "icmp eq" : "icmp ne", left, right);
    case Lt:
    case Le:
      return ir.compare(text("icmp ", sign, op == Lt ? "lt" : "le"), left, right);
    default:
      FUSILE_CHECK(kOpcodes.contains(op), info(op).name, " of ", dtype);
      return ir.binary(kOpcodes.at(op), left, right);
  }
}

/// Rounds to nearest even while dropping the low `bits` of an integer.
IrValue shift_right_rounding(IrWriter& ir, const IrValue& value, int bits) {
  const IrValue odd = ir.binary("and", ir.binary("lshr", value, bits), 1);
  return ir.binary("lshr", ir.binary("add", ir.binary("add", value, (1 << (bits - 1)) - 1), odd), bits);
}

IrValue widen_bfloat16(IrWriter& ir, const IrValue& bits) {
  return ir.cast("bitcast", ir.binary("shl", ir.cast("zext", bits, "i32"), 16), "float");
}

IrValue round_to_bfloat16(IrWriter& ir, const IrValue& value) {
  const IrValue rounded = shift_right_rounding(ir, ir.cast("bitcast", value, "i32"), 16);
  return ir.cast("trunc", ir.select(is_nan(ir, value), literal(rounded.type, 0x7fc0), rounded), "i16");
}

/// Without these, LLVM would call a run-time library that the process may lack.
bool converts_float16(const CpuInfo& processor) { return processor.has("f16c"); }

IrValue widen_float16(IrWriter& ir, const CpuInfo& processor, const IrValue& bits) {
  if (converts_float16(processor)) return ir.cast("fpext", ir.cast("bitcast", bits, "half"), "float");
  // Move the fields into place, and let a multiplication correct the exponent's bias and normalise subnormals.
  const IrValue moved = ir.binary("and", ir.binary("shl", ir.cast("sext", bits, "i32"), 13), ~0x70000000);
  const IrValue finite = ir.binary("fmul", ir.cast("bitcast", moved, "float"), 0x1p112);
  const IrValue special = ir.cast("bitcast", ir.binary("or", moved, 0x7f800000), "float");
  return ir.select(ir.compare("fcmp olt", intrinsic(ir, "fabs", {finite}), literal(finite.type, 0x1p16)), finite,
                   special);
}

IrValue round_to_float16(IrWriter& ir, const CpuInfo& processor, const IrValue& value) {
  if (converts_float16(processor)) return ir.cast("bitcast", ir.cast("fptrunc", value, "half"), "i16");
  const IrValue magnitude = intrinsic(ir, "fabs", {value});
  const auto below = [&](double limit) { return ir.compare("fcmp olt", magnitude, literal(value.type, limit)); };
  const IrValue normal =
      shift_right_rounding(ir, ir.binary("sub", ir.cast("bitcast", magnitude, "i32"), 112 << 23), 13);
  // The last place of 0.5 is that of a subnormal float16, so the addition does the rounding.
  const IrValue subnormal = ir.binary("and", ir.cast("bitcast", ir.binary("fadd", magnitude, 0.5), "i32"), 0x7ff);
  const IrValue special = ir.select(is_nan(ir, value), literal(normal.type, 0x7e00), literal(normal.type, 0x7c00));
  const IrValue bits = ir.select(below(0x1p-14), subnormal, ir.select(below(0x1p16), normal, special));
  const IrValue sign = ir.binary("and", ir.binary("lshr", ir.cast("bitcast", value, "i32"), 16), 0x8000);
  return ir.cast("trunc", ir.binary("or", bits, sign), "i16");
}

/// Eager converts to int32 or int64 (uint8 too goes through int64) and truncates. Out of range, x86 gives the least
/// integer.
IrValue float_to_integer(IrWriter& ir, const IrValue& value, DType to) {
  const int bits = to == DType::Int64 || to == DType::UInt8 ? 64 : 32;
  const IrType wide = value.type.with(text('i', bits));
  const IrValue limit = literal(value.type, std::ldexp(1.0, bits - 1));
  const IrValue fits = ir.compare("fcmp olt", intrinsic(ir, "fabs", {value}), limit);
  const IrValue result =
      ir.select(fits, ir.cast("fptosi", value, wide.element), literal(wide, int64_t{-1} << (bits - 1)));
  return ir.cast("trunc", result, ir_type({to}).element);
}

}  // namespace

IrValue write_operation(IrWriter& ir, ScalarOp op, DType dtype, const std::vector<IrValue>& operands) {
  if (op == ScalarOp::Copy) return operands[0];
  if (op == ScalarOp::Select) return ir.select(operands[0], operands[1], operands[2]);
  FUSILE_CHECK(!is_half(dtype), info(op).name, " of ", dtype);
  return is_float(dtype) ? float_operation(ir, op, dtype, operands) : integer_operation(ir, op, dtype, operands);
}

IrValue truncate_to_bfloat16(IrWriter& ir, const IrValue& value) {
  return ir.cast("trunc", ir.binary("lshr", ir.cast("bitcast", value, "i32"), 16), "i16");
}

IrValue write_cast(IrWriter& ir, const CpuInfo& processor, const IrValue& value, DType from, DType to) {
  if (from == to) return value;
  if (is_half(from)) {
    const IrValue wide = from == DType::Float16 ? widen_float16(ir, processor, value) : widen_bfloat16(ir, value);
    return write_cast(ir, processor, wide, DType::Float32, to);
  }
  if (is_half(to)) {
    const IrValue wide = write_cast(ir, processor, value, from, DType::Float32);
    return to == DType::Float16 ? round_to_float16(ir, processor, wide) : round_to_bfloat16(ir, wide);
  }
  if (to == DType::Bool) return write_operation(ir, ScalarOp::Ne, from, {value, zero(value.type)});
  const std::string element = ir_type({to}).element;
  const bool narrows = byte_size(to) < byte_size(from);
  if (is_float(from) && is_float(to)) return ir.cast(narrows ? "fptrunc" : "fpext", value, element);
  if (is_float(from)) return float_to_integer(ir, value, to);
  if (is_float(to)) return ir.cast(is_signed(from) ? "sitofp" : "uitofp", value, element);
  if (narrows) return ir.cast("trunc", value, element);
  return ir.cast(is_signed(from) ? "sext" : "zext", value, element);
}

IrValue write_lookup(IrWriter& ir, const CpuInfo& processor, const IrValue& table, const IrValue& indices) {
  const IrType type = indices.type.with(table.type.element);
  if (type.element == "i8") return ir.call(type, "llvm.x86.avx2.pshuf.b", {table, indices});
  if (type.lanes == 16 && processor.has("avx512f"))
    return ir.call(type, "llvm.x86.avx512.permvar.sf.512", {table, indices});
  if (type.lanes == 8 && processor.has("avx2")) {
    const auto from_half = [&](const std::vector<int>& lanes) {
      const IrValue half =
          ir.define(type, text("shufflevector ", table, ", ", table, ", ", literals(indices.type, lanes)));
      return ir.call(type, "llvm.x86.avx2.permps", {half, indices});
    };
    const IrValue low = from_half({0, 1, 2, 3, 4, 5, 6, 7});
    const IrValue high = from_half({8, 9, 10, 11, 12, 13, 14, 15});
    return ir.select(ir.compare("icmp slt", ir.binary("shl", indices, 28), zero(indices.type)), high, low);
  }
  const IrValue chosen = ir.binary("and", indices, 15);
  IrValue result = zero(type);
  for (int lane = 0; lane < type.lanes; ++lane)
    result = ir.insert(result,
                       ir.define({type.element}, text("extractelement ", table, ", ", ir.extract(chosen, lane))), lane);
  return result;
}

}  // namespace fusile::cpu
