#pragma once

#include <vector>

#include "cpu/lowering.h"
#include "kernel/tiles.h"

// A task for each tile. Each phase streams along its own side's lines, and writes what it sends to a buffer on the
// stack, which is then transposed in registers. So memory is only ever touched in whole lines, once, and the pitch of
// its rows does not matter. The knobs are the tile's lengths, and `lanes`, `grain`, `stream` and `prefetch`.
namespace fusile::cpu {

/// The tiled schedule that should be fastest, or why the plain one is as good.
std::variant<Schedule, Refusal> choose_transpose(const Body& body, const Transposition& transposition, int lanes);

std::vector<Schedule> alternative_transposes(const Body& body);

Lowered lower_transpose(const Body& body, const Facts& facts, const Schedule& schedule);

}  // namespace fusile::cpu
