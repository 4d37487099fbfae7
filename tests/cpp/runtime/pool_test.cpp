#include "runtime/pool.h"

#include <gtest/gtest.h>
#include <malloc.h>

namespace fusile {
namespace {

TEST(Pool, BlocksOnLoanAreAlignedAndDistinct) {
  const PooledBlock empty(0);
  const PooledBlock other(0);
  EXPECT_NE(empty.data(), other.data());
  EXPECT_EQ(reinterpret_cast<uintptr_t>(empty.data()) % 64, 0);
}

TEST(Pool, ADroppedBlockServesARequestOfAboutItsSize) {
  void* dropped = PooledBlock(1'000'000).data();
  EXPECT_NE(PooledBlock(1'200'000).data(), dropped);
  EXPECT_NE(PooledBlock(1'000).data(), dropped);
  EXPECT_EQ(PooledBlock(550'000).data(), dropped);
}

int64_t allocated_bytes() {
  const struct mallinfo2 heap = mallinfo2();
  return static_cast<int64_t>(heap.uordblks + heap.hblkhd);
}

TEST(Pool, RequestsThatKeepGrowingLeaveLittleBehind) {
  empty_pool();
  const int64_t before = allocated_bytes();
  constexpr int64_t kLargest = int64_t{256} << 20;
  for (int64_t bytes = kLargest / 32; bytes <= kLargest; bytes += kLargest / 32)
    ASSERT_NE(PooledBlock(bytes).data(), nullptr);
  EXPECT_LT(allocated_bytes() - before, kLargest + kLargest / 2);
  empty_pool();
  EXPECT_LT(allocated_bytes() - before, 1 << 20);
}

}  // namespace
}  // namespace fusile
