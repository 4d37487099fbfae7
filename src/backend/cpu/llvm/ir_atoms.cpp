#include "backend/cpu/llvm/ir_atoms.h"

#include <algorithm>

#include "backend/cpu/atoms.h"
#include "support/text.h"

namespace fusile::cpu {
namespace {

std::string multiplication_of(const ins::DotWords& elements) {
  if (elements.left == DType::BFloat16) return "tdpbf16ps";
  const auto sign = [](DType dtype) { return dtype == DType::UInt8 ? 'u' : 's'; };
  return text("tdpb", sign(elements.left), sign(elements.right), 'd');
}

}  // namespace

// The intrinsics have LLVM 14's signatures, which later versions upgrade as they read them.
IrValue write_dot_words(IrWriter& ir, const ins::DotWords& dot, const IrValue& sums, const IrValue& left,
                        const IrValue& right) {
  const int bits = 32 * sums.type.lanes;
  if (dot.left == DType::BFloat16)
    return ir.call(sums.type, text("llvm.x86.avx512bf16.dpbf16ps.", bits), {sums, left, right});
  if (dot.left == DType::Int16) {
    const IrType halves{"i16", 2 * sums.type.lanes};
    return ir.binary(
        "add", sums,
        ir.call(sums.type, "llvm.x86.avx2.pmadd.wd", {ir.bitcast(left, halves), ir.bitcast(right, halves)}));
  }
  // The unsigned factor comes first.
  const bool in_order = dot.left == DType::UInt8;
  return ir.call(sums.type, text("llvm.x86.avx512.vpdpbusd.", bits),
                 {sums, in_order ? left : right, in_order ? right : left});
}

void write_square(IrWriter& ir, const ins::Square& square, const std::vector<IrValue>& memory) {
  const bool multiplies = square.kind == ins::Square::Kind::Multiply;
  std::vector<IrValue> arguments;
  for (int i = 0; i < (multiplies ? 3 : 1); ++i) arguments.push_back(literal({"i8"}, square.squares[i]));
  arguments.insert(arguments.end(), memory.begin(), memory.end());
  constexpr std::array kNames{"tilezero", "tileloadd64", "tileloaddt164", "tilestored64"};
  ir.call({"void"},
          "llvm.x86." + (multiplies ? multiplication_of(square.elements) : kNames[static_cast<int>(square.kind)]),
          arguments);
}

void configure_squares(IrWriter& ir) {
  // The palette is in byte 0, the bytes in a row of each register in 16-bit fields from 16, and its rows from 48.
  std::vector<int> bytes(64);
  bytes[0] = 1;
  for (int square = 0; square < 8; ++square) {
    bytes[16 + 2 * square] = 4 * kSquare;
    bytes[48 + square] = kSquare;
  }
  const IrType type{"i8", 64};
  const IrValue slot = ir.define({text(type, '*')}, text("alloca ", type, ", align 64"));
  ir.statement(text("store volatile ", literals(type, bytes), ", ", slot, ", align 64"));
  ir.call({"void"}, "llvm.x86.ldtilecfg", {ir.cast("bitcast", slot, "i8*")});
}

void release_squares(IrWriter& ir) { ir.call({"void"}, "llvm.x86.tilerelease", {}); }

}  // namespace fusile::cpu
