#pragma once

#include <functional>

#include "backend/cpu/schedules/matmul/blocking.h"

// Packing computes a block of a factor, with any prologue, into the order that the tiles read it in.

namespace fusile::cpu {

/// For one group of a block of the depth: a tile's row, or one of its vectors of columns, at a step of the line.
using LineReader = std::function<Reg(int number, const Expr& step)>;
using StripReader = std::function<LineReader(const Expr& group)>;
using PanelReader = std::function<LineReader(const Expr& panel, const Expr& group)>;

/// Where a block of packed columns starts, as [group][panel][step][column].
struct Panels {
  int buffer;
  Expr start;
};

/// Whether the factor, if it gives the rows, needs no packing: it has no prologue, and its steps lie close together.
bool can_read_in_place(const Gemm& gemm, int side);

void pack_columns(CodeBuilder& code, const Blocking& blocking, const Gemm::Factor& factor, const Emitter& outer,
                  const Span& columns, const Depth& depth, const Panels& panels);
PanelReader read_panels(CodeBuilder& code, const Blocking& blocking, const Panels& panels);
PanelReader read_columns_in_place(CodeBuilder& code, const Blocking& blocking, const Gemm::Factor& factor,
                                  const Block& block, const Depth& depth);

/// Emits a loop over the block's strips of rows, which are packed on the way unless they can be read as they lie.
void for_each_strip(CodeBuilder& code, const Blocking& blocking, const Gemm::Factor& factor, const Block& block,
                    const Depth& depth, const std::function<void(const Expr& strip, const StripReader& rows)>& visit);

}  // namespace fusile::cpu
