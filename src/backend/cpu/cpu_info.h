#pragma once

#include <string>
#include <string_view>

#include "backend/cpu/atoms.h"
#include "kernel/target_info.h"
#include "runtime/cpu/instruction_sets.h"

namespace fusile::cpu {

/// An x86-64 or AArch64 processor. Its name and features are in LLVM's terms.
struct CpuInfo {
  std::string name;
  /// Such as "+avx2,-avx512f". They override the name, so a processor that is newer than LLVM still gets its vectors.
  std::string features;
  /// Of the machine, however few of them the process may use, so that results do not depend on that.
  int cores = 1;
  int64_t core_cache_bytes = 512 << 10;
  int64_t shared_cache_bytes = 32 << 20;

  bool has(std::string_view feature) const;
  bool is_arm() const { return has("neon"); }
  /// How many float32 values a vector register holds.
  int lanes() const { return has("avx512f") ? 16 : has("avx") ? 8 : 4; }
  int vector_registers() const { return has("avx512f") || is_arm() ? 32 : 16; }
  int lanes(const Atom& atom) const { return atom.lanes > 0 ? atom.lanes : lanes(); }
  /// The most vectors in a row of a tile. An eighth of the registers hold a step of the columns.
  int panel_vectors(const Atom& atom) const { return atom.has_tiles ? 2 : vector_registers() / 8; }
};

CpuInfo host_cpu();
/// Any processor with those instructions. It has this machine's cores, and its caches if the set is its best.
CpuInfo cpu_with(const InstructionSet& set);

TargetInfo describe(const CpuInfo& processor);

// Every threshold of the schedules that depends on the machine.

/// A kept row should stay in a core's own cache, beside what streams through.
inline int64_t keep_bytes(const TargetInfo& cpu) { return cpu.core_cache_bytes / 2; }

/// A kernel that moves this much would push its own output out of the last-level cache before anything reads it.
/// A higher limit gains a quarter just above this one if the cache is the kernel's alone, and loses as much if not.
double streaming_bytes(const TargetInfo& cpu);

/// A kernel that moves less is likely to find its inputs in a cache.
inline double cached_bytes(const TargetInfo& cpu) { return streaming_bytes(cpu) / 2; }

/// Work is cut finer if it has fewer tasks than this.
inline int64_t few_tasks(const TargetInfo& cpu) { return std::clamp(cpu.cores, 16, 128); }

/// What one core takes, on data that is in its own cache.
double seconds_on_one_core(double instructions, double bytes);

}  // namespace fusile::cpu
