#pragma once

#include "kernel/code/emitter.h"

// A warp's threads stand in 8 groups of 4 quarters, as in `ins::Mma`. Of each *unit* of 32 steps or columns, a quarter
// holds a *run* of 8. On the tensor cores those are four *pairs*, 8 apart:
//
//     consecutive     0 0 0 0 0 0 0 0 1 1 1 1 1 1 1 1 2 2 2 2 2 2 2 2 3 3 3 3 3 3 3 3
//     in pairs        0 0 1 1 2 2 3 3 0 0 1 1 2 2 3 3 0 0 1 1 2 2 3 3 0 0 1 1 2 2 3 3
//
// The rows of a right factor in shared memory can be permuted from the one order to the other. So along them a run is
// consecutive all the same, and whatever else is read or written there takes one access.

namespace fusile::gpu {

constexpr int kRun = 8;
constexpr int kPairs = kRun / 2;
constexpr int kUnit = 32;

/// Which of the consecutive rows stands in that one's place.
Expr in_pairs(const Expr& row);

/// A block of a factor in shared memory, as [slot][row][column]. While one slot is read, copies fill the others.
///
/// A 16-bit factor is cut into panels of columns, whose rows are swizzled as `ins::GroupMma` expects. That also lets 8
/// rows be read at once. The rows of a float32 factor are padded for the same end.
class SharedFactor {
 public:
  struct Sizes {
    DType element;
    int rows;
    int columns;
    int slots = 1;
    bool keeps_order = false;  ///< of its rows
    bool slides = false;       ///< as a window does, so its copies overlap

    int64_t slot_elements() const;
    int64_t bytes() const { return slots * slot_elements() * byte_size(element); }
  };
  /// The points of the factor at a row and some columns of the block. Where they are masked, it is zero.
  using Points = std::function<Emitter(const Expr& row, const Expr& columns)>;

  /// Rows that are permuted come in whole units. `Points` counts from its corner.
  struct Part {
    int64_t rows;
    int64_t columns;
    int64_t first_row = 0;
    int64_t first_column = 0;
  };

  SharedFactor(CodeBuilder& code, const Sizes& sizes);

  /// All threads take part. They must then await their copies, and meet at a barrier.
  void fill(const Expr& slot, const Expr& thread, TermId value, const Points& at, bool has_consecutive_columns,
            const Part& part) const;

  const Sizes& sizes() const { return sizes_; }
  int buffer() const { return buffer_; }
  int panel() const;
  /// The column is at the start of 16 bytes.
  Expr offset(const Expr& slot, const Expr& row, const Expr& column) const;

 private:
  bool start_copy(const Expr& to, Reg value, Reg mask, Reg exists) const;

  CodeBuilder& code_;
  Sizes sizes_;
  int buffer_;
};

}  // namespace fusile::gpu
