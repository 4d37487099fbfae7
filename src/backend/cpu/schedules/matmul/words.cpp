#include "backend/cpu/schedules/matmul/words.h"

namespace fusile::cpu {

bool biases_rows(const Gemm& gemm, const Atom& atom) {
  return atom.element == DType::Int8 && !atom.has_tiles && gemm.narrow_dtype(0) == gemm.narrow_dtype(1);
}

DType element_of(const Gemm& gemm, const Atom& atom, int side) {
  if (atom.elements() == 1) return gemm.dtype();
  return atom.element == DType::Int8 ? gemm.narrow_dtype(side) : atom.element;
}

/// `words` divides the number of those that are read.
Reg WordReader::elements(const Emitter& place, const Expr& positions, int64_t words) const {
  const Atom& atom = blocking_.atom;
  const Expr count = blocking_.gemm.count(line_.axes());
  const bool fits = exact_div(count, atom.elements() * (atom.has_tiles ? kSquare : words)).has_value();
  const Reg mask = fits || atom.elements() * words == 1 ? kNoReg : code_.less(positions, count);
  Emitter point = place.at(line_.axes(), positions, mask);
  if (atom.elements() == 1) return point.value(factor_.value);
  const Reg value = code_.cast(point.value(factor_.narrow), element_of(blocking_.gemm, atom, side_));
  if (mask == kNoReg) return value;
  return code_.apply(ScalarOp::Select, {mask, value, code_.constant(int64_t{0}, code_.type(value))});
}

Reg WordReader::biased(Reg words) const {
  if (side_ != blocking_.of_rows || !biases_rows(blocking_.gemm, blocking_.atom)) return words;
  return code_.apply(ScalarOp::Xor, {words, code_.constant(int64_t{0x80808080}, {DType::Int32})});
}

Reg WordReader::along(const Emitter& place, const Expr& step, int lanes) const {
  const int count = lanes * blocking_.atom.elements();
  const Reg value = elements(place, first_element(step) + CodeBuilder::lane(count), lanes);
  return biased(code_.reinterpret(code_.widen(value, count), blocking_.word_dtype()));
}

Reg WordReader::across(const Emitter& place, const Expr& step) const {
  const int count = blocking_.atom.elements();
  if (count == 1) return elements(place, first_element(step), 1);
  const auto number = [&](int64_t value) { return code_.constant(value, {DType::Int32}); };
  const int bits = 32 / count;
  std::vector<Reg> fields;
  for (int i = 0; i < count; ++i) {
    const Reg value = elements(place, first_element(step) + i, 1);
    const Reg wide = code_.cast(code_.bitcast(value, integer_as_wide_as(code_.type(value).dtype)), DType::Int32);
    fields.push_back(code_.apply(
        ScalarOp::Shl, {code_.apply(ScalarOp::And, {wide, number((1 << bits) - 1)}), number(int64_t{i} * bits)}));
  }
  return biased(code_.combine_all(ScalarOp::Or, fields));
}

Reg WordReader::whole(const Emitter& place, const Expr& step) const {
  const int count = blocking_.atom.elements();
  const int lanes = blocking_.lanes * count;
  const Reg value = elements(place, first_element(step) + mod(CodeBuilder::lane(lanes), count), 1);
  return code_.reinterpret(code_.widen(value, lanes), blocking_.word_dtype());
}

Expr WordReader::offset(const Emitter& place, const Expr& step) const {
  return place.at(line_.axes(), first_element(step)).locate(factor_.load.offset);
}

}  // namespace fusile::cpu
