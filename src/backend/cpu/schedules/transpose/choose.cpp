#include <algorithm>
#include <bit>

#include "backend/cpu/schedules/choose.h"
#include "backend/cpu/schedules/transpose/transpose.h"

namespace fusile::cpu {
namespace {

constexpr int64_t kMinTilePoints = 256;
/// Gathering fewer points than this takes less time than a call from Python, and a tile takes longer to compile.
constexpr double kMinPoints = 1 << 14;

Schedule schedule_of(const Tiles& tiles, int64_t lanes, int64_t grain, bool stream, bool prefetch) {
  Schedule schedule = tiles.schedule();
  schedule.knobs.insert({{"lanes", lanes}, {"grain", grain}, {"stream", stream}, {"prefetch", prefetch}});
  return schedule;
}

}  // namespace

std::variant<Schedule, Refusal> choose_transpose(const Body& body, const Transposition& transposition, int lanes) {
  if (point_count(body, ~AxisSet{0}) < kMinPoints) return Refusal{"it has too few elements to pay for a tile"};
  const std::vector<TilePhase> phases = split_into_phases(body, transposition);
  const int bytes = std::max(crossing_bytes(body, phases), 1);
  if (kMinTilePoints * bytes > kTileBytes) return Refusal{"too many values would pass through a tile"};

  // A tile reads one cache line from each of many rows, and writes long lines.
  const auto fitted = [&](int64_t tile_bytes) {
    const auto points = static_cast<int64_t>(std::bit_floor<uint64_t>(std::max(tile_bytes / bytes, kMinTilePoints)));
    return Tiles(body, transposition,
                 fit_tile(body, transposition, points, phases[0].side, std::max(16, kCacheLineBytes / bytes)));
  };
  const auto is_short = [&](const Transposition::Side& each) {
    return element_count(extents(body, each.axes)).hint() < 16;
  };
  // Lines that start anywhere must be longer still to be streamed. Whole rows may join up into one line.
  const int side = phases.back().side;
  const bool is_aligned = rows_are_aligned(body, transposition, side, kCacheLineBytes);
  const Access& heaviest = transposition.sides[side].accesses[0];
  const Tiles large = fitted(kTileBytes);
  const bool joins_up = large.is_whole(side) &&
                        is_linear(body, heaviest, std::array{large.axes(1 - side).back(), large.axes(side).front()});
  const int64_t line_length =
      large.length(side) * large.length(Tiles::kCommon) * (joins_up ? large.length(1 - side) : 1);
  const int element_bytes = byte_size(body.buffers[heaviest.buffer].dtype);
  const bool fills_lines = is_aligned || has_rare_ends(line_length, element_bytes);
  const Tiles tiles = fitted(kTileBytes / (std::ranges::any_of(transposition.sides, is_short) ? 8
                                           : fills_lines && !is_aligned                       ? 1
                                                                                              : 4));
  const bool joins_into_whole_lines =
      joins_up && tiles.is_whole(0) && tiles.is_whole(1) && line_length * element_bytes % kCacheLineBytes == 0;
  // The hardware cannot prefetch the lines that these stores overwrite, so streaming pays from half the usual size.
  const bool stream = (fills_lines || joins_into_whole_lines) && streams(body, kTileBytes, 2);
  return schedule_of(tiles, lanes, grain_of(body, lanes), stream, true);
}

std::vector<Schedule> alternative_transposes(const Body& body) {
  const std::optional<Transposition> transposition = find_transposition(body);
  if (!transposition) return {};
  const int bytes = crossing_bytes(body, split_into_phases(body, *transposition));
  std::vector<Schedule> schedules;
  for (const Tiles::Lengths& lengths : spread_of_tiles()) {
    const Tiles tiles(body, *transposition, lengths);
    const auto number = std::ssize(schedules);
    if (tiles.points() * bytes > kTileBytes) continue;
    schedules.push_back(schedule_of(tiles, 4 << number % 3, 1 + number, number % 2 == 1, number < 2));
  }
  return schedules;
}

}  // namespace fusile::cpu
