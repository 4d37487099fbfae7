#include "backend/gpu/schedules/reduction/reduction.h"

#include <map>

#include "backend/gpu/schedules/reduction/cluster.h"
#include "backend/gpu/schedules/reduction/layout.h"
#include "backend/gpu/schedules/reduction/peeling.h"
#include "backend/gpu/schedules/reduction/shared_row_cache.h"
#include "kernel/patterns/online_softmax.h"
#include "support/error.h"

namespace fusile::gpu {
namespace {

/// Steps that a thread takes together. Those from `unroll` on each take one element of a peeled row's edges.
struct Trip {
  Expr number;
  int first_step;
  int end_step;
};

/// Writes one launch, in which `parts` blocks share each row.
class LaunchWriter {
 public:
  LaunchWriter(const Body& body, const Assumptions& assumptions, const Reduction& how, const ReductionLayout& layout,
               const Expr& parts)
      : body_(body),
        how_(how),
        layout_(layout),
        parts_(parts),
        tiles_(body.totals_columns() ? how.blocks : ceil_div(layout.row_vectors, how.teams)),
        code_(signature_of(body, assumptions, layout.scratch)),
        team_(code_, how.team, how.teams, how.across),
        cluster_(code_, how.cluster, how.teams),
        stash_(code_, how.team * how.teams, how.lanes, layout.stash_slots),
        emitter_(body, code_),
        row_start_(how.peel ? find_peeling(body, assumptions, how.lanes).start : 0) {
    const Expr block = code_.coordinate(ins::Coordinate::Kind::Block, tiles_ * parts);
    // A cluster's blocks are consecutive. Otherwise neighbouring blocks take neighbouring rows.
    const bool parts_are_consecutive = parts == how.cluster;
    part_ = parts_are_consecutive ? mod(block, parts) : floor_div(block, tiles_);
    first_row_ = (parts_are_consecutive ? floor_div(block, parts) : mod(block, tiles_)) * how.teams + team_.number();
    if (!body.totals_columns()) enter_row(first_row_);
  }

  /// Makes all passes over a row that this team, or its cluster, has to itself.
  void run_row() {
    const std::vector<Stage>& passes = layout_.stages.passes;
    for (size_t i = 0; i < passes.size(); ++i) {
      const bool may_pair = !layout_.in_registers && i + 1 < passes.size();
      online_ = may_pair ? find_online_sum(body_, passes[i], passes[i + 1]) : std::nullopt;
      online_ ? run_online(passes[i++]) : run(passes[i]);
    }
    store_row();
  }

  /// Takes every so many rows, and totals their columns: in registers if a row fits there, or else in memory.
  void run_rows() {
    const auto for_each_total = [&](const std::function<void(int, int, const Position&)>& visit) {
      for_each_trip([&](const Trip& trip) {
        for (int id = 0; id < body_.stores.size(); ++id) {
          if (!body_.stores[id].totals_columns()) continue;
          for (int step = trip.first_step; step < trip.end_step; ++step)
            visit(id, step, step_at(trip, step, peeled_columns_));
        }
      });
    };
    if (how_.peel) {
      // The pitch is fixed, so this holds for a team that has no row too.
      Shape first(body_.axes.size());
      first[layout_.order.kept.back()] = first_row_;
      peeled_columns_ = peel(substitute(row_start_, Role::Axis, first), kNoReg);
    }
    for_each_total([&](int id, int step, const Position& at) {
      const Body::Store& store = body_.stores[id];
      const DType dtype = body_.buffers[store.buffer].dtype;
      const Reg nothing = code_.constant(identity_of(store.combine.value(), dtype), {dtype, lanes_of(step)});
      if (!layout_.in_registers) return code_.store(store.buffer, column_offset(at), nothing, at.mask);
      columns_[{id, step}] = code_.variable(nothing);
    });
    const int teams = how_.blocks * how_.teams;
    code_.loop(0, ceil_div(layout_.row_vectors, teams), [&](const Expr& round) {
      enter_row(round * teams + first_row_);
      run_row();
      if (how_.team > kWarpThreads) code_.append({ins::Barrier{}});  // The next row reuses shared memory.
    });
    if (!layout_.in_registers) return;
    for_each_total([&](int id, int step, const Position& at) {
      code_.store(body_.stores[id].buffer, column_offset(at), code_.read(columns_.at({id, step})), at.mask);
    });
  }

  /// Walks this block's part of the row. If its cluster has all of it, the stage's reductions are then known.
  void run(const Stage& stage) {
    const std::vector<Reg> totals = start(stage);
    for_each_trip([&](const Trip& trip) { take_steps(stage, trip, totals); });

    for (size_t i = 0; i < totals.size(); ++i) {
      const TermId reduction = stage.reductions[i];
      const Reg total = combine(reduction, code_.read(totals[i]));
      if (parts_ == how_.cluster) {
        emitter_.bind(reduction, total);
      } else {
        on_leader([&] { code_.store(layout_.partials.at(reduction), partial_offset(part_), total, row_.mask); });
      }
    }
    emitter_.hoist();
  }

  /// Finishes the reductions of a stage that an earlier launch ran.
  void collect(const Stage& stage) {
    const std::vector<Reg> totals = start(stage);
    const auto add_partials = [&](const Expr& trip) {
      const Position part = position_in(code_, trip * how_.team + team_.member(), layout_.parts, 1);
      code_.when(code_.both(part.mask, row_.mask), [&] {
        for (size_t i = 0; i < totals.size(); ++i) {
          const TermId reduction = stage.reductions[i];
          accumulate(reduction, totals[i], code_.load(layout_.partials.at(reduction), partial_offset(part.element)));
        }
      });
    };
    code_.loop(0, ceil_div(layout_.parts, how_.team), add_partials, how_.unroll);
    for (size_t i = 0; i < totals.size(); ++i) {
      emitter_.bind(stage.reductions[i], team_.combine(combine_of(stage.reductions[i]), code_.read(totals[i])));
    }
    emitter_.hoist();
  }

  void store_row() {
    const std::vector<int>& stores = layout_.stages.row_stores;
    if (stores.empty()) return;
    code_.when(code_.less(part_, 1), [&] { on_leader([&] { Emitter(emitter_).store(stores); }); });
  }

  Launch finish(std::string name) && {
    return {std::move(name), std::move(code_).finish(),
            tiles_ * parts_, how_.team * how_.teams,
            how_.cluster,    how_.cluster > 1 || layout_.stash_slots > 0};
  }

 private:
  void enter_row(const Expr& number) {
    row_ = position_in(code_, number, layout_.row_vectors, layout_.lanes_across);
    emitter_ = Emitter(body_, code_).at(layout_.order.kept, row_.element, row_.mask);
    if (how_.peel) peeled_row_ = peel(emitter_.locate(row_start_), row_.mask);
    emitter_.hoist();
  }

  PeeledRow peel(const Expr& start, Reg exists) { return {code_, start, layout_.order.row_length, how_.lanes, exists}; }

  void for_each_trip(const std::function<void(const Trip&)>& visit) {
    const int end = how_.unroll + layout_.edge_steps;
    if (layout_.in_registers && layout_.steps != 0) return visit({0, 0, end});
    if (end > how_.unroll) visit({0, how_.unroll, end});
    code_.loop(0, ceil_div(layout_.steps, parts_ * how_.team * how_.unroll), [&](const Expr& trip) {
      visit({trip, 0, how_.unroll});
    });
  }

  bool is_edge(int step) const { return step >= how_.unroll; }
  int lanes_of(int step) const { return is_edge(step) ? 1 : how_.lanes; }

  Position step_at(const Trip& trip, int step, const std::optional<PeeledRow>& peeled) {
    if (is_edge(step)) {
      return peeled.value().edge_element((part_ * layout_.edge_steps + step - how_.unroll) * how_.team +
                                         team_.member());
    }
    const Expr number = ((trip.number * parts_ + part_) * how_.unroll + step) * how_.team + team_.member();
    return peeled ? peeled->vector(number) : position_in(code_, number, layout_.steps, layout_.lanes_along);
  }

  /// Over the team, and then over the cluster.
  Reg combine(TermId reduction, Reg value) {
    const Reg total = cluster_.combine(combine_of(reduction), team_.combine(combine_of(reduction), value), team_);
    if (reduction == layout_.last_reduction) cluster_.release();
    return total;
  }

  /// The maximum's pass, which then makes the sum as well.
  void run_online(const Stage& stage) {
    const OnlineSum& online = online_.value();
    const std::vector<Reg> totals{code_.variable(identity(online.maximum)), code_.variable(identity(online.sum))};
    for_each_trip([&](const Trip& trip) { take_steps(stage, trip, totals); });
    emitter_.bind(online.maximum, combine(online.maximum, code_.read(totals[0])));
    const Reg own = OnlineSum::rescaled(code_, totals[0], totals[1], emitter_.value(online.shift));
    emitter_.bind(online.sum, combine(online.sum, own));
    emitter_.hoist();
  }

  /// A running total for each reduction.
  std::vector<Reg> start(const Stage& stage) {
    std::vector<Reg> totals;
    totals.reserve(stage.reductions.size());
    for (const TermId reduction : stage.reductions) totals.push_back(code_.variable(identity(reduction)));
    return totals;
  }

  void take_steps(const Stage& stage, const Trip& trip, std::span<const Reg> totals) {
    // A row's edges are not worth a place in the stash.
    const bool is_held = layout_.in_registers || (layout_.stash_slots > 0 && !is_edge(trip.first_step));
    const std::vector<TermId> reuses = is_held ? stage.reuses : std::vector<TermId>{};
    const std::vector<TermId> keeps = is_held ? stage.keeps : std::vector<TermId>{};
    const int count = trip.end_step - trip.first_step;
    std::vector<Emitter> steps;
    std::vector<Reg> masks;
    for (int step = trip.first_step; step < trip.end_step; ++step) {
      const Position at = step_at(trip, step, peeled_row_);
      masks.push_back(at.mask);
      steps.push_back(emitter_.at(layout_.order.reduced, at.element, at.mask));
      for (const TermId term : reuses) steps.back().bind(term, held(term, trip, step, at.mask));
    }
    load_early(body_, steps, results_of(body_, stage), reuses, kMaxEarlyLoads / how_.unroll * count);

    const auto shares_of = [&](TermId reduction) {
      std::vector<Reg> shares;
      for (int i = 0; i < count; ++i)
        shares.push_back(share(reduction, steps[i], masks[i], lanes_of(trip.first_step + i)));
      return code_.combine_all(combine_of(reduction), shares);
    };
    if (online_) {
      const Reg shift = OnlineSum::raise(code_, totals[0], totals[1], shares_of(online_->maximum));
      for (Emitter& step : steps) step.bind(online_->shift, shift);
      accumulate(online_->sum, totals[1], shares_of(online_->sum));
    } else {
      for (size_t i = 0; i < totals.size(); ++i)
        accumulate(stage.reductions[i], totals[i], shares_of(stage.reductions[i]));
    }
    for (int i = 0; i < count; ++i) {
      const int step = trip.first_step + i;
      for (const int id : stage.column_totals) add_to_columns(id, step, steps[i], step_at(trip, step, peeled_columns_));
      for (const TermId term : keeps) hold(term, trip, step, steps[i].value(term), masks[i]);
      steps[i].store(stage.stores);
    }
  }

  void hold(TermId term, const Trip& trip, int step, Reg value, Reg mask) {
    if (!layout_.in_registers) return stash_.save(term, trip.number * how_.unroll + step, value, mask);
    kept_[{term, step}] = value;
  }

  Reg held(TermId term, const Trip& trip, int step, Reg mask) {
    return layout_.in_registers ? kept_.at({term, step}) : stash_.fetch(term, trip.number * how_.unroll + step, mask);
  }

  void add_to_columns(int id, int step, Emitter& points, const Position& at) {
    const Body::Store& store = body_.stores[id];
    const Reg before = layout_.in_registers ? code_.read(columns_.at({id, step}))
                                            : code_.load(store.buffer, column_offset(at), points.mask());
    const Reg after = code_.apply(store.combine.value(), {before, points.value(store.value)});
    if (!layout_.in_registers) return code_.store(store.buffer, column_offset(at), after, points.mask());
    code_.write(columns_.at({id, step}),
                row_.mask == kNoReg ? after : code_.apply(ScalarOp::Select, {row_.mask, after, before}));
  }

  Expr column_offset(const Position& at) const { return first_row_ * layout_.order.row_length + at.element; }

  /// What one step adds to a reduction: the identity, if it lies past the end of the row.
  Reg share(TermId reduction, Emitter& step, Reg mask, int lanes) {
    Reg value = code_.widen(step.value(body_.terms[reduction].operands[0]), lanes);
    if (!how_.across) value = code_.combine_lanes(combine_of(reduction), value);
    return mask == kNoReg ? value : code_.apply(ScalarOp::Select, {mask, value, identity(reduction)});
  }

  void accumulate(TermId reduction, Reg total, Reg value) {
    code_.write(total, code_.apply(combine_of(reduction), {code_.read(total), value}));
  }

  void on_leader(const std::function<void()>& body) { code_.when(code_.less(team_.member(), 1), body); }
  Expr partial_offset(const Expr& part) const { return part * layout_.order.row_count + row_.element; }
  ScalarOp combine_of(TermId reduction) const { return body_.terms[reduction].as<term::Reduce>()->combine; }
  Reg identity(TermId reduction) {
    const DType dtype = body_.terms[reduction].dtype;
    return code_.constant(identity_of(combine_of(reduction), dtype), {dtype, layout_.lanes_across});
  }

  const Body& body_;
  const Reduction& how_;
  const ReductionLayout& layout_;
  Expr parts_;
  Expr tiles_;  ///< blocks across the rows
  CodeBuilder code_;
  ThreadGroup team_;
  Cluster cluster_;
  SharedRowCache stash_;
  Expr part_;
  Expr first_row_;
  Position row_{};
  Emitter emitter_;
  Expr row_start_;  ///< as in `Peeling`
  std::optional<PeeledRow> peeled_row_;
  std::optional<PeeledRow> peeled_columns_;  ///< cut as each of the team's rows is
  /// By term and step.
  std::map<std::pair<TermId, int>, Reg> kept_;
  /// By store and step: the variables of the column totals.
  std::map<std::pair<int, int>, Reg> columns_;
  std::optional<OnlineSum> online_;  ///< of the pass that is being written
};

Lowered lower_whole_rows(const Body& body, const Assumptions& assumptions, const Reduction& how,
                         const ReductionLayout& layout) {
  LaunchWriter writer(body, assumptions, how, layout, how.cluster);
  body.totals_columns() ? writer.run_rows() : writer.run_row();
  return {{std::move(writer).finish("fusile_reduction")}};
}

/// The stores over the kept axes get a launch of their own, in which one block has each row.
Lowered lower_split_rows(const Body& body, const Assumptions& assumptions, const Reduction& how,
                         const ReductionLayout& layout) {
  const std::vector<Stage>& stages = layout.stages.passes;
  Lowered result;
  for (size_t next = 0; next < stages.size() + (layout.stages.row_stores.empty() ? 0 : 1); ++next) {
    LaunchWriter writer(body, assumptions, how, layout, next < stages.size() ? layout.parts : 1);
    for (size_t done = 0; done < next; ++done) writer.collect(stages[done]);
    if (next < stages.size()) {
      writer.run(stages[next]);
    } else {
      writer.store_row();
    }
    result.launches.push_back(std::move(writer).finish(text("fusile_reduction_", next)));
  }
  for (const DType dtype : layout.scratch) {
    result.scratch_bytes.push_back(layout.parts * layout.order.row_count * byte_size(dtype));
  }
  return result;
}

}  // namespace

Lowered lower(const Body& body, const Assumptions& assumptions, const Reduction& how) {
  FUSILE_CHECK(suits(body, how), encode(how));
  const ReductionLayout layout(body, how);
  if (layout.order.row_count == 0 && !body.totals_columns()) return {};
  return layout.parts == 1 ? lower_whole_rows(body, assumptions, how, layout)
                           : lower_split_rows(body, assumptions, how, layout);
}

}  // namespace fusile::gpu
