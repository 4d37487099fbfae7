#pragma once

#include <memory>
#include <string>

#include "backend/cpu/cpu_info.h"

struct LLVMOrcOpaqueLLJIT;

namespace fusile::cpu {

/// An LLVM module, compiled and loaded for as long as this lives. Modules share nothing, so any number of threads may
/// compile at once.
class MachineCode {
 public:
  MachineCode(const std::string& source, const CpuInfo& processor);
  void* function(const std::string& name) const;

 private:
  std::shared_ptr<LLVMOrcOpaqueLLJIT> jit_;
};

std::string_view llvm_version();

}  // namespace fusile::cpu
