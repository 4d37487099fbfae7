#include "backend/cpu/llvm/ir_writer.h"

#include <array>
#include <bit>
#include <cinttypes>
#include <cstdio>

#include "support/text.h"

namespace fusile::cpu {
namespace {

/// LLVM spells a constant of either floating-point type by the bits of a double.
std::string spell(Scalar value) {
  if (const auto* integer = std::get_if<int64_t>(&value)) return text(*integer);
  std::array<char, 19> digits{};
  std::snprintf(digits.data(), digits.size(), "0x%016" PRIX64, std::bit_cast<uint64_t>(std::get<double>(value)));
  return digits.data();
}

}  // namespace

std::string IrType::mangled() const {
  const std::string prefix = lanes == 1 ? "" : text('v', lanes);
  if (element == "float") return prefix + "f32";
  if (element == "double") return prefix + "f64";
  return prefix + element;
}

std::string to_text(const IrType& type) {
  return type.lanes == 1 ? type.element : text('<', type.lanes, " x ", type.element, '>');
}

IrType ir_type(Type type) {
  switch (type.dtype) {
    case DType::Bool:
      return {"i1", type.lanes};
    case DType::Float32:
      return {"float", type.lanes};
    case DType::Float64:
      return {"double", type.lanes};
    default:
      return {text('i', 8 * byte_size(type.dtype)), type.lanes};
  }
}

std::string to_text(const IrValue& value) { return text(value.type, ' ', value.name); }

IrValue literal(const IrType& type, Scalar value) {
  if (type.lanes == 1) return {type, spell(value)};
  return {type, text('<', join(std::vector(type.lanes, text(type.element, ' ', spell(value)))), '>')};
}

IrValue literals(const IrType& type, const std::vector<int>& values) {
  return {type, text('<', type.element, ' ', join(values, text(", ", type.element, ' ')), '>')};
}

std::string IrWriter::finish() && { return text_ + join(declarations_, ""); }

void IrWriter::line(std::string_view content) { text_.append(content).push_back('\n'); }

void IrWriter::statement(std::string_view content) { line(text("  ", content)); }

IrValue IrWriter::define(IrType type, std::string_view instruction) {
  IrValue result{std::move(type), text("%v", registers_++)};
  statement(text(result.name, " = ", instruction));
  return result;
}

IrValue IrWriter::binary(std::string_view opcode, const IrValue& left, const IrValue& right) {
  return define(left.type, text(opcode, ' ', left, ", ", right.name));
}

IrValue IrWriter::binary(std::string_view opcode, const IrValue& left, Scalar right) {
  return binary(opcode, left, literal(left.type, right));
}

IrValue IrWriter::compare(std::string_view predicate, const IrValue& left, const IrValue& right) {
  return {left.type.with("i1"), binary(predicate, left, right).name};
}

IrValue IrWriter::select(const IrValue& condition, const IrValue& if_true, const IrValue& if_false) {
  return define(if_true.type, text("select ", condition, ", ", if_true, ", ", if_false));
}

IrValue IrWriter::cast(std::string_view opcode, const IrValue& value, std::string element) {
  if (value.type.element == element) return value;
  const IrType type = value.type.with(std::move(element));
  return define(type, text(opcode, ' ', value, " to ", type));
}

IrValue IrWriter::bitcast(const IrValue& value, const IrType& type) {
  return define(type, text("bitcast ", value, " to ", type));
}

IrValue IrWriter::extract(const IrValue& vector, int lane) {
  if (vector.type.lanes == 1) return vector;
  return define({vector.type.element}, text("extractelement ", vector, ", i32 ", lane));
}

IrValue IrWriter::insert(const IrValue& vector, const IrValue& value, int lane) {
  if (vector.type.lanes == 1) return value;
  return define(vector.type, text("insertelement ", vector, ", ", value, ", i32 ", lane));
}

IrValue IrWriter::splat(const IrValue& scalar, int lanes) {
  if (scalar.type.lanes == lanes) return scalar;
  const IrValue undefined{{scalar.type.element, lanes}, "undef"};
  return define(undefined.type, text("shufflevector ", insert(undefined, scalar, 0), ", ", undefined, ", ",
                                     undefined.type.with("i32"), " zeroinitializer"));
}

IrValue IrWriter::zeros(const IrType& type) {
  const std::string name = text("@zeros.", type.mangled());
  declarations_.insert(text(name, " = private constant ", type, " zeroinitializer, align 64\n"));
  return {{text(type, '*')}, name};
}

IrValue IrWriter::call(const IrType& result, std::string_view function, const std::vector<IrValue>& arguments) {
  std::vector<IrType> types;
  types.reserve(arguments.size());
  for (const IrValue& argument : arguments) types.push_back(argument.type);
  declarations_.insert(text("declare ", result, " @", function, '(', join(types), ")\n"));
  const std::string instruction = text("call ", result, " @", function, '(', join(arguments), ')');
  if (result.element != "void") return define(result, instruction);
  statement(instruction);
  return {};
}

IrValue IrWriter::divide(std::string_view opcode, const IrValue& dividend, const IrValue& divisor) {
  const IrType& type = dividend.type;
  const std::string function = text(type, " @", opcode, '.', type);
  std::string lines = text("define internal ", function, '(', type, " %top, ", type, " %bottom) ");
  lines += "alwaysinline nounwind readnone speculatable willreturn {\n";
  lines += text("  %zero = icmp eq ", type, " %bottom, 0\n");
  lines += text("  %safe = select i1 %zero, ", type, " 1, ", type, " %bottom\n");
  lines += text("  %result = ", opcode, ' ', type, " %top, %safe\n  ret ", type, " %result\n}\n");
  declarations_.insert(std::move(lines));
  return define(type, text("call ", function, '(', dividend, ", ", divisor, ')'));
}

}  // namespace fusile::cpu
