#include "backend/cpu/llvm/jit.h"

#include <llvm-c/Analysis.h>
#include <llvm-c/Error.h>
#include <llvm-c/IRReader.h>
#include <llvm-c/LLJIT.h>
#include <llvm-c/Support.h>
#include <llvm-c/Target.h>
#include <llvm-c/TargetMachine.h>
#include <llvm-c/Transforms/PassBuilder.h>
#include <llvm/Config/llvm-config.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <cerrno>
#include <mutex>
#include <system_error>

#include "backend/cpu/llvm/llvm_handle.h"
#include "support/cache.h"
#include "support/error.h"

namespace fusile::cpu {
namespace {

using TargetMachine = Handle<LLVMTargetMachineRef, LLVMDisposeTargetMachine>;
using Module = Handle<LLVMModuleRef, LLVMDisposeModule>;
using MemoryBuffer = Handle<LLVMMemoryBufferRef, LLVMDisposeMemoryBuffer>;

/// The source is already vectorised and simplified. InstCombine is left out on purpose: it narrows float32 arithmetic
/// between float16 conversions to `half`, which most processors then run one lane at a time.
constexpr const char* kPasses = "function(mem2reg,early-cse,simplifycfg,loop-mssa(loop-rotate,licm),adce)";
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
    LLVMInitializeNativeTarget();
    LLVMInitializeNativeAsmPrinter();
    LLVMParseCommandLineOptions(kOptions.size(), kOptions.data(), nullptr);
  });
}

/// LLVM would report a refusal only as a failure to find the kernel.
void require_executable_memory() {
  const auto bytes = static_cast<size_t>(getpagesize());
  void* page = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const int failure = page == MAP_FAILED || mprotect(page, bytes, PROT_READ | PROT_EXEC) != 0 ? errno : 0;
  if (page != MAP_FAILED) munmap(page, bytes);
  require(failure == 0,
          "Fusile cannot run the code that it generates, since this process may not make memory executable (",
          std::generic_category().message(failure),
          "). SELinux's execmem and systemd's MemoryDenyWriteExecute govern that.");
}

TargetMachine make_machine(const CpuInfo& processor) {
  const char* triple = processor.triple.c_str();
  LLVMTargetRef target = nullptr;
  check_call([&](char** why) { return LLVMGetTargetFromTriple(triple, &target, why); }, triple);
  // The small code model reaches only 2 GB, and the JIT maps code and constants separately.
  return TargetMachine(LLVMCreateTargetMachine(target, triple, processor.name.c_str(), processor.features.c_str(),
                                               LLVMCodeGenLevelDefault, LLVMRelocDefault, LLVMCodeModelJITDefault));
}

Module parse(const std::string& source, LLVMContextRef context) {
  LLVMMemoryBufferRef buffer = LLVMCreateMemoryBufferWithMemoryRange(source.c_str(), source.size(), "kernel", 1);
  LLVMModuleRef parsed = nullptr;
  check_call([&](char** why) { return LLVMParseIRInContext(context, buffer, &parsed, why); }, source);
  Module module(parsed);
  check_call([&](char** why) { return LLVMVerifyModule(parsed, LLVMReturnStatusAction, why); }, source);
  return module;
}

std::string compile_to_object(const std::string& source, const CpuInfo& processor) {
  const TargetMachine machine = make_machine(processor);
  const Handle<LLVMContextRef, LLVMContextDispose> context(LLVMContextCreate());
  const Module module = parse(source, context.get());
  const Handle<LLVMTargetDataRef, LLVMDisposeTargetData> layout(LLVMCreateTargetDataLayout(machine.get()));
  LLVMSetTarget(module.get(), processor.triple.c_str());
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

MachineCode::MachineCode(const std::string& source, const CpuInfo& processor) {
  require_executable_memory();
  initialise_llvm();
  const std::string key = text("LLVM " LLVM_VERSION_STRING " ", kPasses, ' ', kOptions[1], ' ', processor.triple, ' ',
                               processor.name, ' ', processor.features, '\n', source);
  const std::string object =
      Cache::from_environment().find_or_make(key, [&] { return compile_to_object(source, processor); });
  LLVMOrcLLJITRef jit = nullptr;
  check(LLVMOrcCreateLLJIT(&jit, nullptr));
  jit_.reset(jit, [](LLVMOrcLLJITRef owned) { LLVMConsumeError(LLVMOrcDisposeLLJIT(owned)); });

  // Kernels call the C library's math functions.
  LLVMOrcDefinitionGeneratorRef process_symbols = nullptr;
  check(LLVMOrcCreateDynamicLibrarySearchGeneratorForProcess(&process_symbols, LLVMOrcLLJITGetGlobalPrefix(jit),
                                                             nullptr, nullptr));
  LLVMOrcJITDylibRef library = LLVMOrcLLJITGetMainJITDylib(jit);
  LLVMOrcJITDylibAddGenerator(library, process_symbols);
  check(LLVMOrcLLJITAddObjectFile(jit, library,
                                  LLVMCreateMemoryBufferWithMemoryRangeCopy(object.data(), object.size(), "kernel")));
}

std::string_view llvm_version() { return LLVM_VERSION_STRING; }

void* MachineCode::function(const std::string& name) const {
  LLVMOrcExecutorAddress address = 0;
  check(LLVMOrcLLJITLookup(jit_.get(), &address, name.c_str()));
  return std::bit_cast<void*>(address);
}

}  // namespace fusile::cpu
