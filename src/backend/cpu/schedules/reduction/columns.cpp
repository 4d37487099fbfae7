#include "backend/cpu/schedules/choose.h"
#include "backend/cpu/schedules/reduction/reduction.h"

namespace fusile::cpu {
namespace {

/// Emits the passes over one strip of columns, or over one split of its rows. The strip's totals lie in memory. A pass
/// takes a few rows at a time and walks them side by side, so it reads memory in order and seldom touches the totals.
class StripTask {
 public:
  StripTask(const Phase& phase, CodeBuilder& code, const Tiling& kept, const Segment& strip, Expr split)
      : phase_(phase),
        body_(phase.body),
        code_(code),
        kept_(kept),
        reduced_(body_, phase.order.reduced, {.inner_axes = 0, .rows = phase.knobs.rows, .columns = 1, .lanes = 1}),
        strip_(strip),
        split_(std::move(split)),
        totals_(phase.scratch),
        finished_(phase.finished) {}

  void emit() {
    for (const Stage& pass : phase_.passes) {
      sweep([&](Points& points) { clear_totals(pass, points); });
      for_each_tile(code_, reduced_, split_, phase_.splits,
                    [&](const Expr& tile) { sweep([&](Points& points) { emit_rows(pass, points, tile); }); });
      finished_.insert(finished_.end(), pass.reductions.begin(), pass.reductions.end());
    }
    if (phase_.row_stores.empty()) return;
    sweep([&](Points& points) {
      bind_finished(points);
      points.emitter.store(phase_.row_stores);
    });
  }

 private:
  void sweep(const std::function<void(Points&)>& visit) { kept_.sweep(code_, strip_, 1, visit); }

  Expr total_at(const Points& points, const Expr& split) const {
    if (phase_.scratch.empty()) return points.column - strip_.first;
    return split * phase_.order.row_count + strip_.line * kept_.line_length() + points.column;
  }

  /// A local buffer has room for whole vectors.
  Reg total_mask(const Points& points) const { return phase_.scratch.empty() ? kNoReg : points.emitter.mask(); }

  Reg load_total(TermId reduction, const Points& points, const Expr& split) {
    return code_.load(totals_.at(reduction), total_at(points, split), total_mask(points));
  }

  void store_total(TermId reduction, const Points& points, Reg total) {
    code_.store(totals_.at(reduction), total_at(points, split_), total, total_mask(points));
  }

  void clear_totals(const Stage& pass, const Points& points) {
    for (const TermId reduction : pass.reductions) {
      const Combiner combiner(body_, reduction);
      if (!totals_.contains(reduction)) {
        totals_[reduction] = code_.allocate(Code::Buffer::Space::Local, combiner.total_dtype, phase_.knobs.columns);
      }
      store_total(reduction, points, combiner.identity(code_, {combiner.total_dtype}));
    }
  }

  void bind_finished(Points& points) {
    for (const TermId reduction : finished_) {
      points.emitter.bind(reduction, code_.cast(load_total(reduction, points, 0), body_.terms[reduction].dtype));
    }
  }

  /// Rows that are walked side by side within a page look like no stream to the hardware.
  void prefetch_below(Emitter& row) {
    constexpr int64_t kTilesAhead = 2;
    if (phase_.knobs.prefetch_below == 0 || phase_.order.reduced.empty()) return;
    for (const Access& access : accesses(body_)) {
      if (!is_large_load(body_, access) || !kept_.is_consecutive(access)) continue;
      prefetch_along(body_, code_, row, access, phase_.order.reduced.back(), kTilesAhead * phase_.knobs.rows);
    }
  }

  void emit_rows(const Stage& pass, Points& points, const Expr& tile) {
    bind_finished(points);
    std::map<TermId, Reg> accumulators;
    for (const TermId reduction : pass.reductions) {
      const Combiner combiner(body_, reduction);
      accumulators[reduction] = code_.variable(combiner.identity(code_, {combiner.dtype, kept_.lanes()}));
    }
    const auto emit_row = [&](Points& row) {
      prefetch_below(row.emitter);
      for (const auto& [reduction, accumulator] : accumulators) {
        const Combiner combiner(body_, reduction);
        combiner.accumulate(code_, accumulator, row.emitter.value(combiner.operand));
      }
      row.emitter.store(pass.stores, phase_.knobs.stream != 0);
    };
    reduced_.for_each_segment(code_, points.emitter, tile,
                              [&](Segment& row) { reduced_.sweep(code_, row, 1, emit_row); });
    for (const auto& [reduction, accumulator] : accumulators) {
      const Reg total = code_.variable(load_total(reduction, points, split_));
      Combiner(body_, reduction).accumulate(code_, total, code_.read(accumulator));
      store_total(reduction, points, code_.read(total));
    }
  }

  const Phase& phase_;
  const Body& body_;
  CodeBuilder& code_;
  const Tiling& kept_;
  Tiling reduced_;
  const Segment& strip_;
  Expr split_;
  /// The buffer that holds each reduction's totals.
  std::map<TermId, int> totals_;
  std::vector<TermId> finished_;
};

}  // namespace

Launch lower_columns(const Phase& phase) {
  const Tiling kept(phase.body, phase.order.kept, {phase.knobs.inner_axes, 1, phase.knobs.columns, phase.knobs.lanes});
  const Shape grid{phase.splits, kept.tile_count()};
  const auto emit_task = [&](CodeBuilder& code, const Expr& task) {
    const Shape place = unflatten_index(task, grid);
    kept.for_each_segment(code, Emitter(phase.body, code), place[1],
                          [&](Segment& strip) { StripTask(phase, code, kept, strip, place[0]).emit(); });
  };
  return make_launch(phase.signature, element_count(grid), phase.point_count(), emit_task);
}

}  // namespace fusile::cpu
