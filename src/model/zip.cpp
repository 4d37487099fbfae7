#include "model/zip.h"

#include <minizip/unzip.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "runtime/cpu/kernel.h"
#include "runtime/cpu/thread_pool.h"
#include "support/error.h"

namespace fusile::model {
namespace {

/// Deflate shrinks nothing further.
constexpr uint64_t kMostCompression = 1032;
constexpr size_t kPieceBytes = 8 << 20;
constexpr uint64_t kZip64Tag = 1;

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

/// A member's bytes in the file, and how many they inflate to.
struct Member {
  std::string_view bytes;
  uint64_t size = 0;
};

/// Decodes an entry of the central directory, and the local header that it points to. minizip 1.1, which Debian 12
/// ships, ignores the 64-bit fields that a file of over 2 GiB needs.
std::optional<Member> member_at(std::string_view file, uint64_t entry) {
  bool is_inside = true;
  const auto field = [&](uint64_t at, size_t width) {
    uint64_t number = 0;
    is_inside = is_inside && at < file.size() && file.copy(reinterpret_cast<char*>(&number), width, at) == width;
    return number;
  };
  uint64_t size = field(entry + 24, 4), stored_size = field(entry + 20, 4), header = field(entry + 42, 4);
  const uint64_t extras = entry + 46 + field(entry + 28, 2), end = extras + field(entry + 30, 2);
  for (uint64_t extra = extras; extra + 4 <= end; extra += 4 + field(extra + 2, 2)) {
    if (field(extra, 2) != kZip64Tag) continue;
    uint64_t wide = extra + 4;
    for (uint64_t* number : {&size, &stored_size, &header})
      if (*number == UINT32_MAX) *number = field(std::exchange(wide, wide + 8), 8);
  }
  const uint64_t start = header + 30 + field(header + 26, 2) + field(header + 28, 2);
  if (!is_inside || start > file.size() || stored_size > file.size() - start) return std::nullopt;
  return Member{file.substr(start, stored_size), size};
}

/// Whether the bytes fill the memory exactly. zlib's counts have 32 bits, so it gets pieces.
bool inflate_into(const Mapping& memory, std::string_view bytes) {
  z_stream stream{};
  stream.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(bytes.data()));
  stream.next_out = reinterpret_cast<Bytef*>(memory.data());
  int status = inflateInit2(&stream, -MAX_WBITS);
  while (status == Z_OK) {
    stream.avail_in = static_cast<uInt>(std::min(kPieceBytes, bytes.size() - stream.total_in));
    stream.avail_out = static_cast<uInt>(std::min(kPieceBytes, memory.bytes().size() - stream.total_out));
    status = inflate(&stream, Z_NO_FLUSH);
  }
  inflateEnd(&stream);
  return status == Z_STREAM_END && stream.total_out == memory.bytes().size();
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
  require_whole(unzGetCurrentFileInfo64(zip.get(), &info, nullptr, 0, nullptr, 0, nullptr, 0) == UNZ_OK);
  const bool is_deflated = info.compression_method == Z_DEFLATED;
  require(is_deflated || info.compression_method == 0, "its ", name, " is compressed by another method than deflate");
  const std::optional<Member> member = member_at(file_.bytes(), unzGetOffset64(zip.get()));
  require_whole(member && member->size <= member->bytes.size() * kMostCompression);

  std::string_view bytes = member->bytes;
  const bool is_in_file = !is_deflated && (bytes.data() - file_.bytes().data()) % cpu::kCacheLineBytes == 0;
  if (!is_in_file) {
    const Mapping& copy = copies_.emplace_back(member->size);
    require_whole(is_deflated ? inflate_into(copy, bytes) : bytes.copy(copy.data(), member->size) == member->size);
    bytes = copy.bytes();
  }
  require_whole(checksum(bytes, is_in_file) == info.crc);
  return bytes;
}

}  // namespace fusile::model
