#include "model/mapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <system_error>

#include "support/error.h"

namespace fusile::model {

Mapping::Mapping(size_t bytes, int protection, int descriptor) : bytes_(bytes) {
  if (bytes == 0) return;
  void* pages = mmap(nullptr, bytes, protection, MAP_PRIVATE | (descriptor < 0 ? MAP_ANONYMOUS : 0), descriptor, 0);
  if (pages == MAP_FAILED) throw Error(text("cannot map ", bytes, " bytes: ", std::generic_category().message(errno)));
  pages_ = {static_cast<char*>(pages), [bytes](char* own) { munmap(own, bytes); }};
}

Mapping::Mapping(size_t bytes) : Mapping(bytes, PROT_READ | PROT_WRITE, -1) {}

Mapping::Mapping(const std::filesystem::path& file) {
  // Opening a named pipe would wait for a writer.
  int descriptor = open(file.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) throw Error(std::generic_category().message(errno));
  const std::shared_ptr<int> closer(&descriptor, [](const int* own) { close(*own); });
  struct stat status {};
  require(fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode), "it is not a regular file");
  *this = Mapping(status.st_size, PROT_READ, descriptor);
}

void Mapping::release(std::string_view part) {
  const size_t skew = reinterpret_cast<uintptr_t>(part.data()) % sysconf(_SC_PAGESIZE);
  madvise(const_cast<char*>(part.data()) - skew, part.size() + skew, MADV_DONTNEED);
}

}  // namespace fusile::model
