#pragma once

#include <array>
#include <string_view>

namespace fusile::cpu {

/// What saved kernels are compiled for. Users' files hold the names, so what one stands for never changes.
struct InstructionSet {
  std::string_view name;
  std::string_view processor;  ///< in LLVM's terms, as are the features
  std::string_view features;   ///< beyond those of the set that it extends
  std::string_view extends = {};
};

/// Of two that a processor has, the earlier is faster.
inline constexpr auto kInstructionSets = std::to_array<InstructionSet>({
    {"amx", "x86-64-v4", "+amx-tile,+amx-int8,+amx-bf16", "avx512-bf16"},
    {"avx512-bf16", "x86-64-v4", "+avx512bf16", "avx512-vnni"},
    {"avx512-vnni", "x86-64-v4", "+avx512vnni", "avx512"},
    {"avx512", "x86-64-v4", "+avx512f,+avx512bw,+avx512cd,+avx512dq,+avx512vl", "avx2"},
    {"avx2", "x86-64-v3", "+avx,+avx2,+fma,+f16c"},
    {"neon", "generic", "+neon"},
});

/// Throws Error, which lists them, for any other name.
const InstructionSet& instruction_set(std::string_view name);

bool runs_here(const InstructionSet& set);
/// Null if this processor has none of them.
const InstructionSet* best_instruction_set();

}  // namespace fusile::cpu
