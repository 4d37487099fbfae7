#pragma once

#include "backend/gpu/schedules/matmul/tiling.h"

namespace fusile::gpu {

/// The side of a panel, and the depth of a step.
constexpr int kBoxSide = 64;

/// A factor as a strided tensor, from the innermost dimension outwards. Those after the first two are of the batch.
struct StridedFactor {
  int buffer;
  Expr offset;
  Shape sizes = {};
  Shape strides = {};
  std::vector<int> outer = {};  ///< the axes of the batch that it varies along
};

/// Nothing unless a tensor map can describe it: it is a plain load, whose rows are aligned.
std::optional<StridedFactor> as_strided_factor(const Tiling& tiling, const Tiling::Side& side, TermId factor,
                                               const Assumptions& assumptions);

/// Where a tile of the result lies.
struct TilePlace {
  Expr entry;  ///< of the batch
  Expr first_row;
  Expr first_column;
};

/// Brings the steps of a GEMM's factors to their slots in shared memory, by the tensor memory accelerator. One thread
/// starts all the copies, and what lies past a factor's end arrives as zeros.
class BoxCopies {
 public:
  /// That a block needs for its tensor maps, in the kernel's last argument.
  static int64_t scratch_bytes(const Tiling& tiling);
  /// Besides the factors.
  static constexpr int64_t kSharedBytes = 256;

  /// All threads take part.
  BoxCopies(CodeBuilder& code, const Tiling& tiling, const Assumptions& assumptions, const SharedFactor& left,
            const SharedFactor& right, const Expr& block, const Expr& thread);

  /// Turns count the steps of all the block's tiles. No thread may still be reading the turn's slot.
  void start(const Expr& turn, const TilePlace& place, const Expr& step, Reg exists) const;
  void await(const Expr& turn) const;

 private:
  struct Source {
    StridedFactor tensor;
    const SharedFactor* shared;
    bool is_left;
    bool rows_are_steps;
    int count;  ///< of its rows or columns in a tile
    int first;  ///< where those start in a slot

    /// One box has all of it, unless it lies along its own axes and so in several panels.
    int box_rows() const { return rows_are_steps ? kBoxSide : count; }
  };

  Reg map_of(size_t source) const;

  CodeBuilder& code_;
  const Tiling& tiling_;
  Expr block_;
  Expr thread_;
  int maps_;
  int counters_;
  std::vector<Source> sources_;
};

}  // namespace fusile::gpu
