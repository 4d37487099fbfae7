#pragma once

#include <functional>

#include "backend/cpu/schedules/matmul/words.h"

// Packing computes a block of a factor, with any prologue, into the order that the tiles read it in.

namespace fusile::cpu {

/// What a tile reads of a factor, for one group of a block of the depth.
struct Lines {
  /// A row's word, or a vector of columns' words, at a step of the line.
  std::function<Reg(int number, const Expr& step)> read;
  /// For an atom with tiles: where the first word is, and how far apart the rows are, or the steps of the columns.
  int buffer = 0;
  Expr start = 0;
  Expr pitch = 0;
};
using StripReader = std::function<Lines(const Expr& group)>;
using PanelReader = std::function<Lines(const Expr& panel, const Expr& group, bool is_known_whole)>;

/// Where a block of packed columns starts, as [group][panel][step][column].
struct Panels {
  int buffer;
  Expr start;
};

/// Whether the factor needs no packing if it gives the rows: it has no prologue, and its steps lie close together.
bool has_rows_in_place(const Gemm& gemm, const Atom& atom, int side);
/// Whether the atom can read it as it lies if it gives the columns.
bool has_columns_in_place(const Gemm& gemm, const Atom& atom, int side);

void pack_columns(CodeBuilder& code, const Blocking& blocking, const Gemm::Product& product, const Emitter& outer,
                  const Span& columns, const Depth& depth, const Panels& panels);
PanelReader read_panels(CodeBuilder& code, const Blocking& blocking, const Panels& panels);
PanelReader read_columns_in_place(CodeBuilder& code, const Blocking& blocking, const Gemm::Product& product,
                                  const Block& block, const Depth& depth);

/// Emits a loop over the block's strips of rows, which are packed on the way unless they can be read as they lie.
void for_each_strip(CodeBuilder& code, const Blocking& blocking, const Gemm::Product& product, const Block& block,
                    const Depth& depth, const std::function<void(const Expr& strip, const StripReader& rows)>& visit);

}  // namespace fusile::cpu
