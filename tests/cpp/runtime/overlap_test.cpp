#include "runtime/overlap.h"

#include <gtest/gtest.h>

#include <array>
#include <random>
#include <set>

namespace fusile {
namespace {

struct Matrix {
  int64_t offset;  ///< in bytes
  int64_t element_bytes;
  std::array<int64_t, 2> sizes;
  std::array<int64_t, 2> strides;
};

std::set<int64_t> bytes_of(const Matrix& matrix) {
  std::set<int64_t> bytes;
  for (int64_t row = 0; row < matrix.sizes[0]; ++row) {
    for (int64_t column = 0; column < matrix.sizes[1]; ++column) {
      for (int64_t byte = 0; byte < matrix.element_bytes; ++byte)
        bytes.insert(matrix.offset + (row * matrix.strides[0] + column * matrix.strides[1]) * matrix.element_bytes +
                     byte);
    }
  }
  return bytes;
}

bool may_overlap(const Matrix& written, const Matrix& other) {
  static const std::array<std::byte, 1024> memory{};
  const auto footprint = [](const Matrix& matrix, bool is_written) {
    return Footprint{&memory.at(matrix.offset), matrix.element_bytes, matrix.sizes, matrix.strides, is_written};
  };
  return !find_overlaps(std::array{footprint(other, false), footprint(written, true)}).empty();
}

TEST(Overlap, NoSharedByteIsMissed) {
  std::mt19937 generator(0);  // NOLINT(cert-msc*)
  const auto below = [&](int64_t limit) { return static_cast<int64_t>(generator() % limit); };
  const auto any = [&] { return Matrix{2 * below(24), 2 + 2 * below(2), {below(4), below(4)}, {below(9), below(3)}}; };
  for (int trial = 0; trial < 20'000; ++trial) {
    const Matrix left = any();
    const Matrix right = any();
    std::set<int64_t> bytes = bytes_of(right);
    std::set<int64_t> shared = bytes_of(left);
    bytes.merge(shared);
    ASSERT_TRUE(shared.empty() || may_overlap(left, right)) << trial;
  }
}

TEST(Overlap, TensorsThatOnlyInterleaveAreApart) {
  EXPECT_FALSE(may_overlap({0, 4, {5, 4}, {8, 1}}, {16, 4, {5, 4}, {8, 1}}));
  EXPECT_FALSE(may_overlap({4, 4, {5, 4}, {8, 2}}, {0, 4, {5, 4}, {8, 2}}));
  EXPECT_FALSE(may_overlap({0, 4, {2, 8}, {8, 1}}, {64, 4, {2, 8}, {8, 1}}));
  EXPECT_TRUE(may_overlap({0, 4, {5, 4}, {8, 1}}, {12, 4, {5, 4}, {8, 1}}));
}

}  // namespace
}  // namespace fusile
