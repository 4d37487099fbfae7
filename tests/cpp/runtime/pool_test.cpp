#include "runtime/pool.h"

#include <gtest/gtest.h>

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

}  // namespace
}  // namespace fusile
