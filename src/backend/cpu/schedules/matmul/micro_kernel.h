#pragma once

#include "backend/cpu/schedules/matmul/prefetching.h"

namespace fusile::cpu {

/// What a tile reads, for one group of a block of the depth.
struct Operands {
  Lines rows;
  Lines columns;
  std::vector<Stream> streams;
};

/// Sums one tile of so many vectors over a block of the depth, with the atom. The result is added to the block's buffer
/// of sums from `first` on, or stored there if the depth has one block.
void multiply_tile(CodeBuilder& code, const Blocking& blocking, const Depth& depth, int vectors,
                   const std::function<Operands(const Expr& group)>& operands_of, int sums, const Expr& first);

}  // namespace fusile::cpu
