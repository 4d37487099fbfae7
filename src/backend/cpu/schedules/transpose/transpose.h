#pragma once

#include <vector>

#include "backend/cpu/schedules/lowering.h"
#include "kernel/schedule/tiles.h"

// A task for each tile. What a phase sends is transposed in registers, into a buffer on the stack, which the next
// phase reads along its own lines. So each cache line is used at once and only once, and the pitch of the rows
// does not matter. The knobs are the tile's lengths, and `lanes`, `grain`, `stream` and `prefetch`.
namespace fusile::cpu {

/// The most that may cross one tile. The stack may hold it twice.
constexpr int64_t kTileBytes = 64 << 10;

/// The tiled schedule that should be fastest, or why the plain one is as good.
std::variant<Schedule, Refusal> choose_transpose(const Body& body, const Transposition& transposition, int lanes);

std::vector<Schedule> alternative_transposes(const Body& body);

Lowered lower_transpose(const Body& body, const Assumptions& assumptions, const Schedule& schedule);

}  // namespace fusile::cpu
