#pragma once

#include <vector>

#include "kernel/patterns/transposition.h"

namespace fusile {

/// One walk over a tile, in the order of one side. What a phase sends, the next one receives, transposed.
struct TilePhase {
  int side;
  std::vector<TermId> receives = {};
  std::vector<TermId> sends = {};  ///< computed before any of the stores is made
  std::vector<int> stores = {};

  /// All that it computes.
  std::vector<TermId> results(const Body& body) const;
};

/// Cuts the body where the fewest bytes change sides. There are two phases, and a third if the first side stores a
/// value that needs the second side's loads.
std::vector<TilePhase> split_into_phases(const Body& body, const Transposition& transposition);

/// How many bytes change sides for each point.
int crossing_bytes(const Body& body, const std::vector<TilePhase>& phases);

}  // namespace fusile
