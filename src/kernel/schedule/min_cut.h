#pragma once

#include <span>
#include <utility>
#include <vector>

namespace fusile {

constexpr int kUncuttable = 1 << 24;

/// The vertices of least total weight that leave no path from a source to a sink. Sources and sinks may be among them.
/// Of equal cuts, it is the one nearest to the sources. Its time grows with the weight of the cut.
std::vector<int> min_cut(std::span<const int> weights, std::span<const std::pair<int, int>> edges,
                         std::span<const int> sources, std::span<const int> sinks);

}  // namespace fusile
