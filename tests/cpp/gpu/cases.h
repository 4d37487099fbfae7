#pragma once

#include "gpu/harness.h"

// Kernels that several tests use.
namespace fusile::gpu {

/// Every operation that takes the dtype, each with an output of its own.
Case every_operation(DType dtype);
/// Every cast and bitcast from the dtype.
Case every_conversion(DType dtype);
std::vector<DType> all_dtypes();

/// `x * scale + shift`, with a scale for each row and a shift for each column.
Case scale_and_shift(DType dtype, const Expr& rows, const Expr& columns);
/// `x * scale` for an `x` of [batch, pixels, 40], with a scale for each image and each group of ten channels.
Case scale_by_group(const Expr& batch, const Expr& pixels);
Case softmax(DType dtype, const Shape& sizes, const std::vector<int>& dims);
Case plain_reduction(ScalarOp combine, DType dtype, const Shape& sizes, const std::vector<int>& dims);
/// Rows of a table, chosen by indices that may count from its end.
Case embedding(int64_t table_rows, int64_t count, int64_t width);

/// A factor over [rows, columns, depth], which varies along `own` and the depth.
ValueId factor(Case& one, DType dtype, const Shape& sizes, int own, bool runs_along_depth);
ValueId product(Case& one, ValueId left, ValueId right);
/// A bit of `layouts` says whether that factor runs along the depth.
ValueId product(Case& one, DType dtype, const Shape& sizes, int layouts = 3);

}  // namespace fusile::gpu
