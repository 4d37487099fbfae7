// For libFuzzer: each reader of a model's file, and that of .npy, gives a result or an Error for any bytes. A program's
// own bytes are machine code, which is trusted.

#include <sys/mman.h>
#include <unistd.h>

#include "cli/npy.h"
#include "model/manifest.h"
#include "model/zip.h"
#include "support/error.h"

namespace fusile {
namespace {

void read_archive(std::string_view bytes) {
  static const int kFile = memfd_create("fuzzed", 0);
  FUSILE_CHECK(ftruncate(kFile, 0) == 0 && pwrite(kFile, bytes.data(), bytes.size(), 0) == std::ssize(bytes));
  model::ZipArchive archive(text("/proc/self/fd/", kFile));
  model::parse_manifest(archive.read("manifest.json"));
  model::parse_safetensors(archive.read("weights.safetensors"));
}

}  // namespace
}  // namespace fusile

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) try {
  using namespace fusile;
  const std::string_view bytes(data, size);
  if (bytes.starts_with("PK")) {
    read_archive(bytes);
  } else if (bytes.starts_with("\x93")) {
    cli::read_npy(bytes, DType::BFloat16);
  } else if (bytes.starts_with("{")) {
    model::parse_manifest(bytes);
  } else {
    model::parse_safetensors(bytes);
  }
  return 0;
} catch (const fusile::Error&) {
  return 0;
}
