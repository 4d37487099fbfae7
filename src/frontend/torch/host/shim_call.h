#pragma once

#include <memory>

#include "frontend/aten/lowering.h"
#include "runtime/host.h"

namespace fusile::torch {

/// A call of `op` straight into PyTorch's kernel, without the GIL or the dispatcher, if it is an attention. Otherwise
/// `general`, which runs the same operator on the same operands from Python. No result may be one that a program holds
/// as a Python object, as it does flash attention's uint64 seeds.
std::shared_ptr<const LibraryCall> fastest_call(const aten::Operator& op, std::shared_ptr<const LibraryCall> general);

}  // namespace fusile::torch
