#pragma once

#include <string_view>
#include <vector>

#include "backend/gpu/gpu_info.h"
#include "backend/gpu/launch.h"
#include "kernel/schedule/kinds.h"

namespace fusile::gpu {

/// A thread computes a tile of the domain, point by point and in straight code. Its points share what they load, and
/// what they compute from one element. Neighbouring elements travel in vectors, along whichever axis each tensor is
/// consecutive in. For a 3x3 window over rows of 56 bfloat16, and a tile of 4 by 8 results:
///
///     6 rows of the image, each as one vector of 8 and an element on either side      18 loads in place of 288
///     an activation before the window                                                 60 times in place of 288
///
/// A thread loops over the tiles of the reduced axes, if there are several. A long loop is shared among `team * split`
/// threads, and a second launch combines the results of its `split` parts in a fixed order.
struct Stencil {
  static constexpr std::string_view kind = "stencil";

  std::vector<int> lengths;  ///< of a tile, by axis
  int threads = 0;           ///< a power of two
  /// If not 0, so many neighbouring threads lie along the innermost axis, and then the next ones along the second.
  int band = 0;
  int team = 1;  ///< a power of two, at most `threads`
  int split = 1;

  void each_knob(auto visit) {
    for (size_t axis = 0; axis < lengths.size(); ++axis) visit(text("length_", axis).c_str(), lengths[axis]);
    visit("threads", threads);
    visit("band", band);
    visit("team", team);
    visit("split", split);
  }
};

inline Stencil stencil_in(const Schedule& schedule, const Body& body) {
  return decode(schedule, Stencil{std::vector<int>(body.axes.size())});
}

bool is_stencil(const Bundle& kernel);

/// Whether the body can be lowered that way, in code of a bounded size.
bool is_legal(const Body& body, const Stencil& how);

/// The tile that should be fastest, if it should also beat the other kinds.
Offer choose_stencil(const Bundle& kernel, const GpuInfo& gpu);

void vary_stencil(const Bundle& kernel, const Schedule& schedule, const GpuInfo& gpu, Neighbours& neighbours);

Lowered lower_stencil(const Bundle& kernel, const Schedule& schedule, const GpuInfo& gpu);

}  // namespace fusile::gpu
