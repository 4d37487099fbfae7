#include "kernel/schedule/tiles.h"

#include <algorithm>
#include <bit>

namespace fusile {
namespace {

/// Accesses that agree on a run of this many bytes already use whole cache lines.
constexpr int64_t kLongRunBytes = 128;

int64_t power_above(int64_t value) {
  return static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max<int64_t>(value, 1)));
}
int64_t power_below(int64_t value) {
  return static_cast<int64_t>(std::bit_floor<uint64_t>(std::max<int64_t>(value, 1)));
}

/// All of the extent if it is not much more than `wanted`, else `wanted` or, if that wastes much less, half of it.
int64_t fit(const Expr& extent, int64_t wanted) {
  const int64_t hint = std::max<int64_t>(extent.hint(), 1);
  if (extent.constant() && 2 * hint <= 3 * wanted) return hint;
  const int64_t length = std::min(wanted, power_above(hint));
  const auto covered = [&](int64_t step) { return (hint + step - 1) / step * step; };
  return length >= 64 && 8 * covered(length / 2) < 7 * covered(length) ? length / 2 : length;
}

}  // namespace

Tiles::Tiles(const Body& body, const Transposition& transposition, const Lengths& lengths)
    : axes_{transposition.sides[0].axes, transposition.sides[1].axes, transposition.common, transposition.rest} {
  for (int dimension = 0; dimension < 4; ++dimension) {
    extents_[dimension] = element_count(extents(body, axes_[dimension]));
    const int64_t longest = std::max<int64_t>(extents_[dimension].range().max, 1);
    lengths_[dimension] = std::clamp<int64_t>(lengths[dimension], 1, longest);
  }
}

Expr Tiles::count() const {
  Expr count = 1;
  for (int dimension = 0; dimension < 4; ++dimension) count *= ceil_div(extents_[dimension], lengths_[dimension]);
  return count;
}

Shape Tiles::origin(const Expr& number, int side) const {
  const std::array<int, 4> order = walk(side);
  Shape grid;
  for (const int dimension : order) grid.push_back(ceil_div(extents_[dimension], lengths_[dimension]));
  const Shape place = unflatten_index(number, grid);
  Shape origin(4);
  for (int i = 0; i < 4; ++i) origin[order[i]] = grid[i] == 1 ? 0 : place[i] * lengths_[order[i]];
  return origin;
}

Tiles::Lengths fit_tile(const Body& body, const Transposition& transposition, int64_t points, int side, int64_t width) {
  const Tiles whole(body, transposition, Tiles::Lengths{1, 1, 1, 1});
  Tiles::Lengths lengths{};
  const auto take = [&](int dimension, int64_t wanted) {
    lengths[dimension] = fit(whole.extent(dimension), wanted);
    // To the nearest power of two, so that the tile ends up within a factor of 1.5 of what was asked for.
    points = power_below(points * 3 / 2 / lengths[dimension]);
  };
  take(Tiles::kCommon, points);
  // The common axes count towards the width, though a side should keep enough points for a vector.
  width = std::min(power_below(width * 3 / 2 / lengths[Tiles::kCommon]), points);
  width = std::max<int64_t>(width, std::min<int64_t>(points, 8));
  // A short side goes first, and leaves its share to the other.
  const int first = whole.extent(1 - side).hint() < points / width ? 1 - side : side;
  take(first, first == side ? width : points / width);
  take(1 - first, points);
  take(Tiles::kRest, whole.extent(1 - first).hint() <= lengths[1 - first] ? points : 1);
  return lengths;
}

bool transposes(const Bundle& kernel) { return kernel.is_single() && find_transposition(kernel.body()); }

Offer offer_tiles(const Body& body, const std::function<Offer(const Transposition&)>& choose) {
  const std::optional<Transposition> transposition = find_transposition(body);
  if (!transposition) return Refusal{};
  const Access& heaviest = transposition->sides[0].accesses[0];
  const int64_t common_bytes =
      element_count(extents(body, transposition->common)).hint() * byte_size(body.buffers[heaviest.buffer].dtype);
  Offer offer = common_bytes >= kLongRunBytes ? Refusal{"the innermost dimension is shared, and fills cache lines"}
                                              : choose(*transposition);
  if (auto* refusal = std::get_if<Refusal>(&offer)) refusal->reason.insert(0, "not transposed: ");
  return offer;
}

void vary_tiles(const Body& body, const Tiles::Lengths& lengths, int64_t most_bytes, Neighbours& neighbours) {
  const Transposition transposition = find_transposition(body).value();
  const Tiles tiles(body, transposition, lengths);
  const int64_t bytes = tiles.points() * std::max(crossing_bytes(body, split_into_phases(body, transposition)), 1);
  for (const int side : {0, 1}) {
    const int64_t length = tiles.length(side);
    if (length % 32 == 0) neighbours.set(text("tile_", side), length / 2);
    if (length % 16 == 0 && 2 * length <= tiles.extent(side).hint() && 2 * bytes <= most_bytes) {
      neighbours.set(text("tile_", side), 2 * length);
    }
  }
}

}  // namespace fusile
