#pragma once

#include "backend/gpu/schedules/reduction/reduction.h"
#include "kernel/schedule/kinds.h"

// A bundle as one launch, or one for each full table. Each family is a device function. The kernel's one parameter is
// a table of the members' arguments, in which each block looks up its member.

namespace fusile::gpu {

/// For pointwise members.
struct Horizontal {
  static constexpr std::string_view kind = "horizontal";

  bool interleaved;  ///< each thread looks up its member, and walks down a band of rows
  int threads;
  int lanes;   ///< the most of any member
  int unroll;  ///< likewise
  int band;
  int table_words;

  void each_knob(auto visit) {
    visit("interleaved", interleaved);
    visit("threads", threads);
    visit("lanes", lanes);
    visit("unroll", unroll);
    visit("band", band);
    visit("table_words", table_words);
  }
};

/// For reductions, which share a launch only if their code is the same.
struct HorizontalRows {
  static constexpr std::string_view kind = "horizontal";

  Reduction member;  ///< without `split`
  int table_words;

  void each_knob(auto visit) {
    member.each_knob(visit);
    visit("table_words", table_words);
  }
};

/// For all members, if a kernel's parameters may be so long.
int table_words_for(const Bundle& bundle, const GpuInfo& gpu);

Offer choose_horizontal(const Bundle& bundle, const GpuInfo& gpu);
Offer choose_horizontal_rows(const Bundle& bundle, const GpuInfo& gpu);

Lowered lower_horizontal(const Bundle& bundle, const Schedule& schedule, const GpuInfo& gpu);
Lowered lower_horizontal_rows(const Bundle& bundle, const Schedule& schedule, const GpuInfo& gpu);

}  // namespace fusile::gpu
