#include "cli/npy.h"

#include <algorithm>
#include <charconv>
#include <cstring>

#include "graph/scalar.h"
#include "support/error.h"

namespace fusile::cli {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
/// By DType.
constexpr std::array<std::string_view, 12> kCodes{"b1", "u1", "i1", "i2", "i4", "i8", "f2", "", "f4", "f8", "", ""};

std::string_view code_of(DType dtype) { return kCodes.at(static_cast<size_t>(dtype)); }

std::string converted(std::string_view elements, DType from, DType to) {
  if (from == to) return std::string(elements);
  std::string result;
  for (; !elements.empty(); elements.remove_prefix(byte_size(from))) {
    uint64_t bits = 0;
    std::memcpy(&bits, elements.data(), byte_size(from));
    bits = to_bits(convert(from_bits(bits, from), to), to);
    result.append(reinterpret_cast<const char*>(&bits), byte_size(to));
  }
  return result;
}

/// What follows a key of the header, which is a dictionary in Python's syntax.
std::string_view value_of(std::string_view header, std::string_view key) {
  const size_t start = header.find_first_not_of(" :'\"", header.find(':', header.find(key)));
  require(start != std::string_view::npos, "its header has no ", key);
  return header.substr(start);
}

DType dtype_in(std::string_view header) {
  std::string_view descr = value_of(header, "descr");
  descr = descr.substr(0, descr.find_first_of("'\""));
  const auto* found = std::ranges::find(kCodes, descr.substr(1));
  require(descr.size() > 1 && descr[0] != '>' && found != kCodes.end(), "no model takes its dtype, ",
          descr.substr(0, 16));
  return static_cast<DType>(found - kCodes.begin());
}

std::vector<int64_t> sizes_in(std::string_view header) {
  std::string_view shape = value_of(header, "shape");
  shape = shape.substr(0, shape.find(')'));
  std::vector<int64_t> sizes;
  while (shape.find_first_not_of("(, ") != std::string_view::npos) {
    shape.remove_prefix(shape.find_first_not_of("(, "));
    const auto [end, failure] = std::from_chars(shape.begin(), shape.end(), sizes.emplace_back());
    require(failure == std::errc() && sizes.back() >= 0, "its shape is damaged");
    shape = {end, shape.end()};
  }
  return sizes;
}

}  // namespace

Array read_npy(std::string_view file, DType wanted) {
  require(file.starts_with(kMagic) && file.size() >= kMagic.size() + 6, "it is not a .npy file");
  const size_t length_bytes = file[kMagic.size()] == 1 ? 2 : 4;
  uint32_t length = 0;
  std::memcpy(&length, file.data() + kMagic.size() + 2, length_bytes);
  file.remove_prefix(kMagic.size() + 2 + length_bytes);
  require(length <= file.size(), "it is cut short");
  const std::string_view header = file.substr(0, length);
  file.remove_prefix(length);

  Array array{dtype_in(header), sizes_in(header)};
  int64_t count = 1;
  int64_t bytes = 0;
  for (const int64_t size : array.sizes) {
    if (value_of(header, "fortran_order").starts_with("True")) array.strides.push_back(count);
    require(!__builtin_mul_overflow(count, size, &count), "its shape is damaged");
  }
  require(!__builtin_mul_overflow(count, byte_size(array.dtype), &bytes) && bytes <= std::ssize(file),
          "it is cut short");
  const DType dtype = array.dtype == DType::Float32 && code_of(wanted).empty() ? wanted : array.dtype;
  const auto elements = std::make_shared<std::string>(converted(file.substr(0, bytes), array.dtype, dtype));
  return {dtype, array.sizes, elements->data(), array.strides, elements};
}

std::string write_npy(const Array& array) {
  constexpr size_t kAlignment = 64;
  constexpr size_t kPrefixBytes = kMagic.size() + 4;
  const DType dtype = code_of(array.dtype).empty() ? DType::Float32 : array.dtype;
  std::string header = text("{'descr': '<", code_of(dtype), "', 'fortran_order': False, 'shape': (", join(array.sizes),
                            array.sizes.size() == 1 ? ",)}" : ")}");
  header.append(kAlignment - 1 - (kPrefixBytes + header.size()) % kAlignment, ' ') += '\n';
  size_t bytes = byte_size(array.dtype);
  for (const int64_t size : array.sizes) bytes *= size;
  return text(kMagic, '\1', '\0', static_cast<char>(header.size()), static_cast<char>(header.size() >> 8), header,
              converted({static_cast<const char*>(array.data), bytes}, array.dtype, dtype));
}

}  // namespace fusile::cli
