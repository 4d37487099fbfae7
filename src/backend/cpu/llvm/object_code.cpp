#include "backend/cpu/llvm/object_code.h"

#include <llvm-c/Analysis.h>
#include <llvm-c/Error.h>
#include <llvm-c/IRReader.h>
#include <llvm-c/Support.h>
#include <llvm-c/Target.h>
#include <llvm-c/TargetMachine.h>
#include <llvm-c/Transforms/PassBuilder.h>
#include <llvm/Config/llvm-config.h>

#include <array>
#include <mutex>

#include "backend/cpu/llvm/llvm_handle.h"
#include "support/cache.h"
#include "support/error.h"

namespace fusile::cpu {
namespace {

using TargetMachine = Handle<LLVMTargetMachineRef, LLVMDisposeTargetMachine>;
using Module = Handle<LLVMModuleRef, LLVMDisposeModule>;
using MemoryBuffer = Handle<LLVMMemoryBufferRef, LLVMDisposeMemoryBuffer>;

const char* triple_of(const CpuInfo& processor) {
  return processor.is_arm() ? "aarch64-unknown-linux-gnu" : "x86_64-unknown-linux-gnu";
}

/// The source is already vectorised and simplified. InstCombine is left out on purpose: it narrows float32 arithmetic
/// between float16 conversions to `half`, which most processors then run one lane at a time.
constexpr const char* kPasses =
    "function(mem2reg,early-cse,simplifycfg,loop-mssa(loop-rotate,licm),adce),always-inline";
/// Strength reduction takes a tenth of the compile time, to save address arithmetic that vector work hides anyway.
/// This copy of LLVM is private, so its options affect nobody else.
constexpr std::array kOptions{"fusile", "-disable-lsr"};

void check(LLVMErrorRef error) {
  if (error == nullptr) return;
  const Handle<char*, LLVMDisposeErrorMessage> message(LLVMGetErrorMessage(error));
  FUSILE_FAIL("LLVM: ", message.get());
}

/// Runs a call that returns true on failure, and explains itself through its argument.
void check_call(const auto& call, std::string_view context) {
  char* explanation = nullptr;
  const bool failed = call(&explanation);
  const Message message(explanation);
  if (failed) FUSILE_FAIL("LLVM: ", message.get(), "\n", context);
}

void initialise_llvm() {
  static std::once_flag initialised;
  std::call_once(initialised, [] {
    for (const auto initialise :
         {LLVMInitializeX86TargetInfo, LLVMInitializeX86Target, LLVMInitializeX86TargetMC, LLVMInitializeX86AsmPrinter,
          LLVMInitializeAArch64TargetInfo, LLVMInitializeAArch64Target, LLVMInitializeAArch64TargetMC,
          LLVMInitializeAArch64AsmPrinter})
      initialise();
    LLVMParseCommandLineOptions(kOptions.size(), kOptions.data(), nullptr);
  });
}

TargetMachine make_machine(const CpuInfo& processor) {
  const char* triple = triple_of(processor);
  LLVMTargetRef target = nullptr;
  check_call([&](char** why) { return LLVMGetTargetFromTriple(triple, &target, why); }, triple);
  return TargetMachine(LLVMCreateTargetMachine(target, triple, processor.name.c_str(), processor.features.c_str(),
                                               LLVMCodeGenLevelDefault, LLVMRelocPIC, LLVMCodeModelSmall));
}

Module parse(const std::string& source, LLVMContextRef context) {
  LLVMMemoryBufferRef buffer = LLVMCreateMemoryBufferWithMemoryRange(source.c_str(), source.size(), "kernel", 1);
  LLVMModuleRef parsed = nullptr;
  check_call([&](char** why) { return LLVMParseIRInContext(context, buffer, &parsed, why); }, source);
  Module module(parsed);
  check_call([&](char** why) { return LLVMVerifyModule(parsed, LLVMReturnStatusAction, why); }, source);
  return module;
}

std::string run_llvm(const std::string& source, const CpuInfo& processor) {
  const TargetMachine machine = make_machine(processor);
  const Handle<LLVMContextRef, LLVMContextDispose> context(LLVMContextCreate());
  const Module module = parse(source, context.get());
  const Handle<LLVMTargetDataRef, LLVMDisposeTargetData> layout(LLVMCreateTargetDataLayout(machine.get()));
  LLVMSetTarget(module.get(), triple_of(processor));
  LLVMSetModuleDataLayout(module.get(), layout.get());

  const Handle<LLVMPassBuilderOptionsRef, LLVMDisposePassBuilderOptions> options(LLVMCreatePassBuilderOptions());
  check(LLVMRunPasses(module.get(), kPasses, machine.get(), options.get()));

  LLVMMemoryBufferRef object = nullptr;
  check_call(
      [&](char** why) {
        return LLVMTargetMachineEmitToMemoryBuffer(machine.get(), module.get(), LLVMObjectFile, why, &object);
      },
      source);
  const MemoryBuffer owner(object);
  return {LLVMGetBufferStart(object), LLVMGetBufferSize(object)};
}

}  // namespace

std::string compile_object(const std::string& source, const CpuInfo& processor) {
  initialise_llvm();
  const std::string key = text("LLVM " LLVM_VERSION_STRING " PIC ", kPasses, ' ', kOptions[1], ' ', processor.name, ' ',
                               processor.features, '\n', source);
  return Cache::from_environment().find_or_make(key, [&] { return run_llvm(source, processor); });
}

std::string_view llvm_version() { return LLVM_VERSION_STRING; }

}  // namespace fusile::cpu
