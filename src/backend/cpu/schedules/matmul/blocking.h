#pragma once

#include "backend/cpu/schedules/matmul/matmul.h"
#include "kernel/code/emitter.h"

namespace fusile::cpu {

/// The steps of the line that a tile takes in one trip of its loop.
constexpr int kUnroll = 4;

/// Some axes as one, cut into blocks.
struct Dimension {
  Dimension(const Body& body, std::vector<int> its_axes, int64_t its_block)
      : axes(std::move(its_axes)),
        extent(element_count(extents(body, axes))),
        block(its_block),
        blocks(ceil_div(extent, block)) {}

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
        used(exact_div(whole.extent, whole.block) ? whole.block : min(whole.block, whole.extent - first)) {}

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
  Blocking(const Gemm& its_gemm, const Matmul& its_knobs);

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

  const Gemm& gemm;
  const Matmul& how;
  int of_columns;  ///< which factor
  int of_rows;
  int lanes;
  int64_t width;  ///< of a tile, and of a panel
  Dimension rows;
  Dimension columns;
  Dimension line;
  Dimension groups;
};

inline int local_floats(CodeBuilder& code, int64_t elements) {
  return code.allocate(Code::Buffer::Space::Local, DType::Float32, elements);
}

}  // namespace fusile::cpu
