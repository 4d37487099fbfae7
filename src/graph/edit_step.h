#pragma once

#include <map>
#include <optional>

#include "graph/edits.h"

namespace fusile {

/// The edits that lead from one state of a whole tensor to the next.
struct EditStep {
  ValueId start;
  Shape start_strides;
  std::map<ValueId, Edit> edits = {};
};

/// How `state`, laid out with `strides`, comes from an earlier state in the same memory, if it does. The earlier one
/// may have other sizes, if a view lies between them.
std::optional<EditStep> step_before(const Graph& graph, ValueId state, const Shape& strides);

}  // namespace fusile
