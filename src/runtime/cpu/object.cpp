// The memory holds a stub for each symbol, and then the sections. The C library may lie further off than an instruction
// reaches, so a call goes to the stub, which jumps through the address that it ends with.

#include "runtime/cpu/object.h"

#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>

#include <algorithm>
#include <system_error>
#include <vector>

#include "index/expr.h"
#include "runtime/cpu/relocations.h"
#include "support/error.h"

namespace fusile::cpu {
namespace {

template <class Entry>
std::vector<Entry> entries_at(std::string_view object, size_t offset, size_t bytes) {
  FUSILE_CHECK(offset <= object.size() && bytes <= object.size() - offset, "the object is cut short");
  std::vector<Entry> entries(bytes / sizeof(Entry));
  std::copy_n(object.data() + offset, entries.size() * sizeof(Entry), reinterpret_cast<char*>(entries.data()));
  return entries;
}

template <class Entry>
std::vector<Entry> entries_of(std::string_view object, const Elf64_Shdr& section) {
  return entries_at<Entry>(object, section.sh_offset, section.sh_size);
}

std::shared_ptr<std::byte> map_pages(size_t bytes) {
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  return {static_cast<std::byte*>(pages), [bytes](std::byte* own) { munmap(own, bytes); }};
}

void make_executable(std::byte* pages, size_t bytes) {
  __builtin___clear_cache(reinterpret_cast<char*>(pages), reinterpret_cast<char*>(pages + bytes));
  const int failure = mprotect(pages, bytes, PROT_READ | PROT_EXEC) != 0 ? errno : 0;
  require(failure == 0,
          "Fusile cannot run the code that it generates, since this process may not make memory executable (",
          std::generic_category().message(failure),
          "). SELinux's execmem and systemd's MemoryDenyWriteExecute govern that.");
}

}  // namespace

LoadedObject::LoadedObject(std::string_view object) {
  const Elf64_Ehdr header = entries_at<Elf64_Ehdr>(object, 0, sizeof(Elf64_Ehdr))[0];
  FUSILE_CHECK(header.e_machine == kMachine && header.e_type == ET_REL);
  const auto sections = entries_at<Elf64_Shdr>(object, header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr));
  const Elf64_Shdr& table =
      sections.at(std::ranges::find(sections, SHT_SYMTAB, &Elf64_Shdr::sh_type) - sections.begin());
  const auto symbols = entries_of<Elf64_Sym>(object, table);
  const auto names = entries_of<char>(object, sections.at(table.sh_link));

  std::map<size_t, int64_t> starts;  // by section
  auto bytes = static_cast<int64_t>(symbols.size() * sizeof(Stub));
  for (size_t number = 0; number < sections.size(); ++number) {
    const Elf64_Shdr& section = sections[number];
    if (section.sh_type != SHT_PROGBITS || (section.sh_flags & SHF_ALLOC) == 0) continue;
    const auto alignment = std::max<int64_t>(static_cast<int64_t>(section.sh_addralign), 1);
    starts[number] = divide_up(bytes, alignment) * alignment;
    bytes = starts[number] + static_cast<int64_t>(section.sh_size);
  }
  memory_ = map_pages(bytes);
  for (const auto& [number, start] : starts)
    std::ranges::copy(entries_of<std::byte>(object, sections[number]), memory_.get() + start);

  Stub* const stubs = reinterpret_cast<Stub*>(memory_.get());
  std::uninitialized_default_construct_n(stubs, symbols.size());
  for (size_t number = 1; number < symbols.size(); ++number) {
    const Elf64_Sym& symbol = symbols[number];
    const char* name = &names.at(symbol.st_name);
    void*& address = stubs[number].address;
    if (symbol.st_shndx == SHN_UNDEF) FUSILE_CHECK(address = dlsym(RTLD_DEFAULT, name), "no library defines ", name);
    if (!starts.contains(symbol.st_shndx)) continue;
    address = memory_.get() + starts[symbol.st_shndx] + symbol.st_value;
    if (ELF64_ST_TYPE(symbol.st_info) == STT_FUNC) functions_[name] = address;
  }

  for (const Elf64_Shdr& section : sections) {
    if (section.sh_type != SHT_RELA || !starts.contains(section.sh_info)) continue;
    for (const Elf64_Rela& relocation : entries_of<Elf64_Rela>(object, section)) {
      const size_t symbol = ELF64_R_SYM(relocation.r_info);
      const bool is_external = symbols.at(symbol).st_shndx == SHN_UNDEF;
      FUSILE_CHECK(stubs[symbol].address != nullptr, &names.at(symbols[symbol].st_name), " is not in the code");
      relocate(memory_.get() + starts[section.sh_info] + relocation.r_offset, relocation, stubs[symbol], is_external);
    }
  }
  make_executable(memory_.get(), bytes);
}

}  // namespace fusile::cpu
