#include "support/dump.h"

#include <unistd.h>

#include <atomic>
#include <fstream>

#include "support/error.h"

namespace fusile {
namespace {

void write_file(const std::filesystem::path& path, std::string_view contents) {
  std::ofstream file(path, std::ios::binary);
  if (!(file << contents << std::flush))
    throw Error(text("cannot write ", path.string(), ": ", std::generic_category().message(errno)));
}

}  // namespace

void dump(std::string_view name, const std::function<std::string()>& contents) {
  const char* folder = std::getenv("FUSILE_DUMP");  // NOLINT(concurrency-mt-unsafe): nothing here sets one
  if (folder == nullptr || *folder == '\0') return;
  static std::atomic<int> count = 0;
  std::error_code ignored;  // writing reports it
  std::filesystem::create_directories(folder, ignored);
  const std::string number = text(100'000 + count++).substr(1);
  write_file(std::filesystem::path(folder) / text(getpid(), '-', number, '-', name), contents());
}

std::filesystem::path write_temporary(std::string_view suffix, std::string_view contents) {
  std::error_code ignored;
  std::string path = std::filesystem::temp_directory_path(ignored) / text("fusile-XXXXXX", suffix);
  const int descriptor = mkstemps(path.data(), static_cast<int>(suffix.size()));
  if (descriptor < 0) throw Error(text("cannot create ", path, ": ", std::generic_category().message(errno)));
  close(descriptor);
  write_file(path, contents);
  return path;
}

}  // namespace fusile
