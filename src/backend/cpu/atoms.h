#pragma once

#include <array>
#include <string_view>

#include "support/dtype.h"

namespace fusile::cpu {

/// An instruction that the blocked product multiplies with. Its operands are 32-bit *words*, each with some consecutive
/// elements of the depth. A lane adds the dot product of two words to its sum. For bfloat16:
///
///     sum[lane] += row[2k] * column[lane][2k] + row[2k + 1] * column[lane][2k + 1]
///
/// So a step of the depth is a word whatever the atom, and blocks and panels look the same for all. Where the processor
/// lacks the feature, or the vectors have another width, plain instructions do the same.
struct Atom {
  std::string_view feature;  ///< in LLVM's terms
  DType product;             ///< the dtype of the Dots that it serves
  DType element;             ///< within a word. Int8 stands for UInt8 too.
  int lanes;
  /// Its peak in multiply-adds, as a multiple of the additions in a vector of `lanes`.
  int rate;
  /// It multiplies squares of 16 by 16 words, which it loads from memory into registers of its own.
  bool has_tiles;

  int elements() const { return 4 / byte_size(element); }
};

/// The first is for any sums, with their factors widened as they are packed. Schedules name an atom by its position.
// clang-format off
inline constexpr auto kAtoms = std::to_array<Atom>({
    // feature     product          element        lanes rate tiles
    {"fma",        DType::Float32,  DType::Float32,   0,  1, false},
    {"avx2",       DType::Int32,    DType::Int16,     8,  2, false},
    {"avxvnni",    DType::Int32,    DType::Int8,      8,  4, false},
    {"avx512vnni", DType::Int32,    DType::Int8,     16,  4, false},
    {"avx512bf16", DType::BFloat16, DType::BFloat16, 16,  2, false},
    {"amx-int8",   DType::Int32,    DType::Int8,     16, 32, true},
    {"amx-bf16",   DType::BFloat16, DType::BFloat16, 16, 16, true},
});
// clang-format on

/// The rows of a square, and the words in each.
constexpr int kSquare = 16;

}  // namespace fusile::cpu
