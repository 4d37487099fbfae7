#pragma once

#include "backend/cpu/cpu_info.h"
#include "backend/cpu/schedules/lowering.h"
#include "kernel/body/bundle.h"
#include "kernel/schedule/kinds.h"

namespace fusile::cpu {

/// A window that slides over one factor, while the other has no axes of its own: a depthwise convolution. Vectors run
/// along the axis that the image is consecutive in, and a tile is some positions along a sliding axis. Its sums stay in
/// registers, and share what they load. For 7x7 taps, channels-last and a tile of 8 pixels along x:
///
///     for each ky:   7 vectors of the filter and 14 of the image make 56 products
///
/// A last tile or vector that would be partial overlaps the one before it where it can, since masks are slow.
struct Stencil {
  static constexpr std::string_view kind = "stencil";

  int lanes;
  int height;  ///< of a tile
  int64_t grain;

  void each_knob(auto visit) {
    visit("lanes", lanes);
    visit("height", height);
    visit("grain", grain);
  }
};

bool is_stencil(const Bundle& kernel);

Offer choose_stencil(const Bundle& kernel, const CpuInfo& cpu);

Lowered lower_stencil(const Bundle& kernel, const Schedule& schedule, const CpuInfo& cpu);

}  // namespace fusile::cpu
