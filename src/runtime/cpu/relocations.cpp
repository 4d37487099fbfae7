#include "runtime/cpu/relocations.h"

#include <cstring>

#include "support/error.h"

namespace fusile::cpu {
namespace {

/// Puts the low `count` bits of `value` into the 32-bit word at `place`, from its bit `first` on.
void set_bits(std::byte* place, int first, int count, uint64_t value) {
  uint32_t word = 0;
  std::memcpy(&word, place, sizeof(word));
  const uint64_t field = ((uint64_t{1} << count) - 1) << first;
  word = (word & ~field) | (value << first & field);
  std::memcpy(place, &word, sizeof(word));
}

}  // namespace

// The two architectures number their relocations apart.
void relocate(std::byte* place, const Elf64_Rela& relocation, const Stub& stub, bool is_external) {
  constexpr int kPageBits = 12;
  const auto from = reinterpret_cast<uint64_t>(place);
  const uint64_t to = reinterpret_cast<uint64_t>(is_external ? &stub : stub.address) + relocation.r_addend;
  const auto set_offset_in_page = [&](int scale) { set_bits(place, 10, 12, to % (1 << kPageBits) >> scale); };
  switch (ELF64_R_TYPE(relocation.r_info)) {
    case R_X86_64_PC32:
    case R_X86_64_PLT32:
      return set_bits(place, 0, 32, to - from);
    case R_X86_64_GOTPCREL:
    case R_X86_64_GOTPCRELX:
    case R_X86_64_REX_GOTPCRELX:
      return set_bits(place, 0, 32, reinterpret_cast<uint64_t>(&stub.address) + relocation.r_addend - from);
    case R_AARCH64_CALL26:
    case R_AARCH64_JUMP26:
      return set_bits(place, 0, 26, (to - from) >> 2);
    case R_AARCH64_ADR_PREL_PG_HI21: {
      const uint64_t pages = (to >> kPageBits) - (from >> kPageBits);
      set_bits(place, 29, 2, pages);
      return set_bits(place, 5, 19, pages >> 2);
    }
    case R_AARCH64_ADD_ABS_LO12_NC:
    case R_AARCH64_LDST8_ABS_LO12_NC:
      return set_offset_in_page(0);
    case R_AARCH64_LDST16_ABS_LO12_NC:
      return set_offset_in_page(1);
    case R_AARCH64_LDST32_ABS_LO12_NC:
      return set_offset_in_page(2);
    case R_AARCH64_LDST64_ABS_LO12_NC:
      return set_offset_in_page(3);
    case R_AARCH64_LDST128_ABS_LO12_NC:
      return set_offset_in_page(4);
    default:
      FUSILE_FAIL("a relocation of type ", ELF64_R_TYPE(relocation.r_info));
  }
}

}  // namespace fusile::cpu
