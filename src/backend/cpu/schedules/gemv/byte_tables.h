#pragma once

#include <array>

#include "kernel/code/builder.h"

// AVX2 takes two slow permutations and a blend to look up 8 floats in a table of 16. But a bfloat16 is two bytes, and
// one fast shuffle looks up 32 of either.

namespace fusile::cpu {

constexpr int kByteLanes = 32;
/// The vectors of float32 that so many weights fill.
constexpr int kVectorsOfBytes = 4;

struct ByteTable {
  Reg low;
  Reg high;
};

/// Of 16 float32 values that are exact in bfloat16.
ByteTable split_table(CodeBuilder& code, Reg table);

/// The values that the low four bits of the codes choose.
std::array<Reg, kVectorsOfBytes> look_up(CodeBuilder& code, const ByteTable& table, Reg codes);

/// Which of the codes each lane of that result is for. No lane leaves its half of the register, which would be slow.
std::vector<int> codes_in_vector(int vector);

}  // namespace fusile::cpu
