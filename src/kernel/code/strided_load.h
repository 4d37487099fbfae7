#pragma once

#include "kernel/code/builder.h"

namespace fusile {

/// A load whose lanes lie two, three or four elements apart, as one wider masked load and a shuffle. On a CPU that is
/// several times faster than a gather. kNoReg for any other offset, and for elements of under `least_masked_bytes`,
/// unless they have two, lie two apart and need no mask. `is_also_read` says whether the kernel reads the element at
/// that distance wherever it reads this one.
Reg load_strided(CodeBuilder& code, int buffer, const Expr& offset, Reg mask, int least_masked_bytes,
                 const std::function<bool(int distance)>& is_also_read);

}  // namespace fusile
