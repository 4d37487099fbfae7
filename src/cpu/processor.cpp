#include "cpu/processor.h"

#include <llvm-c/TargetMachine.h>

#include "cpu/llvm_handle.h"
#include "support/text.h"

namespace fusile::cpu {

bool Processor::has(std::string_view feature) const {
  return text(',', features, ',').find(text(",+", feature, ',')) != std::string::npos;
}

int Processor::lanes() const {
  if (has("avx512f")) return 16;
  return has("avx") ? 8 : 4;
}

Processor host_processor() {
  return {Message(LLVMGetDefaultTargetTriple()).get(), Message(LLVMGetHostCPUName()).get(),
          Message(LLVMGetHostCPUFeatures()).get()};
}

}  // namespace fusile::cpu
