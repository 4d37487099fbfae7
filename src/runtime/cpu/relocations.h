#pragma once

#include <elf.h>

#include <array>
#include <cstddef>

// All that the loader knows of this processor's instructions.

namespace fusile::cpu {

#ifdef __x86_64__
constexpr int kMachine = EM_X86_64;
constexpr std::array<uint32_t, 2> kJump{0x000225ff, 0xcccc0000};  // jmp *2(%rip)
#elif defined(__aarch64__)
constexpr int kMachine = EM_AARCH64;
constexpr std::array<uint32_t, 2> kJump{0x58000050, 0xd61f0200};  // ldr x16, .+8; br x16
#else
#error "Fusile runs on x86-64 and AArch64"
#endif

/// Jumps to the address that it ends with, which is also the symbol's entry in the global offset table.
struct Stub {
  std::array<uint32_t, 2> jump = kJump;
  void* address = nullptr;
};

/// Makes the instruction at `place` refer to the symbol of `stub`.
void relocate(std::byte* place, const Elf64_Rela& relocation, const Stub& stub, bool is_external);

}  // namespace fusile::cpu
