#pragma once

#include <span>

#include "kernel/code/emitter.h"
#include "kernel/patterns/stages.h"

// A thread works in steps, each on one vector. These are the parts of a step that all schedules have.
namespace fusile::gpu {

struct Position {
  Expr element;  ///< of each lane
  Reg mask;      ///< a scalar that holds if the vector exists, or kNoReg
};
/// The elements of vector number `vector`, which may lie past the `count` that there are.
Position position_in(CodeBuilder& code, const Expr& vector, const Expr& count, int lanes);

std::vector<TermId> stored_values(const Body& body);
/// The values that a pass reduces or stores.
std::vector<TermId> results_of(const Body& body, const Stage& stage);

/// The loads that `results` need, but for those that only `known` terms or reductions do.
std::vector<TermId> loads_behind(const Body& body, std::span<const TermId> results, std::span<const TermId> known = {});

/// More loads than this would cost more in registers than they hide in latency.
constexpr size_t kMaxEarlyLoads = 16;

/// Issues every step's loads for `results` before any arithmetic, so that they are in flight together. NVRTC does not
/// move a load above a branch, and division alone has one. What only `known` terms need is not loaded.
void load_early(const Body& body, std::span<Emitter> steps, std::span<const TermId> results,
                std::span<const TermId> known = {}, size_t most = kMaxEarlyLoads);

}  // namespace fusile::gpu
