#pragma once

#include "backend/cpu/cpu_info.h"
#include "backend/cpu/schedules/lowering.h"
#include "kernel/schedule/kinds.h"

namespace fusile::cpu {

/// A bundle as one parallel region. Each family is the function that it would be alone, and threads take equal shares
/// of the work of all members. Members that are interleaved take turns, each doing its part of a band of rows.
struct Horizontal {
  static constexpr std::string_view kind = "horizontal";

  int lanes;
  int64_t grain;
  bool stream;
  int64_t band;  ///< the points in a band, or 0 for one member after another

  void each_knob(auto visit) {
    visit("lanes", lanes);
    visit("grain", grain);
    visit("stream", stream);
    visit("band", band);
  }
};

Offer choose_horizontal(const Bundle& bundle, const CpuInfo& cpu);

Lowered lower_horizontal(const Bundle& bundle, const Schedule& schedule, const CpuInfo& cpu);

}  // namespace fusile::cpu
