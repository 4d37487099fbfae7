#pragma once

#include <string>
#include <string_view>

namespace fusile::cpu {

/// What code is generated for, in LLVM's terms.
struct CpuInfo {
  std::string triple;
  std::string name;
  /// Such as "+avx2,-avx512f". They override the name, so a processor that is newer than LLVM still gets its vectors.
  std::string features;

  bool is_x86() const { return triple.starts_with("x86_64"); }
  bool has(std::string_view feature) const;
  /// How many float32 values a vector register holds.
  int lanes() const;
};

CpuInfo host_cpu();

}  // namespace fusile::cpu
