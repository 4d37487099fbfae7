#include "backend/gpu/schedules/transpose/shared_tile.h"

#include <gtest/gtest.h>

#include "gpu/emulator/emulator.h"
#include "gpu/harness.h"

namespace fusile::gpu {
namespace {

struct Square {
  DType dtype;
  int lanes_in;
  int lanes_out;
};

TEST(SharedTile, HasNoBankConflictsForAnyDtypeAndWidthOfAccess) {
  for (const auto& [dtype, lanes_in, lanes_out] :
       {Square{DType::Float32, 4, 4}, Square{DType::Float32, 1, 1}, Square{DType::Float32, 4, 1},
        Square{DType::Float32, 1, 4}, Square{DType::BFloat16, 8, 8}, Square{DType::BFloat16, 1, 8},
        Square{DType::BFloat16, 1, 1}, Square{DType::Float64, 2, 2}}) {
    Case test{"transpose"};
    test.output(test.graph.permute(test.input(dtype, {1024, 1024}), {1, 0}));
    const Body body = test.kernel(*make_emulator()).body();
    const Tiles tiles(body, find_transposition(body).value(), Tiles::Lengths{64, 64, 1, 1});
    const int bytes = byte_size(dtype);
    const std::array walks{Walk{0, lanes_in, 64}, Walk{1, lanes_out, lanes_out > 1 ? 128 / bytes : 64}};
    const SharedLayout layout = choose_layout(tiles, walks, bytes);
    for (const Walk& walk : walks) {
      // Two warps, and a turn for each lane's elements, or for each 128 bytes of them.
      EXPECT_LE(count_turns(tiles, walk, layout, bytes), 2 * walk.lanes * std::max(1, bytes / 4))
          << to_text(dtype) << ", " << lanes_in << " lanes in and " << lanes_out << " out";
    }
    EXPECT_GT(count_turns(tiles, walks[1], {0, 1, 0}, bytes), 8 * lanes_out) << "without gaps there are conflicts";
  }
}

}  // namespace
}  // namespace fusile::gpu
