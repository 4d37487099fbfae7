#pragma once

#include "backend/gpu/schedules/matmul/box_copies.h"

namespace fusile::gpu {

/// The terms at which the sums, after any bias or scale, are rounded to 16 bits. Nothing if a store sees more of them,
/// or if those would not halve the registers.
std::optional<std::vector<TermId>> find_roundings(const Tiling& tiling);

/// A thread's rounded results of one tile, whose epilogue runs piece by piece while the next tile is multiplied. A
/// piece is some units of one row. It is always the first in the registers, which then move up, so one loop takes them
/// all.
class HeldTile {
 public:
  HeldTile(CodeBuilder& code, const Tiling& tiling, const WarpProduct& product, const Expr& quarter);

  /// A thread's points, as [pair][row].
  using Points = std::vector<std::vector<Emitter>>;
  /// Starts to load what the tile's rounding needs.
  Points start_rounding(const TilePlace& place) const;
  void hold(Points pairs, const Runs& sums) const;

  /// Starts to load what the next piece reads for each result, as far as registers hold that. It may be past the last.
  void load_ahead(const TilePlace& place, const Expr& piece, Reg exists) const;
  /// The points of that piece, for which it starts the other loads.
  std::vector<Emitter> start_piece(const TilePlace& place, const Expr& piece, Reg exists) const;
  /// Pieces go in order, and a whole warp takes part.
  void finish_piece(std::vector<Emitter> runs) const;

 private:
  Emitter at_row(const TilePlace& place, const Expr& row, Reg exists = kNoReg) const;
  Emitter at_columns(const Emitter& row, const Expr& columns) const;
  std::vector<Emitter> runs_of(const TilePlace& place, const Expr& piece, Reg exists) const;

  CodeBuilder& code_;
  const Tiling& tiling_;
  const Body& body_;
  const WarpProduct& product_;
  Expr quarter_;
  int units_;  ///< in a row
  Emitter scalars_;
  std::vector<TermId> roundings_;
  std::vector<TermId> loads_before_;  ///< those that the roundings need
  std::vector<TermId> loads_after_;
  std::map<TermId, std::vector<Reg>> ahead_;  ///< variables of words, by load and run
  std::vector<std::vector<Reg>> held_;        ///< variables of four words, as [rounding][row and unit]
};

}  // namespace fusile::gpu
