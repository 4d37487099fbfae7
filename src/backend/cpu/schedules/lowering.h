#pragma once

#include <functional>
#include <vector>

#include "backend/cpu/schedules/knobs.h"
#include "kernel/code/builder.h"

namespace fusile::cpu {

/// A function over independent tasks, which threads may share in any way.
struct Launch {
  Code code;
  Expr tasks;
  Expr points;  ///< in all the tasks together
};

/// A kernel in the loop IR: launches that run one after another, and the memory that they pass values in. A bundle has
/// one for each family, and they run together.
struct Lowered {
  struct Scratch {
    DType dtype;
    Expr elements;
  };
  std::vector<Launch> launches;
  std::vector<Scratch> scratch;
  int64_t band = 0;  ///< as in KernelImage
};

/// A launch whose code is a loop over its share of the tasks, with `emit_task` inside.
Launch make_launch(Code signature, const Expr& tasks, const Expr& points,
                   const std::function<void(CodeBuilder&, const Expr& task)>& emit_task);

Lowered lower_pointwise(const Body& body, const Assumptions& assumptions, const Knobs& knobs);
Lowered lower_ordered(const Body& body, const Assumptions& assumptions, const Knobs& knobs);
Lowered lower_reduction(const Body& body, const Assumptions& assumptions, const Knobs& knobs);

}  // namespace fusile::cpu
