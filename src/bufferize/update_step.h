#pragma once

#include <map>
#include <optional>

#include "bufferize/partial_updates.h"

namespace fusile {

/// The edits that lead from one state of a whole tensor to the next.
struct UpdateStep {
  ValueId start;
  Shape start_strides;
  std::map<ValueId, PartialUpdate> edits = {};
};

/// How `state`, laid out with `strides`, comes from an earlier state in the same memory, if it does. The earlier one
/// may have other sizes, if a view lies between them.
std::optional<UpdateStep> step_before(const Graph& graph, ValueId state, const Shape& strides);

}  // namespace fusile
