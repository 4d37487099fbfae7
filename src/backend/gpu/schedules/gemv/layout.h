#pragma once

#include "backend/gpu/schedules/gemv/gemv.h"

namespace fusile::gpu {

/// A warp's threads, as in `ins::Mma`.
constexpr int kGroups = 8;
constexpr int kQuarters = 4;

/// A factor at the points of a piece, as [code][lane].
using Fragment = std::vector<Reg>;

/// The lanes of a vector, which cost a GPU nothing to take apart.
std::vector<Reg> scalars_of(CodeBuilder& code, Reg vector, int lanes);

/// How a GEMV is cut, with the knobs brought within what the body and the device allow.
struct GemvLayout {
  /// A thread's part of a unit of the depth.
  struct Piece {
    Expr unit;
    Expr group;
    Expr first;            ///< along the line
    Reg in_line = kNoReg;  ///< the mask of the lanes that may be loaded
    Reg mask = kNoReg;     ///< and that of those that count
  };

  GemvLayout(const Gemv& gemv, const GemvKnobs& knobs, const GpuInfo& gpu);

  int features() const { return how.teams * kGroups * features_of_thread; }  ///< of a block
  int threads() const { return kWarpThreads * how.split * how.teams; }
  std::array<TermId, 2> factors(const Gemv::Product& product) const {
    return how.mma ? product.narrow_factors : product.factors;
  }
  Expr units() const { return ceil_div(pieces, kQuarters); }
  int fragment_size() const { return codes * depth_lanes; }
  int64_t staged_elements() const { return units().hint() * kQuarters * fragment_size() * live_rows; }

  /// A unit may be cut short only if `may_be_last`.
  Piece piece(CodeBuilder& code, const Expr& unit, const Expr& quarter, bool may_be_last) const;
  /// Points past the end of the depth count as zero, in both factors.
  Fragment masked(CodeBuilder& code, Fragment fragment, const Piece& piece) const;

  GemvKnobs how;
  int features_of_thread;
  int codes;        ///< the points of the unrolled axes
  int depth_lanes;  ///< how much of the line a piece has
  Expr line;
  Expr pieces;
  int64_t live_rows = 0;  ///< the most that a block has, without those that only fill a tile
  bool fits = false;
};

}  // namespace fusile::gpu
