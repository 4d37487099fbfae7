#pragma once

#include <functional>

#include "frontend/aten/ops/indexing.h"

// Wide sums or counts for all of a large table would be filled and finished in vain, if indices name few of its slices.
// So they are kept in a small table, with a slot for each index. Equal indices agree on one of their slots.
namespace fusile::aten {

/// For each of a table's `count` slices, the one of `slots` that goes with an index which names it, or else `absent`.
Value slots_by_slice(const Call& call, Value indices, Value slots, const Expr& count, const Expr& absent, bool wraps);

/// What `write` makes of the base, where it changes only the selection but would pass over all.
Value on_named_slices(const Call& call, Value base, const Selection& selection,
                      const std::function<Value(Value base, const Selection&)>& write);

}  // namespace fusile::aten
