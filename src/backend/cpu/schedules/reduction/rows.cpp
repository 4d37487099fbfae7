#include <algorithm>

#include "backend/cpu/schedules/reduction/reduction.h"
#include "kernel/patterns/accesses.h"
#include "kernel/patterns/online_softmax.h"

namespace fusile::cpu {
namespace {

/// Emits the passes over one row, or over one split of it.
class RowTask {
 public:
  RowTask(const Phase& phase, CodeBuilder& code, const Expr& task, Expr part = 0)
      : phase_(phase),
        body_(phase.body),
        code_(code),
        tiling_(body_, phase.order.reduced,
                {phase.knobs.inner_axes, phase.knobs.rows, phase.knobs.columns, phase.knobs.lanes}),
        padded_length_(ceil_div(tiling_.line_length(), tiling_.lanes()) * tiling_.lanes()),
        row_(floor_div(task, phase.splits)),
        split_(mod(task, phase.splits)),
        part_(std::move(part)),
        emitter_(Emitter(body_, code).at(phase.order.kept, row_)) {}

  void emit() {
    for (const TermId reduction : phase_.finished) finish(reduction, code_.load(phase_.scratch.at(reduction), row_));
    const std::span<const Stage> passes = phase_.passes;
    if (phase_.scratch.empty() && phase_.knobs.online == 0) allocate_keeps();
    for (size_t i = 0; i < passes.size(); ++i) {
      const bool may_pair = phase_.knobs.online != 0 && i + 1 < passes.size();
      if (const auto online = may_pair ? find_online_sum(body_, passes[i], passes[i + 1]) : std::nullopt) {
        emit_online_pass(passes[i++], *online);
      } else {
        emit_pass(passes[i]);
      }
    }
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
    const auto fetch_ahead = [&](const Emitter& points) { prefetch(pass, points); };
    for_each_tile(code_, tiling_, split_, phase_.splits,
                  [&](const Expr& tile) { emit_tile(pass, tile, totals, fetch_ahead); });
    for (size_t i = 0; i < totals.size(); ++i) {
      const TermId reduction = pass.reductions[i];
      const Reg total = code_.combine_lanes(Combiner(body_, reduction).op, code_.read(totals[i]));
      if (phase_.scratch.empty()) {
        finish(reduction, total);
      } else {
        code_.store(phase_.scratch.at(reduction), split_ * phase_.order.row_count + row_, total);
      }
    }
  }

  /// Each tile is swept twice while it is in the cache: for its maximum, and for its sum.
  void emit_online_pass(const Stage& pass, const OnlineSum& online) {
    emitter_.hoist();
    const Combiner maximum(body_, online.maximum);
    const Combiner sum(body_, online.sum);
    const Type type{sum.dtype, tiling_.lanes()};
    const Reg largest = code_.variable(maximum.identity(code_, {sum.dtype}));
    const Reg total = code_.variable(sum.identity(code_, {sum.total_dtype}));
    // The second sweep would leave memory idle.
    const auto fetch_next_tile = [&](const Emitter& points) { tiling_.prefetch(code_, points, phase_.knobs.columns); };
    for_each_tile(code_, tiling_, 0, 1, [&](const Expr& tile) {
      const Reg in_tile = code_.variable(maximum.identity(code_, type));
      emit_tile(pass, tile, {in_tile}, [](const Emitter&) {});
      const Reg shift = OnlineSum::raise(code_, largest, total, code_.combine_lanes(maximum.op, code_.read(in_tile)));
      const Emitter row = emitter_;
      emitter_.bind(online.shift, shift);
      const Reg powers = code_.variable(sum.identity(code_, type));
      emit_tile({.reductions = {online.sum}}, tile, {powers}, fetch_next_tile);
      emitter_ = row;
      sum.accumulate(code_, total, code_.combine_lanes(sum.op, code_.read(powers)));
    });
    finish(online.maximum, code_.read(largest));
    finish(online.sum, OnlineSum::rescaled(code_, largest, total, emitter_.value(online.shift)));
  }

  void emit_tile(const Stage& pass, const Expr& tile, const std::vector<Reg>& totals,
                 const std::function<void(const Emitter&)>& fetch_ahead) {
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
        fetch_ahead(points.emitter);
        const Expr kept_at = segment.line * padded_length_ + points.column;
        for (const TermId term : pass.reuses) {
          if (keeps_.contains(term)) points.emitter.bind(term, code_.load(keeps_.at(term), kept_at));
        }
        add_to_columns(pass, points.emitter, segment.line * tiling_.line_length() + points.column);
        emit_points(pass, points.emitter, kept_at, accumulators[points.unrolled]);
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

  void add_to_columns(const Stage& pass, Emitter& points, const Expr& position) {
    const Expr offset = part_ * phase_.order.row_length + position;
    for (const int id : pass.column_totals) {
      const Body::Store& store = body_.stores[id];
      const Reg before = code_.load(store.buffer, offset, points.mask());
      code_.store(store.buffer, offset, code_.apply(store.combine.value(), {before, points.value(store.value)}),
                  points.mask());
    }
  }

  /// `kept_at` is the place of these points in a buffer of kept values. Its lines are padded, so it needs no mask.
  void emit_points(const Stage& pass, Emitter& points, const Expr& kept_at, const std::vector<Reg>& accumulators) {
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
  Expr part_;  ///< of the column totals
  Emitter emitter_;
  /// The local buffer of each term that is kept.
  std::map<TermId, int> keeps_;
};

/// Clears one part of the column totals, and then adds its share of the rows.
void emit_part(const Phase& phase, CodeBuilder& code, const Expr& part) {
  const Expr& length = phase.order.row_length;
  const auto lanes = static_cast<int>(phase.knobs.lanes);
  code.loop(0, ceil_div(length, lanes), [&](const Expr& vector) {
    const Expr position = vector * lanes + CodeBuilder::lane(lanes);
    for (const Body::Store& store : phase.body.stores) {
      if (!store.totals_columns()) continue;
      const DType dtype = phase.body.buffers[store.buffer].dtype;
      code.store(store.buffer, part * length + position,
                 code.constant(identity_of(store.combine.value(), dtype), {dtype}), code.less(position, length));
    }
  });
  const Expr rows = phase.order.row_count;
  const auto emit_row = [&](const Expr& row) { RowTask(phase, code, row, part).emit(); };
  code.loop(floor_div(rows * part, phase.knobs.parts), floor_div(rows * (part + 1), phase.knobs.parts), emit_row, 1,
            rows);
}

}  // namespace

Launch lower_rows(const Phase& phase) {
  if (phase.body.totals_columns()) {
    return make_launch(phase.signature, phase.knobs.parts, phase.point_count(), std::bind_front(emit_part, phase));
  }
  return make_launch(phase.signature, phase.order.row_count * phase.splits, phase.point_count(),
                     [&](CodeBuilder& code, const Expr& task) { RowTask(phase, code, task).emit(); });
}

}  // namespace fusile::cpu
