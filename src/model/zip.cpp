#include "model/zip.h"

#include <minizip/unzip.h>

#include <algorithm>

#include "runtime/cpu/kernel.h"
#include "runtime/cpu/thread_pool.h"
#include "support/error.h"

namespace fusile::model {
namespace {

/// Deflate shrinks nothing further.
constexpr uint64_t kMostCompression = 1032;
constexpr size_t kPieceBytes = 8 << 20;

/// minizip's stream. It reads the mapping, since the path may name another file by now.
struct Cursor {
  std::string_view bytes;
  uint64_t position = 0;
};

std::shared_ptr<void> open_zip(Cursor& cursor) {
  zlib_filefunc64_def functions{};
  functions.opaque = &cursor;
  functions.zopen64_file = [](void* own, const void* /*name*/, int /*mode*/) { return own; };
  functions.zread_file = [](void* own, void* /*stream*/, void* to, uLong count) -> uLong {
    auto& [bytes, position] = *static_cast<Cursor*>(own);
    const size_t copied = position < bytes.size() ? bytes.copy(static_cast<char*>(to), count, position) : 0;
    position += copied;
    return copied;
  };
  functions.ztell64_file = [](void* own, void* /*stream*/) -> ZPOS64_T { return static_cast<Cursor*>(own)->position; };
  functions.zseek64_file = [](void* own, void* /*stream*/, ZPOS64_T offset, int origin) {
    auto& [bytes, position] = *static_cast<Cursor*>(own);
    position = offset + (origin == ZLIB_FILEFUNC_SEEK_SET   ? 0
                         : origin == ZLIB_FILEFUNC_SEEK_CUR ? position
                                                            : bytes.size());
    return 0L;
  };
  functions.zclose_file = [](void* /*own*/, void* /*stream*/) { return 0; };
  // It is asked only after a read that fell short.
  functions.zerror_file = [](void* /*own*/, void* /*stream*/) { return 1; };
  unzFile zip = unzOpen2_64("", &functions);
  require(zip != nullptr, cursor.bytes.starts_with("PK") ? "it is cut short, or damaged" : "it is not a zip archive");
  return {zip, unzClose};
}

/// A model may never read most of a table of embeddings, so a large member's pages are let go again.
uLong checksum(std::string_view bytes, bool is_in_file) {
  const auto piece = [&](size_t number) { return bytes.substr(number * kPieceBytes, kPieceBytes); };
  std::vector<uLong> sums((bytes.size() + kPieceBytes - 1) / kPieceBytes);
  run_on_thread_pool(static_cast<int>(sums.size()), [&](int number) {
    sums[number] = crc32_z(0, reinterpret_cast<const Bytef*>(piece(number).data()), piece(number).size());
    if (is_in_file && sums.size() > 1) Mapping::release(piece(number));
  });
  uLong sum = 0;
  for (size_t number = 0; number < sums.size(); ++number)
    sum = crc32_combine(sum, sums[number], std::ssize(piece(number)));
  return sum;
}

}  // namespace

ZipArchive::ZipArchive(const std::filesystem::path& file) : file_(file) {}

std::string_view ZipArchive::read(const std::string& name) {
  Cursor cursor{file_.bytes()};
  const std::shared_ptr<void> zip = open_zip(cursor);
  const auto require_whole = [&](bool holds) { require(holds, "its ", name, " is damaged"); };
  require(unzLocateFile(zip.get(), name.c_str(), 1) == UNZ_OK, "it has no ", name);
  unz_file_info64 info{};
  require_whole(unzGetCurrentFileInfo64(zip.get(), &info, nullptr, 0, nullptr, 0, nullptr, 0) == UNZ_OK &&
                unzOpenCurrentFile(zip.get()) == UNZ_OK);
  const uint64_t start = unzGetCurrentFileZStreamPos64(zip.get());
  require_whole(start <= cursor.bytes.size() && info.compressed_size <= cursor.bytes.size() - start &&
                info.uncompressed_size <= info.compressed_size * kMostCompression);

  std::string_view bytes = cursor.bytes.substr(start, info.compressed_size);
  const bool is_in_file = info.compression_method == 0 && start % cpu::kCacheLineBytes == 0;
  if (!is_in_file) {
    const Mapping& copy = copies_.emplace_back(info.uncompressed_size);
    bytes = copy.bytes();
    for (size_t done = 0; done < bytes.size(); done += kPieceBytes) {
      const auto count = static_cast<int>(std::min(kPieceBytes, bytes.size() - done));
      require_whole(unzReadCurrentFile(zip.get(), copy.data() + done, count) == count);
    }
  }
  require_whole(checksum(bytes, is_in_file) == info.crc);
  return bytes;
}

}  // namespace fusile::model
