#include <algorithm>
#include <bit>

#include "backend/cpu/schedules/choose.h"
#include "backend/cpu/schedules/transpose/transpose.h"

namespace fusile::cpu {
namespace {

constexpr int64_t kMinTilePoints = 256;
/// Gathering fewer points than this takes less time than a call from Python, and a tile takes longer to compile.
constexpr double kMinPoints = 1 << 14;

constexpr int64_t kShortSide = 16;

/// How the rows that the last phase walks lie on cache lines.
struct Lines {
  bool are_aligned;
  bool join_up;  ///< whole rows follow each other in memory
  int64_t length;
  int element_bytes;

  /// Lines that start anywhere must be long to be streamed.
  bool can_stream() const { return are_aligned || has_rare_ends(length, element_bytes); }
  bool join_into_whole_lines(const Tiles& tiles) const {
    return join_up && tiles.is_whole(0) && tiles.is_whole(1) && length * element_bytes % kCacheLineBytes == 0;
  }
};

Lines lines_of(const Body& body, const Transposition& transposition, int side, const Tiles& tiles) {
  const Access& heaviest = transposition.sides[side].accesses[0];
  std::vector<int> both = tiles.axes(1 - side);
  std::ranges::copy(tiles.axes(side), std::back_inserter(both));
  const bool join_up = tiles.is_whole(side) && is_linear(body, heaviest, both);
  return {rows_are_aligned(body, transposition, side, kCacheLineBytes), join_up,
          tiles.length(side) * tiles.length(Tiles::kCommon) * (join_up ? tiles.length(1 - side) : 1),
          byte_size(body.buffers[heaviest.buffer].dtype)};
}

/// Small tiles stay in the first-level cache. Only lines that start anywhere need a large one, to be streamed.
int64_t tile_bytes(const Body& body, const Transposition& transposition, const Lines& lines) {
  const auto is_short = [&](const Transposition::Side& side) {
    return element_count(extents(body, side.axes)).hint() < kShortSide;
  };
  if (std::ranges::any_of(transposition.sides, is_short)) return kTileBytes / 8;
  return lines.can_stream() && !lines.are_aligned ? kTileBytes : kTileBytes / 4;
}

Offer choose_tiles(const Body& body, const Transposition& transposition, int lanes) {
  if (point_count(body, ~AxisSet{0}) < kMinPoints) return Refusal{"it has too few elements to pay for a tile"};
  const std::vector<TilePhase> phases = split_into_phases(body, transposition);
  const int bytes = std::max(crossing_bytes(body, phases), 1);
  if (kMinTilePoints * bytes > kTileBytes) return Refusal{"too many values would pass through a tile"};
  // A tile reads one cache line from each of many rows, and writes long lines.
  const auto fitted = [&](int64_t most_bytes) {
    const auto points = static_cast<int64_t>(std::bit_floor<uint64_t>(std::max(most_bytes / bytes, kMinTilePoints)));
    return Tiles(body, transposition,
                 fit_tile(body, transposition, points, phases[0].side, std::max(16, kCacheLineBytes / bytes)));
  };
  const Lines lines = lines_of(body, transposition, phases.back().side, fitted(kTileBytes));
  const Tiles tiles = fitted(tile_bytes(body, transposition, lines));
  // The hardware cannot prefetch the lines that these stores overwrite, so streaming pays from half the usual size.
  const bool stream = (lines.can_stream() || lines.join_into_whole_lines(tiles)) && streams(body, kTileBytes, 2);
  return encode(Transpose{tiles.lengths(), lanes, grain_of(body, lanes), stream, true});
}

}  // namespace

Offer offer_transpose(const Body& body, int lanes) {
  return offer_tiles(body, [&](const Transposition& found) { return choose_tiles(body, found, lanes); });
}

}  // namespace fusile::cpu
