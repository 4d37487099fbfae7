#pragma once

#include <set>
#include <string>
#include <vector>

#include "kernel/code/code.h"

namespace fusile::cpu {

/// A type of LLVM IR.
struct IrType {
  std::string element;  ///< such as "float", "i1" or "i8*"
  int lanes = 1;

  IrType with(std::string other_element) const { return {std::move(other_element), lanes}; }
  /// As it is spelled in the name of an overloaded intrinsic, such as "v8f32".
  std::string mangled() const;
};
std::string to_text(const IrType& type);

/// The 16-bit floats are held as i16, and a bool as i1.
IrType ir_type(Type type);

/// A register or a constant.
struct IrValue {
  IrType type;
  std::string name;
  bool is_constant() const { return !name.starts_with('%'); }
};
/// The type and the name, as an operand is written.
std::string to_text(const IrValue& value);

/// The same integer, or floating-point number, in every lane.
IrValue literal(const IrType& type, Scalar value);
/// One integer for each lane.
IrValue literals(const IrType& type, const std::vector<int>& values);

/// Writes the text of an LLVM module, line by line.
class IrWriter {
 public:
  /// The module, with a declaration of every function that it calls.
  std::string finish() &&;

  void line(std::string_view content);
  void statement(std::string_view content);
  /// Gives a fresh name to the result of an instruction.
  IrValue define(IrType type, std::string_view instruction);

  IrValue binary(std::string_view opcode, const IrValue& left, const IrValue& right);
  IrValue binary(std::string_view opcode, const IrValue& left, Scalar right);
  /// `predicate` is such as "icmp slt".
  IrValue compare(std::string_view predicate, const IrValue& left, const IrValue& right);
  IrValue select(const IrValue& condition, const IrValue& if_true, const IrValue& if_false);
  IrValue cast(std::string_view opcode, const IrValue& value, std::string element);
  IrValue bitcast(const IrValue& value, const IrType& type);
  IrValue extract(const IrValue& vector, int lane);
  IrValue insert(const IrValue& vector, const IrValue& value, int lane);
  IrValue splat(const IrValue& scalar, int lanes);
  /// The address of a vector of zeros, at the start of a cache line.
  IrValue zeros(const IrType& type);
  /// Calls an intrinsic or a C function. The result's element may be "void".
  IrValue call(const IrType& result, std::string_view function, const std::vector<IrValue>& arguments);
  /// "udiv" or "urem" of scalars, in a form that can leave a loop. LLVM moves no plain division by a variable, since
  /// it may trap, and so neither what is computed from it.
  IrValue divide(std::string_view opcode, const IrValue& dividend, const IrValue& divisor);

 private:
  std::string text_;
  std::set<std::string> declarations_;
  int registers_ = 0;
};

}  // namespace fusile::cpu
