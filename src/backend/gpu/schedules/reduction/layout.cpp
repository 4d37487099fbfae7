// The numbers of a reduction's schedule: which are legal, and what follows from them.
#include "backend/gpu/schedules/reduction/layout.h"

#include <algorithm>

#include "backend/gpu/schedules/reduction/peeling.h"
#include "backend/gpu/schedules/reduction/shared_row_cache.h"

namespace fusile::gpu {
namespace {

/// No shared memory holds a longer row, and its size in bytes cannot overflow.
constexpr int64_t kMaxStashedLength = 1 << 24;

}  // namespace

Reduction Reduction::from(const Schedule& schedule) {
  return {schedule.knob("across") != 0, schedule.knob("lanes"),     schedule.knob("team"),   schedule.knob("teams"),
          schedule.knob("unroll"),      schedule.knob("split"),     schedule.knob("blocks"), schedule.knob("peel") != 0,
          schedule.knob("cluster"),     schedule.knob("stash") != 0};
}

Schedule Reduction::schedule() const {
  return {std::string(kKind),
          {{"across", across},
           {"lanes", lanes},
           {"team", team},
           {"teams", teams},
           {"unroll", unroll},
           {"split", split},
           {"blocks", blocks},
           {"peel", peel},
           {"cluster", cluster},
           {"stash", stash}}};
}

bool suits(const Body& body, const Reduction& how) {
  const AxisOrder order = order_axes(body);
  const bool holds_long_rows = how.cluster > 1 || how.stash;
  if (how.team * how.teams > kMaxBlockThreads || how.cluster > kMaxClusterBlocks) return false;
  if (order.kept.empty() && how.teams > 1) return false;
  if (order.reduced.empty() && how.team * how.unroll > 1) return false;
  if ((how.peel || holds_long_rows) && (how.across || order.reduced.empty())) return false;
  if (!how.peel && !exact_div(how.across ? order.row_count : order.row_length, how.lanes)) return false;
  if (holds_long_rows && how.split > 1) return false;
  if (how.stash && (order.row_length.range().max > kMaxStashedLength || repeated_loads(body).empty())) return false;
  return !body.totals_columns() ||
         (!how.across && how.split == 1 && (!how.peel || how.blocks * how.teams % how.lanes == 0));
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
  for (const Stage& stage : stages.passes) {
    for (const TermId reduction : stage.reductions) {
      last_reduction = reduction;
      if (parts == 1) continue;
      partials[reduction] = static_cast<int>(body.buffers.size() + scratch.size());
      scratch.push_back(body.terms[reduction].dtype);
    }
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
