#include "backend/gpu/schedules/transpose/transpose.h"

#include <algorithm>
#include <bit>

#include "backend/gpu/schedules/steps.h"
#include "backend/gpu/schedules/transpose/shared_tile.h"

namespace fusile::gpu {
namespace {

constexpr int64_t kMinTilePoints = 256;
constexpr int kCacheLineBytes = 128;
constexpr int kSectorBytes = 32;

/// The emitter for the points at `place` in the tile at `origin`.
Emitter enter(CodeBuilder& code, Emitter emitter, const Tiles& tiles, int side, const Shape& origin,
              const Shape& place) {
  // Counted in the points inside it, the edge of a dimension often falls between two vectors.
  Expr inside = 0;
  int64_t points_inside = 1;
  const std::array<int, 4> order = Tiles::walk(side);
  for (int i = 3; i >= 0; --i) {
    const int dimension = order[i];
    const Expr position = origin[dimension] + place[dimension];
    const Expr& extent = tiles.extent(dimension);
    const bool is_ragged = !exact_div(extent, tiles.length(dimension));
    const Reg mask = is_ragged ? code.less(position * points_inside + inside, extent * points_inside) : kNoReg;
    emitter = emitter.at(tiles.axes(dimension), position, mask);
    if (!tiles.is_whole(dimension)) continue;
    inside += place[dimension] * points_inside;
    points_inside *= tiles.length(dimension);
  }
  return emitter;
}

/// Whether vectors of this side's heaviest access are consecutive and aligned in every tile.
bool vectorises(const Body& body, const Assumptions& assumptions, const Tiles& tiles, const Access& access, int side,
                int lanes) {
  if (tiles.points() % lanes != 0 || assumptions.alignments[access.buffer] < kWidestAccess) return false;
  const Expr lane = CodeBuilder::lane(lanes);
  const Expr vector = Expr::variable(Role::Register, 0, tiles.points() / lanes);
  const Shape place = Walk{side, lanes, tiles.length(side)}.place(tiles, vector * lanes + lane);
  Shape point(body.axes.size());
  for (int dimension = 0; dimension < 4; ++dimension) {
    const int64_t length = tiles.length(dimension);
    const Expr tile = Expr::variable(Role::Register, dimension + 1, ceil_div(tiles.extent(dimension), length));
    const Shape index = unflatten_index(tile * length + place[dimension], extents(body, tiles.axes(dimension)));
    for (size_t i = 0; i < index.size(); ++i) point[tiles.axes(dimension)[i]] = index[i];
  }
  const std::optional<Linear> offset = linear_in(substitute(access.offset, Role::Axis, point), lane);
  return offset && offset->coefficient == 1 && known_divisor(offset->rest) % lanes == 0;
}

/// Rows that start within a sector share it with the next tile, and writing part of one is slow.
bool stores_split_sectors(const Body& body, const Transposition& transposition, int side) {
  return transposition.common.empty() && std::ranges::any_of(transposition.sides[side].accesses, &Access::is_store) &&
         !rows_are_aligned(body, transposition, side, kSectorBytes);
}

/// Tiles follow each other along the side that is stored last, unless only the other one has sectors to complete.
int leading_side(const Body& body, const Transposition& transposition, const std::vector<TilePhase>& phases) {
  const int last = phases.back().side;
  return stores_split_sectors(body, transposition, 1 - last) && !stores_split_sectors(body, transposition, last)
             ? 1 - last
             : last;
}

class Lowering {
 public:
  Lowering(const Body& body, const Assumptions& assumptions, const Transposition& transposition, const Transpose& how)
      : body_(body),
        tiles_(body, transposition, how.tile),
        phases_(split_into_phases(body, transposition)),
        leading_side_(leading_side(body, transposition, phases_)),
        threads_(how.threads),
        code_(signature_of(body, assumptions)) {
    for (const int side : {0, 1}) {
      const int lanes = how.lanes[side];
      const Body::Buffer& heaviest = body.buffers[transposition.sides[side].accesses[0].buffer];
      // Strips let a thread work out the address of a row once for several steps. On one side they also keep a warp's
      // columns within the banks. Rows that are whole may follow each other in memory, and are not cut.
      const bool spares_banks = side == phases_[1].side && lanes > 1;
      const int64_t strip = spares_banks ? kCacheLineBytes / byte_size(heaviest.dtype) : kWarpThreads * lanes;
      const bool in_strips =
          tiles_.length(Tiles::kCommon) == 1 && tiles_.length(side) % strip == 0 && tiles_.length(1 - side) >= 8;
      walks_[side] = {side, lanes, in_strips ? strip : tiles_.length(side)};
    }
  }

  Lowered run() && {
    origin_ = tiles_.origin(code_.coordinate(ins::Coordinate::Kind::Block, tiles_.count()), leading_side_);
    std::vector<Steps> steps;
    for (const TilePhase& phase : phases_) steps.push_back(steps_of(walks_[phase.side]));
    // The second phase's loads wait for memory together with the first's.
    load_early(body_, steps[0].emitters, phases_[0].results(body_), {}, 2 * kMaxEarlyLoads);
    load_early(body_, steps[1].emitters, phases_[1].results(body_), phases_[1].receives);
    std::vector<Crossing> crossings;
    for (size_t i = 0; i < phases_.size(); ++i) crossings = perform(phases_[i], steps[i], crossings);
    return {{{"fusile_transpose", std::move(code_).finish(), tiles_.count(), threads_}}};
  }

 private:
  struct Steps {
    std::vector<Emitter> emitters;
    std::vector<Shape> places;
    std::vector<Reg> masks;  ///< of the threads that have a part of the tile
  };
  struct Crossing {
    TermId term;
    int buffer;
    SharedLayout layout;
  };

  Steps steps_of(const Walk& walk) {
    const Expr thread = code_.coordinate(ins::Coordinate::Kind::Thread, threads_);
    const int64_t vectors = tiles_.points() / walk.lanes;
    Steps steps;
    for (int64_t first = 0; first < vectors; first += threads_) {
      const Position at = position_in(code_, thread + first, vectors, walk.lanes);
      steps.places.push_back(walk.place(tiles_, at.element));
      steps.masks.push_back(at.mask);
      const Emitter outside = Emitter(body_, code_).at({}, 0, at.mask);
      steps.emitters.push_back(enter(code_, outside, tiles_, walk.side, origin_, steps.places.back()));
    }
    return steps;
  }

  std::vector<Crossing> perform(const TilePhase& phase, Steps& steps, const std::vector<Crossing>& received) {
    std::vector<Crossing> sent;
    for (const TermId term : phase.sends) {
      const DType dtype = body_.terms[term].dtype;
      const auto [known, is_new] = layouts_.try_emplace(byte_size(dtype));
      if (is_new) known->second = choose_layout(tiles_, walks_, byte_size(dtype));
      const int buffer = code_.allocate(Code::Buffer::Space::Shared, dtype, known->second.elements(tiles_));
      sent.push_back({term, buffer, known->second});
    }
    // Even with nothing to receive, it may overwrite what another thread read in the phase before.
    if (&phase != phases_.data()) code_.append({ins::Barrier{}});
    for (size_t step = 0; step < steps.emitters.size(); ++step) {
      Emitter& emitter = steps.emitters[step];
      for (const auto& [term, buffer, layout] : received) {
        emitter.bind(term, code_.load(buffer, layout.offset(tiles_, steps.places[step]), steps.masks[step]));
      }
      for (const auto& [term, buffer, layout] : sent) {
        code_.store(buffer, layout.offset(tiles_, steps.places[step]), emitter.value(term), steps.masks[step]);
      }
      emitter.store(phase.stores);
    }
    return sent;
  }

  const Body& body_;
  Tiles tiles_;
  std::vector<TilePhase> phases_;
  int leading_side_;
  int threads_;
  CodeBuilder code_;
  std::array<Walk, 2> walks_{};
  Shape origin_;
  std::map<int, SharedLayout> layouts_;  ///< by the size of an element
};

Offer choose_tiles(const Body& body, const Assumptions& assumptions, const GpuInfo& gpu,
                   const Transposition& transposition) {
  const std::vector<TilePhase> phases = split_into_phases(body, transposition);
  const int bytes = std::max(crossing_bytes(body, phases), 1);
  const double points = point_count(body, ~AxisSet{0});
  if (points < static_cast<double>(gpu.multiprocessors * kMinTilePoints)) {
    return Refusal{"it has too few elements to give each multiprocessor a tile"};
  }
  // Where stores split sectors, rows are longer, and a thread has few steps, so that the parts of a sector soon meet.
  // If both sides split them, the leading one has its neighbours close in time, so the other gets the long rows.
  const int leading = leading_side(body, transposition, phases);
  const bool is_aligned = !stores_split_sectors(body, transposition, leading);
  const bool both_split = stores_split_sectors(body, transposition, 1 - leading);
  // Where the other side stores 16-bit elements, as for a result in two layouts, it gets them as well.
  const bool other_stores_halves =
      is_aligned && bytes == 2 && std::ranges::any_of(transposition.sides[1 - leading].accesses, &Access::is_store);
  const int long_side = both_split || other_stores_halves ? 1 - leading : leading;
  const int64_t width = is_aligned && !other_stores_halves ? 64 : 128;
  int64_t wanted = !both_split && (bytes == 1 || (bytes == 2 && width == 128)) ? 8192 : 4096;
  while (wanted > kMinTilePoints && points < static_cast<double>(wanted * gpu.multiprocessors * 4)) wanted /= 2;
  const auto fitted = [&] {
    return Tiles(body, transposition, fit_tile(body, transposition, wanted, long_side, std::min(width, wanted / 16)));
  };
  while (wanted > kMinTilePoints && fitted().points() * bytes > kMaxTileBytes) wanted /= 2;
  const Tiles tiles = fitted();
  if (tiles.points() * bytes > kMaxTileBytes) return Refusal{"too many values would pass through shared memory"};

  std::array<int, 2> lanes{};
  for (const int side : {0, 1}) {
    const Access& heaviest = transposition.sides[side].accesses[0];
    lanes[side] = std::min(8, kWidestAccess / byte_size(body.buffers[heaviest.buffer].dtype));
    while (lanes[side] > 1 && !vectorises(body, assumptions, tiles, heaviest, side, lanes[side])) lanes[side] /= 2;
  }
  const auto threads = static_cast<int64_t>(std::bit_floor<uint64_t>(tiles.points() / std::max(lanes[0], lanes[1])));
  const bool is_crowded = !is_aligned && tiles.points() * bytes >= (both_split ? 4096 : 16384);
  const int most_threads = is_crowded ? kMaxBlockThreads : kTiledThreads;
  return encode(
      Transpose{tiles.lengths(), static_cast<int>(std::clamp<int64_t>(threads, kWarpThreads, most_threads)), lanes});
}

}  // namespace

Offer offer_transpose(const Body& body, const Assumptions& assumptions, const GpuInfo& gpu) {
  return offer_tiles(body, [&](const Transposition& found) { return choose_tiles(body, assumptions, gpu, found); });
}

Lowered lower(const Body& body, const Assumptions& assumptions, const Transpose& how) {
  return Lowering(body, assumptions, find_transposition(body).value(), how).run();
}

}  // namespace fusile::gpu
