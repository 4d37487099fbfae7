#pragma once

#include "frontend/aten/call.h"

namespace fusile::aten {

/// Argument `position` as a list of one dimension, or of none for a 0-d tensor.
Dims softmax_dims(const Call& call, int position);
/// The trailing dimensions of `x` whose sizes argument `position` gives.
Dims normalized_dims(const Call& call, Value x, int position);
/// Every dimension of `direction` but the first or the last, which argument `position` names and `length` runs along.
Dims dims_of_weight_norm(const Call& call, int position, Value direction, Value length);
/// Every dimension of `x` but the channels.
Dims batch_dims(Value x);
/// A weight, bias or statistic, in the dtype of the arithmetic, or `absent` if it is None.
Value parameter(const Call& call, int position, double absent);
/// `values`, whose last dimension is the channels, with a dimension of size 1 for each one that follows those in `x`.
Value along_channels(Value values, Value x);
/// `x` with its channels, dimension 1, split in two: the groups, and the channels of each.
Value in_groups(Value x, const Expr& groups);

/// A row that is all -infinity gives zeros.
Value softmax_or_zeros(Value x, const Dims& dims);

}  // namespace fusile::aten
