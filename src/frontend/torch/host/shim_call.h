#pragma once

#include <memory>

#include "frontend/aten/lowering.h"
#include "kernel/target_info.h"
#include "runtime/host.h"

namespace fusile::torch {

/// A call of `op` straight into PyTorch's kernel, without the GIL or the dispatcher, if it is a matrix product, a
/// convolution or an attention. Otherwise `general`, which runs the same operator on the same operands from Python.
std::shared_ptr<const LibraryCall> fastest_call(const aten::Operator& op, std::shared_ptr<const LibraryCall> general);

/// Whether PyTorch's BLAS says that it leaves the CPU's widest vectors unused.
bool is_blas_slow(const TargetInfo& cpu);

}  // namespace fusile::torch
