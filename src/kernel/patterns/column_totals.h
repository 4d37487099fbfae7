#pragma once

#include <vector>

#include "kernel/target.h"

// A body that reduces along its rows may also total its columns, as the backward of a layer norm does for the weight
// and bias. So the data is read once for both. The schedule shares the rows out among a fixed number of parts, and
// leaves each part's totals in memory, as [part][position in the row]. A second kernel then combines the parts.
namespace fusile {

/// The ways to see a group with some of its results as column totals. In each, those results stand as outputs of their
/// operand, with a stride of zero where they reduce.
struct ColumnView {
  Group group;
  std::vector<std::optional<ScalarOp>> combines;  ///< by output
};
std::vector<ColumnView> column_views(const Group& group);

/// Marks the stores of a body that was traced from `view`. False if they are not totals of its columns.
bool mark_column_totals(const ColumnView& view, Body& body);

/// The kernel as its schedule is to compile it: where it has column totals, it gets the parts' memory.
Bundle writing_parts(Bundle kernel);

/// `image`, which was compiled from `writing_parts(kernel)`, followed by the launches that combine its `parts`.
KernelImage with_column_totals(KernelImage image, const Bundle& kernel, int64_t parts, const Target& target);

}  // namespace fusile
