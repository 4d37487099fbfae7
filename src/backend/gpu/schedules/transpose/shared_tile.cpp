// Tiles come in every shape, so no one padding suits them. Instead, candidates are run through a model of the banks.
// A warp that reads down a column of a 32 x 32 tile of floats meets one bank 32 times, or each bank once if every row
// is followed by a gap of 1. In a tile that is 3 floats wide it meets each bank once as it is.
#include "backend/gpu/schedules/transpose/shared_tile.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <span>

#include "backend/gpu/gpu_info.h"

namespace fusile::gpu {
namespace {

constexpr int kBanks = 32;
constexpr int kBankBytes = 4;

/// A point's row, and its offset without gaps, in the order of one side.
struct Spot {
  int64_t row;
  int64_t dense;
};

std::vector<Spot> first_spots(const Tiles& tiles, const Walk& walk, int home) {
  const int64_t row_length = tiles.length(home) * tiles.length(Tiles::kCommon);
  std::vector<Spot> spots(std::min<int64_t>(tiles.points(), int64_t{2} * kWarpThreads * walk.lanes));
  for (int position = 0; position < spots.size(); ++position) {
    const int64_t dense = SharedLayout{home, 1, 0}.offset(tiles, walk.place(tiles, position)).hint();
    spots[position] = {dense / row_length, dense};
  }
  return spots;
}

/// A bank serves one word in a turn, to any number of threads.
int turns_for(std::vector<int64_t>& words) {
  std::ranges::sort(words);
  words.erase(std::unique(words.begin(), words.end()), words.end());
  std::array<int, kBanks> waiting{};
  for (const int64_t word : words) ++waiting[word % kBanks];
  return std::ranges::max(waiting);
}

int count_turns(std::span<const Spot> spots, int lanes, const SharedLayout& layout, int element_bytes) {
  std::vector<int64_t> offsets;
  for (const Spot& spot : spots) offsets.push_back(spot.dense + spot.row / layout.rows_per_gap * layout.gap);
  // The lanes that travel in one access. Its alignment must hold after any number of gaps.
  int together = layout.gap == 0 ? lanes : std::gcd<int, int>(lanes, static_cast<int>(layout.gap));
  for (size_t i = 0; i < offsets.size(); ++i) {
    if (offsets[i] - offsets[i - i % lanes] != i % lanes) together = 1;
  }
  for (size_t i = 0; i < offsets.size(); i += lanes) {
    while (offsets[i] % together != 0 || together * element_bytes > kWidestAccess) together /= 2;
  }
  // Wide accesses are served half a warp, or a quarter, at a time.
  const int words_each = std::max(1, together * element_bytes / kBankBytes);
  const size_t served = static_cast<size_t>(kBanks / words_each) * lanes;
  int turns = 0;
  std::vector<int64_t> words;
  for (size_t first = 0; first < offsets.size(); first += served) {
    for (int lane = 0; lane < lanes; lane += together) {
      words.clear();
      for (size_t i = first + lane; i < std::min(first + served, offsets.size()); i += lanes) {
        for (int word = 0; word < words_each; ++word) words.push_back(offsets[i] * element_bytes / kBankBytes + word);
      }
      turns += turns_for(words);
    }
  }
  return turns;
}

}  // namespace

Shape Walk::place(const Tiles& tiles, const Expr& position) const {
  const Shape index = unflatten_index(position, {tiles.length(Tiles::kRest), tiles.length(side) / strip,
                                                 tiles.length(1 - side), strip, tiles.length(Tiles::kCommon)});
  Shape place(4);
  place[Tiles::kRest] = index[0];
  place[1 - side] = index[2];
  place[side] = index[1] * strip + index[3];
  place[Tiles::kCommon] = index[4];
  return place;
}

Expr SharedLayout::offset(const Tiles& tiles, const Shape& place) const {
  const Expr row = place[Tiles::kRest] * tiles.length(1 - home) + place[1 - home];
  return (row * tiles.length(home) + place[home]) * tiles.length(Tiles::kCommon) + place[Tiles::kCommon] +
         floor_div(row, rows_per_gap) * gap;
}

int64_t SharedLayout::elements(const Tiles& tiles) const {
  return tiles.points() + (tiles.length(Tiles::kRest) * tiles.length(1 - home) - 1) / rows_per_gap * gap;
}

int count_turns(const Tiles& tiles, const Walk& walk, const SharedLayout& layout, int element_bytes) {
  return count_turns(first_spots(tiles, walk, layout.home), walk.lanes, layout, element_bytes);
}

SharedLayout choose_layout(const Tiles& tiles, const std::array<Walk, 2>& walks, int element_bytes) {
  SharedLayout best{};
  double least = std::numeric_limits<double>::infinity();
  for (const int home : {0, 1}) {
    const std::array spots{first_spots(tiles, walks[0], home), first_spots(tiles, walks[1], home)};
    const auto consider = [&](const SharedLayout& layout) {
      if (4 * layout.elements(tiles) > 5 * tiles.points()) return;
      double turns_per_point = 0;
      for (const int side : {0, 1}) {
        turns_per_point += count_turns(spots[side], walks[side].lanes, layout, element_bytes) /
                           static_cast<double>(spots[side].size());
      }
      if (turns_per_point < least) std::tie(least, best) = std::pair(turns_per_point, layout);
    };
    consider({home, 1, 0});
    for (int64_t rows = 1; rows <= kWarpThreads; rows *= 2) {
      for (int64_t gap = 1; gap * element_bytes <= int64_t{2} * kWidestAccess; gap *= 2) consider({home, rows, gap});
    }
  }
  return best;
}

}  // namespace fusile::gpu
