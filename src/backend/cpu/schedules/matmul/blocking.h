#pragma once

#include "backend/cpu/schedules/matmul/matmul.h"
#include "kernel/code/emitter.h"

namespace fusile::cpu {

/// Some axes as one, cut into blocks. The depth has at least one, since a sum of nothing must be stored too.
struct Dimension {
  Dimension(std::vector<int> its_axes, Expr its_extent, int64_t its_block, int64_t fewest = 0)
      : axes(std::move(its_axes)),
        extent(std::move(its_extent)),
        block(its_block),
        blocks(max(ceil_div(extent, block), fewest)) {}

  std::vector<int> axes;
  Expr extent;
  int64_t block;
  Expr blocks;
};

/// One block of a dimension.
struct Span {
  Span(const Dimension& whole, const Expr& its_number)
      : dimension(&whole),
        number(its_number),
        first(number * whole.block),
        used(exact_div(whole.extent, whole.block) == whole.blocks ? whole.block
                                                                  : min(whole.block, whole.extent - first)) {}

  const std::vector<int>& axes() const { return dimension->axes; }
  int64_t block() const { return dimension->block; }

  const Dimension* dimension;
  Expr number;
  Expr first;
  Expr used;  ///< how much of it lies within the extent
};

/// A block of the depth: a piece of the line, for each of some groups.
struct Depth {
  Span line;
  Span groups;

  int64_t block() const { return line.block() * groups.block(); }
};

/// What a task sums.
struct Block {
  Emitter outer;
  Span rows;
  Span columns;
};

/// A product's knobs, as the sizes of its blocks.
struct Blocking {
  Blocking(const Gemm& its_gemm, const Matmul& its_knobs, const CpuInfo& cpu);

  /// Consecutive tasks share the larger factor, which then comes from memory once, and to one thread.
  bool has_rows_outside() const {
    return !gemm.totalled && gemm.factor(of_rows).load.bytes > gemm.factor(of_columns).load.bytes;
  }
  /// The blocks, in the order of the tasks.
  Shape grid() const;
  /// The rows and the columns at a place in the grid.
  std::pair<Span, Span> spans_at(const Shape& place) const;

  /// All groups of a piece of the line come before the next piece, as the taps of a filter lie together.
  Depth depth(const Expr& number) const {
    return {{line, floor_div(number, groups.blocks)}, {groups, mod(number, groups.blocks)}};
  }
  Expr depth_blocks() const { return line.blocks * groups.blocks; }
  /// Whether the results lie in lines along the rows, and not along the columns.
  bool transposes_results() const { return gemm.inner_factor() == of_rows; }
  int64_t strips() const { return rows.block / how.height; }
  int64_t panels() const { return columns.block / width; }
  /// Of the packed factor, in one block of columns and of the depth.
  int64_t packed_elements() const { return columns.block * line.block * groups.block; }
  /// The sums of a block have whole vectors of rows, so that they can be transposed.
  int64_t sum_elements() const { return round_up(rows.block, lanes) * columns.block; }

  /// The steps of the line that a tile takes in one trip of its loop.
  int64_t trip() const { return atom.has_tiles ? kSquare : 4; }
  DType word_dtype() const { return atom.elements() == 1 ? gemm.dtype() : DType::Int32; }

  const Gemm& gemm;
  const Matmul& how;
  const Atom& atom;
  bool has_instruction;  ///< or else the atom takes its plain lowering
  int of_columns;        ///< which factor
  int of_rows;
  int lanes;
  int64_t width;  ///< of a tile, and of a panel
  Dimension rows;
  Dimension columns;
  Dimension line;  ///< in words, the last of which are filled with zeros
  Dimension groups;
};

inline int local(CodeBuilder& code, DType dtype, int64_t elements) {
  return code.allocate(Code::Buffer::Space::Local, dtype, elements);
}

}  // namespace fusile::cpu
