#pragma once

#include "backend/cpu/cpu_info.h"
#include "backend/cpu/schedules/lowering.h"
#include "kernel/schedule/tiles.h"

namespace fusile::cpu {

/// A task for each tile. What a phase sends is transposed in registers, into a local buffer, which the next phase reads
/// along its own lines. So each cache line is used at once and only once, and the pitch of the rows does not matter.
struct Transpose {
  static constexpr std::string_view kind = "transpose";

  Tiles::Lengths tile;
  int lanes;
  int64_t grain;
  bool stream;
  bool prefetch;

  void each_knob(auto visit) {
    Tiles::each_knob(tile, visit);
    visit("lanes", lanes);
    visit("grain", grain);
    visit("stream", stream);
    visit("prefetch", prefetch);
  }
};

/// The most that may cross one tile.
constexpr int64_t kTileBytes = 64 << 10;

/// The tiled schedule that should be fastest, or why the plain one is as good.
Offer offer_transpose(const Body& body, int lanes);
inline Offer choose_transpose(const Bundle& kernel, const CpuInfo& cpu) {
  return offer_transpose(kernel.body(), cpu.lanes());
}

Lowered lower_transpose(const Bundle& kernel, const Schedule& schedule, const CpuInfo& cpu);

}  // namespace fusile::cpu
