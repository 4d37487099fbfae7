#include "runtime/cpu/instruction_sets.h"

#include <algorithm>
#include <vector>

#include "runtime/cpu/kernel.h"
#include "support/error.h"

namespace fusile::cpu {
namespace {

bool has_own_features(std::string_view name) {
#ifdef __x86_64__
  if (name == "avx2")
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2");
  if (name == "avx512")
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl");
  if (name == "avx512-vnni") return __builtin_cpu_supports("avx512vnni");
  if (name == "avx512-bf16") return __builtin_cpu_supports("avx512bf16");
  return name == "amx" && may_use_tiles();
#else
  return name == "neon";
#endif
}

}  // namespace

const InstructionSet& instruction_set(std::string_view name) {
  std::vector<std::string_view> names;
  for (const InstructionSet& set : kInstructionSets) {
    if (names.emplace_back(set.name) == name) return set;
  }
  throw Error(text("there is no target '", name, "'. The targets are ", join(names)));
}

bool runs_here(const InstructionSet& set) {
  return (set.extends.empty() || runs_here(instruction_set(set.extends))) && has_own_features(set.name);
}

const InstructionSet* best_instruction_set() {
  const auto* found = std::ranges::find_if(kInstructionSets, runs_here);
  return found == kInstructionSets.end() ? nullptr : found;
}

}  // namespace fusile::cpu
