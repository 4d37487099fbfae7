#include <algorithm>

#include "cpu/reduction.h"
#include "kernel/traffic.h"

namespace fusile::cpu {
namespace {

/// Emits the passes over one row, or over one split of it.
class RowTask {
 public:
  RowTask(const Phase& phase, CodeBuilder& code, const Expr& task)
      : phase_(phase),
        body_(phase.body),
        code_(code),
        tiling_(body_, phase.order.reduced,
                {phase.knobs.inner_axes, phase.knobs.rows, phase.knobs.columns, phase.knobs.lanes}),
        padded_length_(ceil_div(tiling_.line_length(), tiling_.lanes()) * tiling_.lanes()),
        row_(floor_div(task, phase.splits)),
        split_(mod(task, phase.splits)),
        emitter_(Emitter(body_, code).at(phase.order.kept, row_)) {}

  void emit() {
    for (const TermId reduction : phase_.finished) finish(reduction, code_.load(phase_.scratch.at(reduction), row_));
    if (phase_.scratch.empty()) allocate_keeps();
    for (const Stage& pass : phase_.passes) emit_pass(pass);
    emitter_.store(phase_.row_stores);
  }

 private:
  /// A consecutive load is as cheap to repeat as to keep.
  bool is_worth_keeping(const Term& term) const {
    const auto* load = term.as<term::Load>();
    return load == nullptr || !tiling_.is_consecutive({load->buffer, load->offset});
  }

  /// Later passes come first: what they keep has taken the most work.
  void allocate_keeps() {
    const int64_t points = std::max<int64_t>((tiling_.line_count() * padded_length_).range().max, 1);
    int64_t bytes_per_point = phase_.knobs.keep_bytes / points;
    for (size_t number = phase_.passes.size(); number > 0; --number) {
      for (const TermId term : phase_.passes[number - 1].keeps) {
        if (!is_worth_keeping(body_.terms[term])) continue;
        bytes_per_point -= byte_size(body_.terms[term].dtype);
        if (bytes_per_point < 0) return;
        keeps_[term] = code_.allocate(Code::Buffer::Space::Local, body_.terms[term].dtype, points + tiling_.lanes());
      }
    }
  }

  void finish(TermId reduction, Reg total) {
    emitter_.bind(reduction, code_.cast(total, body_.terms[reduction].dtype));
  }

  void emit_pass(const Stage& pass) {
    emitter_.hoist();
    std::vector<Reg> totals;
    for (const TermId reduction : pass.reductions) {
      const Combiner combiner(body_, reduction);
      const bool one_tile = phase_.scratch.empty() && known_at_most(tiling_.tile_count(), 1);
      const Type type{one_tile ? combiner.dtype : combiner.total_dtype, tiling_.lanes()};
      totals.push_back(code_.variable(combiner.identity(code_, type)));
    }
    for_each_tile(code_, tiling_, split_, phase_.splits, [&](const Expr& tile) { emit_tile(pass, tile, totals); });
    for (size_t i = 0; i < totals.size(); ++i) {
      const TermId reduction = pass.reductions[i];
      const Reg total = code_.combine_lanes(Combiner(body_, reduction).op, code_.read(totals[i]));
      if (phase_.scratch.empty()) {
        finish(reduction, total);
      } else {
        code_.store(phase_.scratch.at(reduction), split_ * phase_.kept_count() + row_, total);
      }
    }
  }

  void emit_tile(const Stage& pass, const Expr& tile, const std::vector<Reg>& totals) {
    const int unroll = pass.reductions.empty() ? 1 : static_cast<int>(phase_.knobs.unroll);
    // As [unrolled][reduction].
    std::vector<std::vector<Reg>> accumulators(unroll);
    for (std::vector<Reg>& set : accumulators) {
      for (const TermId reduction : pass.reductions) {
        const Combiner combiner(body_, reduction);
        set.push_back(code_.variable(combiner.identity(code_, {combiner.dtype, tiling_.lanes()})));
      }
    }
    // Which lane sums a point must not depend on the row, or equal rows could have different sums.
    const bool aligns = phase_.knobs.stream != 0 && pass.reductions.empty() && !pass.stores.empty();
    tiling_.for_each_segment(code_, emitter_, tile, [&](Segment& segment) {
      const auto visit = [&](Points& points) {
        prefetch(pass, points.emitter);
        emit_points(pass, points.emitter, segment.line * padded_length_ + points.column, accumulators[points.unrolled]);
      };
      if (!aligns) return tiling_.sweep(code_, segment, unroll, visit);
      tiling_.sweep_aligned(code_, segment, body_.stores[pass.stores[0]].offset, unroll, visit);
    });
    for (size_t i = 0; i < totals.size(); ++i) {
      const Combiner combiner(body_, pass.reductions[i]);
      for (int half = unroll / 2; half > 0; half /= 2) {
        for (int low = 0; low < half; ++low) {
          combiner.accumulate(code_, accumulators[low][i], code_.read(accumulators[low + half][i]));
        }
      }
      combiner.accumulate(code_, totals[i], code_.read(accumulators[0][i]));
    }
  }

  /// The first pass reads the row from memory. A later one would leave memory idle, so it fetches the next row.
  void prefetch(const Stage& pass, const Emitter& points) {
    const int64_t number = &pass - phase_.passes.data() + 1;
    if (number == 1 && phase_.knobs.prefetch > 0) tiling_.prefetch(code_, points, phase_.knobs.prefetch);
    if (number == phase_.knobs.prefetch_pass) tiling_.prefetch(code_, points.at(phase_.order.kept, row_ + 1), 0);
  }

  /// `kept_at` is the place of these points in a buffer of kept values. Its lines are padded, so it needs no mask.
  void emit_points(const Stage& pass, Emitter& points, const Expr& kept_at, const std::vector<Reg>& accumulators) {
    for (const TermId term : pass.reuses) {
      if (keeps_.contains(term)) points.bind(term, code_.load(keeps_.at(term), kept_at));
    }
    for (size_t i = 0; i < accumulators.size(); ++i) {
      const Combiner combiner(body_, pass.reductions[i]);
      combiner.accumulate(code_, accumulators[i], points.value(combiner.operand), points.mask());
    }
    for (const TermId term : pass.keeps) {
      if (keeps_.contains(term)) code_.store(keeps_.at(term), kept_at, points.value(term));
    }
    points.store(pass.stores, phase_.knobs.stream != 0);
  }

  const Phase& phase_;
  const Body& body_;
  CodeBuilder& code_;
  Tiling tiling_;
  Expr padded_length_;
  Expr row_;
  Expr split_;
  Emitter emitter_;
  /// The local buffer of each term that is kept.
  std::map<TermId, int> keeps_;
};

}  // namespace

Launch lower_rows(const Phase& phase) {
  return make_launch(phase.signature, phase.kept_count() * phase.splits, phase.point_count(),
                     [&](CodeBuilder& code, const Expr& task) { RowTask(phase, code, task).emit(); });
}

}  // namespace fusile::cpu
