#pragma once

#include <string>
#include <string_view>

#include "backend/cpu/cpu_info.h"

namespace fusile::cpu {

/// The ELF object for a module of LLVM IR, from the cache if it is there. Any number of threads may compile at once.
std::string compile_object(const std::string& source, const CpuInfo& processor);

std::string_view llvm_version();

}  // namespace fusile::cpu
