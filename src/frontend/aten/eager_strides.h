#pragma once

#include <cstdint>
#include <utility>
#include <vector>

// The strides that eager gives an elementwise result, those of dimensions of size 1 included.

namespace fusile::aten {

using Integers = std::vector<int64_t>;
/// Sizes, none of them 0, and strides.
using Layout = std::pair<Integers, Integers>;

/// For a result of `sizes`, to which the operands broadcast.
Integers strides_of_loop(const Integers& sizes, const std::vector<Layout>& operands);

/// For a copy that preserves the layout.
Integers strides_of_copy(const Layout& source);

}  // namespace fusile::aten
