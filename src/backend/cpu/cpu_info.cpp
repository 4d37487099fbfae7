#include "backend/cpu/cpu_info.h"

#include <llvm-c/TargetMachine.h>

#include "backend/cpu/llvm/llvm_handle.h"
#include "support/text.h"

namespace fusile::cpu {

bool CpuInfo::has(std::string_view feature) const {
  return text(',', features, ',').find(text(",+", feature, ',')) != std::string::npos;
}

int CpuInfo::lanes() const {
  if (has("avx512f")) return 16;
  return has("avx") ? 8 : 4;
}

CpuInfo host_cpu() {
  return {Message(LLVMGetDefaultTargetTriple()).get(), Message(LLVMGetHostCPUName()).get(),
          Message(LLVMGetHostCPUFeatures()).get()};
}

}  // namespace fusile::cpu
