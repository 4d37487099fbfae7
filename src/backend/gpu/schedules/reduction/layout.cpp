// The numbers of a reduction's schedule: which are legal, and what follows from them.
#include "backend/gpu/schedules/reduction/layout.h"

#include <algorithm>

#include "backend/gpu/schedules/reduction/peeling.h"
#include "backend/gpu/schedules/reduction/shared_row_cache.h"

namespace fusile::gpu {
namespace {

/// No shared memory holds a longer row, and its size in bytes cannot overflow.
constexpr int64_t kMaxStashedLength = 1 << 24;

bool holds_long_rows(const Reduction& how) { return how.cluster > 1 || how.stash; }

bool fits_a_launch(const Reduction& how) {
  return how.team * how.teams <= kMaxBlockThreads && how.cluster <= kMaxClusterBlocks &&
         (how.split == 1 || !holds_long_rows(how));
}

/// Teams need kept axes to differ along, and a team's threads and steps need reduced ones.
bool has_the_axes(const AxisOrder& order, const Reduction& how) {
  return (how.teams == 1 || !order.kept.empty()) && (how.team * how.unroll == 1 || !order.reduced.empty());
}

bool lanes_fit(const AxisOrder& order, const Reduction& how) {
  const bool lie_along_rows = !how.across && !order.reduced.empty();
  if (how.peel) return lie_along_rows;
  return (lie_along_rows || !holds_long_rows(how)) &&
         exact_div(how.across ? order.row_count : order.row_length, how.lanes);
}

bool can_stash(const Body& body, const AxisOrder& order) {
  return order.row_length.range().max <= kMaxStashedLength && !repeated_loads(body).empty();
}

/// A team must have whole rows, and all of them cut alike.
bool can_total_columns(const Reduction& how) {
  return !how.across && how.split == 1 && (!how.peel || how.blocks * how.teams % how.lanes == 0);
}

}  // namespace

bool suits(const Body& body, const Reduction& how) {
  const AxisOrder order = order_axes(body);
  return fits_a_launch(how) && has_the_axes(order, how) && lanes_fit(order, how) &&
         (!how.stash || can_stash(body, order)) && (!body.totals_columns() || can_total_columns(how));
}

bool is_legal(const Body& body, const Reduction& how, const GpuInfo& gpu) {
  if (!suits(body, how) || (how.cluster > 1 && !gpu.has_clusters)) return false;
  return (how.cluster == 1 && !how.stash) || shared_bytes(body, how) <= gpu.shared_bytes;
}

ReductionLayout::ReductionLayout(const Body& body, const Reduction& how)
    : order(order_axes(body)),
      lanes_across(how.across ? how.lanes : 1),
      lanes_along(how.across ? 1 : how.lanes),
      row_vectors(floor_div(order.row_count, lanes_across)),
      steps(floor_div(order.row_length, lanes_along)),
      parts(max(1, min(how.split, ceil_div(steps, how.team * how.unroll)))),
      in_registers(parts == 1 && known_at_most(steps, how.cluster * how.team * how.unroll)),
      edge_steps(how.peel ? static_cast<int>(divide_up(most_edge_elements(order.row_length, how.lanes), how.team)) : 0),
      stages(how.stash && !in_registers ? stages_keeping_loads(body) : split_into_stages(body)) {
  if (how.stash && !in_registers) {
    const Expr trips = ceil_div(steps, how.cluster * how.team * how.unroll);
    stash_slots = std::min(trips.range().max * how.unroll, ceil_div(steps, how.team).range().max);
  }
  const auto add_partials = [&](TermId term) {
    if (parts == 1) return;
    partials[term] = static_cast<int>(body.buffers.size() + scratch.size());
    scratch.push_back(body.terms[term].dtype);
  };
  for (const Stage& stage : stages.passes) {
    for (const TermId reduction : stage.reductions) add_partials(last_reduction = reduction);
  }
  for (size_t i = 0; i < stages.passes.size(); ++i) {
    RowWalk& walk = walks.emplace_back(RowWalk{stages.passes[i]});
    walk.goes_back = walks.size() % 2 == 0 && !how.stash;
    if (in_registers || i + 1 == stages.passes.size()) continue;
    walk.pair = find_paired_passes(body, walk.stage, stages.passes[i + 1]);
    // A second pass over shared memory costs less than counting does.
    if (walk.pair && walk.pair->counts() && holds_long_rows(how)) walk.pair.reset();
    if (walk.pair && walk.pair->counts()) add_partials(walk.pair->reference);
    i += walk.pair ? 1 : 0;
  }
}

int64_t shared_bytes(const Body& body, const Reduction& how) {
  constexpr int64_t kWidestElement = 8;
  const ReductionLayout layout(body, how);
  const int64_t stashed = layout.stash_slots * how.team * how.teams * how.lanes;
  // A reduction passes through a buffer of the team's and one of the cluster's, and every buffer is padded.
  const int64_t to_combine = (kMaxBlockThreads / kWarpThreads + how.teams) * kWidestElement + 2 * kWidestAccess;
  int64_t bytes = 0;
  for (const Stage& stage : layout.stages.passes) {
    bytes += std::ssize(stage.reductions) * to_combine;
    for (const TermId term : stage.keeps) bytes += stashed * byte_size(body.terms[term].dtype) + kWidestAccess;
  }
  return bytes;
}

}  // namespace fusile::gpu
