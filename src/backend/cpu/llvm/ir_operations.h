#pragma once

#include <vector>

#include "backend/cpu/cpu_info.h"
#include "backend/cpu/llvm/ir_writer.h"

// The scalar operations in LLVM IR. None yields poison, whatever its operands.
namespace fusile::cpu {

/// Any operation but Cast and Bitcast, on operands of `dtype`. What has no instruction calls the C library per lane.
IrValue write_operation(IrWriter& ir, ScalarOp op, DType dtype, const std::vector<IrValue>& operands);

/// Converts as eager PyTorch does on this processor, also where C++ leaves the result undefined.
IrValue write_cast(IrWriter& ir, const CpuInfo& processor, const IrValue& value, DType from, DType to);

IrValue truncate_to_bfloat16(IrWriter& ir, const IrValue& value);

/// As ins::Lookup.
IrValue write_lookup(IrWriter& ir, const CpuInfo& processor, const IrValue& table, const IrValue& indices);

}  // namespace fusile::cpu
