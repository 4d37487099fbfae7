#include "backend/cpu/schedules/reduction/reduction.h"

#include "kernel/patterns/accesses.h"

namespace fusile::cpu {
namespace {

/// Combines the totals of all splits into those of split 0.
Launch combine_splits(const Phase& phase, std::span<const TermId> reductions) {
  const Expr count = phase.order.row_count;
  const int lanes = count == 1 ? 1 : static_cast<int>(phase.knobs.lanes);
  const auto emit_task = [&](CodeBuilder& code, const Expr& task) {
    const Expr point = task * lanes + CodeBuilder::lane(lanes);
    const Reg mask = code.less(point, count);
    for (const TermId reduction : reductions) {
      const int buffer = phase.scratch.at(reduction);
      const Reg total = code.variable(code.load(buffer, point, mask));
      code.loop(1, phase.splits, [&](const Expr& split) {
        Combiner(phase.body, reduction).accumulate(code, total, code.load(buffer, split * count + point, mask));
      });
      code.store(buffer, point, code.read(total), mask);
    }
  };
  return make_launch(phase.signature, ceil_div(count, lanes), count * phase.splits, emit_task);
}

Launch lower_phase(const Phase& phase) { return phase.knobs.across != 0 ? lower_columns(phase) : lower_rows(phase); }

Lowered lower_split(Phase phase, const Assumptions& assumptions, const Stages& stages) {
  Lowered lowered;
  phase.splits = phase.knobs.split;
  std::vector<DType> scratch_dtypes;
  for (const Stage& pass : stages.passes) {
    for (const TermId reduction : pass.reductions) {
      phase.scratch[reduction] = static_cast<int>(phase.body.buffers.size() + scratch_dtypes.size());
      scratch_dtypes.push_back(Combiner(phase.body, reduction).total_dtype);
      lowered.scratch.push_back({scratch_dtypes.back(), phase.order.row_count * phase.splits});
    }
  }
  phase.signature = signature_of(phase.body, assumptions, scratch_dtypes);

  for (const Stage& pass : stages.passes) {
    phase.passes = {&pass, 1};
    lowered.launches.push_back(lower_phase(phase));
    if (!pass.reductions.empty()) lowered.launches.push_back(combine_splits(phase, pass.reductions));
    phase.finished.insert(phase.finished.end(), pass.reductions.begin(), pass.reductions.end());
  }
  if (!stages.row_stores.empty()) {
    phase.passes = {};
    phase.row_stores = stages.row_stores;
    phase.splits = 1;
    lowered.launches.push_back(lower_phase(phase));
  }
  return lowered;
}

}  // namespace

Expr Phase::point_count() const {
  return passes.empty() ? order.row_count : order.row_count * max(order.row_length, 1);
}

Combiner::Combiner(const Body& body, TermId reduction)
    : op(body.terms[reduction].as<term::Reduce>()->combine),
      operand(body.terms[reduction].operands[0]),
      dtype(body.terms[reduction].dtype),
      total_dtype(op == ScalarOp::Add && dtype == DType::Float32 ? DType::Float64 : dtype) {}

void Combiner::accumulate(CodeBuilder& code, Reg variable, Reg value, Reg mask) const {
  const Reg before = code.read(variable);
  const Reg after = code.apply(op, {before, code.cast(value, code.type(before).dtype)});
  code.write(variable, mask == kNoReg ? after : code.apply(ScalarOp::Select, {mask, after, before}));
}

void for_each_tile(CodeBuilder& code, const Tiling& tiling, const Expr& split, int64_t splits,
                   const std::function<void(const Expr&)>& visit) {
  const Expr count = tiling.tile_count();
  code.loop(floor_div(count * split, splits), floor_div(count * (split + 1), splits), visit, 1, count);
}

Lowered lower_reduction(const Body& body, const Assumptions& assumptions, const Knobs& knobs) {
  const Stages stages = split_into_stages(body);
  const AxisOrder order = order_axes(body);
  Phase phase{body, knobs, order, signature_of(body, assumptions)};
  if (knobs.split > 1) return lower_split(phase, assumptions, stages);
  phase.passes = stages.passes;
  phase.row_stores = stages.row_stores;
  return {{lower_phase(phase)}};
}

}  // namespace fusile::cpu
