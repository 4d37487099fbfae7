#pragma once

#include <vector>

#include "kernel/body/body.h"

namespace fusile {

/// One pass over the reduced axes.
struct Stage {
  std::vector<TermId> reductions;  ///< accumulated in this pass, known after it
  std::vector<int> stores;         ///< the stores over the whole domain that this pass makes
  std::vector<int> column_totals;  ///< the stores that this pass adds each row to
  /// A schedule that holds the row on chip saves `keeps` in this pass and binds `reuses` from what was saved earlier.
  /// Any of them may be left out, and is then computed again.
  std::vector<TermId> keeps;
  std::vector<TermId> reuses;
};

struct Stages {
  std::vector<Stage> passes;
  std::vector<int> row_stores;  ///< the stores over the kept axes alone, made after the last pass
};

/// The passes of a body that has a reduction. Softmax has three: the maximum, the sum, and the quotient.
Stages split_into_stages(const Body& body);

}  // namespace fusile
