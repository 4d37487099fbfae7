#include "backend/gpu/schedules/matmul/persistent.h"

#include <algorithm>

#include "backend/gpu/schedules/gemv/layout.h"
#include "backend/gpu/schedules/matmul/held_tile.h"

namespace fusile::gpu {
namespace {

constexpr int kPiecesOfTrip = 4;

/// The tiles of the result, in the order in which they run: band by band of columns, and in each row by row.
struct TileOrder {
  Expr entries;
  Expr rows;
  Expr columns;
  int64_t band;

  explicit TileOrder(const Tiling& tiling)
      : entries(tiling.gemm.count(tiling.gemm.outer)),
        rows(ceil_div(tiling.gemm.count(tiling.rows.axes), tiling.how.rows())),
        columns(tiling.column_tiles()),
        band(std::clamp<int64_t>(columns.range().max, 1, tiling.how.band)) {}

  Expr count() const { return entries * rows * columns; }
  Shape extents() const { return {entries, rows, columns}; }

  Shape at(CodeBuilder& code, const Expr& number) const {
    const auto named = [&](const Expr& value, const Expr& extent) { return code.name(code.index(value), extent); };
    const Division entry = entries == 1 ? Division{0, number} : divide(number, rows * columns);
    const Division bands = divide(entry.remainder, rows * band);
    // The last band may be narrower.
    const Expr width =
        exact_div(columns, band) ? band : 1 + named(min(band, columns - bands.quotient * band) - 1, band);
    const Division place = divide(named(bands.remainder, rows * band), width);
    return {entry.quotient, place.quotient, bands.quotient * band + place.remainder};
  }
};

class PersistentBlock {
 public:
  PersistentBlock(CodeBuilder& code, const Tiling& tiling, const Assumptions& assumptions, const Expr& blocks)
      : code_(code),
        tiling_(tiling),
        how_(tiling.how),
        order_(tiling),
        blocks_(blocks),
        steps_(max(tiling.steps(), std::max(how_.pieces, ahead()))),
        block_(code.coordinate(ins::Coordinate::Kind::Block, blocks)),
        thread_(code.coordinate(ins::Coordinate::Kind::Thread, how_.threads())),
        left_(code, tiling.left_sizes()),
        product_(code, how_.atom, thread_, SharedFactor(code, tiling.right_sizes()), tiling.columns.rows_are_steps),
        copies_(code, tiling, assumptions, left_, product_.right(), block_, thread_),
        held_(code, tiling, product_, mod(thread_, kQuarters)) {}

  void run() {
    // Finding a place takes divisions, which should not keep the tensor cores waiting.
    const Place last = new_place(0);
    const Place current = new_place(0);
    const Place next = new_place(1);
    code_.loop(0, ahead(), [&](const Expr& turn) { copies_.start(turn, read(current), turn, kNoReg); });
    const auto take_tile = [&](const Expr& round) {
      const Round now{round, read(last), read(current), read(next)};
      const RunVariables sums(code_, 2, tiling_.all_columns() / kUnit);
      run_epilogue(now.last, code_.less(0, round), [&](const Expr& step) { take_step(now, step, sums); });
      code_.loop(how_.pieces, steps_, [&](const Expr& step) { take_step(now, step, sums); });
      held_.load_ahead(now.current, 0, kNoReg);
      HeldTile::Points pairs = held_.start_rounding(now.current);
      move(last, current);
      move(current, next);
      move(next, new_place(round + 2));
      held_.hold(std::move(pairs), product_.finished(sums.read()));
    };
    code_.loop(0, ceil_div(order_.count() - block_, blocks_), take_tile, 1, order_.count());
    run_epilogue(read(last), kNoReg, [](const Expr&) {});
  }

 private:
  /// Variables for a tile's entry, row and column.
  using Place = std::vector<Reg>;
  struct Round {
    Expr number;
    TilePlace last;
    TilePlace current;
    TilePlace next;
  };

  int ahead() const { return how_.stages - 1; }
  Expr tile_of(const Expr& round) const { return round * blocks_ + block_; }

  /// Past the end, it is that of the last tile.
  Place new_place(const Expr& round) const {
    const Expr number = code_.name(code_.index(min(tile_of(round), order_.count() - 1)), order_.count());
    Place place;
    for (const Expr& part : order_.at(code_, number)) place.push_back(code_.variable(code_.index(part)));
    return place;
  }
  TilePlace read(const Place& place) const {
    Shape at = order_.extents();
    for (size_t k = 0; k < at.size(); ++k) at[k] = at[k] == 1 ? 0 : code_.name(code_.read(place[k]), at[k]);
    return {at[0], at[1] * how_.rows(), at[2] * how_.columns};
  }
  void move(const Place& to, const Place& from) const {
    for (size_t k = 0; k < to.size(); ++k) code_.write(to[k], code_.read(from[k]));
  }

  /// Of the held tile. Each piece's loads have `meanwhile` to arrive in.
  void run_epilogue(const TilePlace& place, Reg exists, const std::function<void(const Expr&)>& meanwhile) const {
    const auto take_piece = [&](const Expr& number) {
      std::vector<Emitter> piece = held_.start_piece(place, number, exists);
      held_.load_ahead(place, number + 1, exists);
      meanwhile(number);
      held_.finish_piece(std::move(piece));
    };
    // Unrolled, the held registers move only once for several pieces.
    code_.loop(0, how_.pieces, take_piece, static_cast<int>(even_part(how_.pieces, kPiecesOfTrip)));
  }

  void take_step(const Round& round, const Expr& step, const RunVariables& sums) const {
    const Expr turn = round.number * steps_ + step;
    copies_.await(turn);
    sums.write(product_.keep_going({left_, tiling_.rows.rows_are_steps, turn}, turn, sums.read()));
    // Past this, none still reads the slot before.
    code_.append({ins::Barrier{}});
    const Expr later = step + ahead();
    copies_.start(turn + ahead(), round.current, later, code_.less(later, steps_));
    copies_.start(turn + ahead(), round.next, later - steps_,
                  code_.both(code_.less(steps_, later + 1), code_.less(tile_of(round.number + 1), order_.count())));
  }

  CodeBuilder& code_;
  const Tiling& tiling_;
  const TiledMatmul& how_;
  const TileOrder order_;
  const Expr blocks_;
  const Expr steps_;  ///< any that lie past the depth multiply zeros
  const Expr block_;
  const Expr thread_;
  const SharedFactor left_;
  const WarpProduct product_;
  const BoxCopies copies_;
  const HeldTile held_;
};

}  // namespace

bool can_persist(const Tiling& tiling, const Assumptions& assumptions, const GpuInfo& gpu) {
  const TiledMatmul& how = tiling.how;
  const auto is_strided = [&](const Tiling::Side& side) {
    return std::ranges::all_of(
        side.factors, [&](TermId factor) { return as_strided_factor(tiling, side, factor, assumptions).has_value(); });
  };
  const bool has_the_knobs = how.atom == Atom::GroupMma && how.tiles == 1 && how.depth == kBoxSide &&
                             how.columns % kBoxSide == 0 && how.pieces % 2 == 0 &&
                             2 * how.columns / kUnit % how.pieces == 0;
  return gpu.makes_tensor_maps && has_the_knobs &&
         tiling.shared_bytes() + BoxCopies::kSharedBytes <= gpu.shared_bytes && !tiling.gemm.totalled &&
         tiling.rows.factors.size() == 1 && is_strided(tiling.rows) && is_strided(tiling.columns) &&
         find_roundings(tiling);
}

Lowered lower_persistent(const Tiling& tiling, const Assumptions& assumptions, const GpuInfo& gpu) {
  const Expr blocks = min(TileOrder(tiling).count(), gpu.multiprocessors);
  CodeBuilder code(signature_of(tiling.gemm.body, assumptions, std::array{DType::UInt8}));
  PersistentBlock(code, tiling, assumptions, gpu.multiprocessors).run();
  return {{{.name = "fusile_matmul",
            .code = std::move(code).finish(),
            .blocks = blocks,
            .threads = tiling.how.threads(),
            .has_dynamic_shared = true,
            .resident_blocks = 1,
            .packs_lanes = true}},
          {blocks * BoxCopies::scratch_bytes(tiling)}};
}

}  // namespace fusile::gpu
