#include "cuda/reduction.h"

#include <map>

#include "cuda/gpu.h"
#include "cuda/steps.h"
#include "cuda/team.h"
#include "kernel/axis_order.h"
#include "kernel/online.h"
#include "support/error.h"

namespace fusile::cuda {
namespace {

/// What all launches of a reduction agree on.
struct Layout {
  Layout(const Body& body, const Reduction& how)
      : order(order_axes(body)),
        stages(split_into_stages(body)),
        lanes_across(how.across ? how.lanes : 1),
        lanes_along(how.across ? 1 : how.lanes),
        row_vectors(floor_div(order.row_count, lanes_across)),
        steps(floor_div(order.row_length, lanes_along)),
        parts(max(1, min(how.split, ceil_div(steps, how.team * how.unroll)))) {
    if (parts == 1) return;
    for (const Stage& stage : stages.passes) {
      for (const TermId reduction : stage.reductions) {
        partials[reduction] = static_cast<int>(body.buffers.size() + scratch.size());
        scratch.push_back(body.terms[reduction].dtype);
      }
    }
  }

  AxisOrder order;
  Stages stages;
  int lanes_across;
  int lanes_along;
  Expr row_vectors;
  Expr steps;  ///< in a row
  Expr parts;  ///< blocks that share a row
  /// The buffer of each reduction's partial results, as [part][row].
  std::map<TermId, int> partials;
  std::vector<DType> scratch;
};

/// Writes one launch, in which `parts` blocks share each row.
class LaunchWriter {
 public:
  LaunchWriter(const Body& body, const Facts& facts, const Reduction& how, const Layout& layout, const Expr& parts)
      : body_(body),
        how_(how),
        layout_(layout),
        parts_(parts),
        tiles_(body.totals_columns() ? how.blocks : ceil_div(layout.row_vectors, how.teams)),
        code_(signature_of(body, facts, layout.scratch)),
        team_(code_, how.team, how.teams, how.across),
        block_(code_.coordinate(ins::Coordinate::Kind::Block, tiles_ * parts)),
        part_(parts == 1 ? 0 : floor_div(block_, tiles_)),
        first_row_((parts == 1 ? block_ : mod(block_, tiles_)) * how.teams + team_.number()),
        emitter_(body, code_),
        in_registers_(layout.parts == 1 && known_at_most(layout.steps, how.team * how.unroll)) {
    if (!body.totals_columns()) enter_row(first_row_);
  }

  /// Makes all passes over a row that this team has to itself.
  void run_row() {
    const std::vector<Stage>& passes = layout_.stages.passes;
    for (size_t i = 0; i < passes.size(); ++i) {
      const bool may_pair = !in_registers_ && i + 1 < passes.size();
      online_ = may_pair ? find_online_sum(body_, passes[i], passes[i + 1]) : std::nullopt;
      online_ ? run_online(passes[i++]) : run(passes[i]);
    }
    store_row();
  }

  /// Takes every so many rows, and totals their columns: in registers if a row fits there, or else in memory.
  void run_rows() {
    const auto for_each_total = [&](const std::function<void(int, int, const Position&)>& visit) {
      for_each_trip([&](const Expr& trip) {
        for (int id = 0; id < body_.stores.size(); ++id) {
          if (!body_.stores[id].totals_columns()) continue;
          for (int step = 0; step < how_.unroll; ++step) visit(id, step, step_at(trip, step));
        }
      });
    };
    for_each_total([&](int id, int step, const Position& at) {
      const Body::Store& store = body_.stores[id];
      const DType dtype = body_.buffers[store.buffer].dtype;
      const Reg nothing = code_.constant(identity_of(store.combine.value(), dtype), {dtype, how_.lanes});
      if (!in_registers_) return code_.store(store.buffer, column_offset(at), nothing, at.mask);
      columns_[{id, step}] = code_.variable(nothing);
    });
    const int teams = how_.blocks * how_.teams;
    code_.loop(0, ceil_div(layout_.row_vectors, teams), [&](const Expr& round) {
      enter_row(round * teams + first_row_);
      run_row();
      if (how_.team > kWarpThreads) code_.append({ins::Barrier{}});  // The next row reuses shared memory.
    });
    if (!in_registers_) return;
    for_each_total([&](int id, int step, const Position& at) {
      code_.store(body_.stores[id].buffer, column_offset(at), code_.read(columns_.at({id, step})), at.mask);
    });
  }

  /// Walks this block's part of the row. If that is all of it, the stage's reductions are then known.
  void run(const Stage& stage) {
    const std::vector<Reg> totals = start(stage);
    for_each_trip([&](const Expr& trip) { take_steps(stage, trip, totals); });

    for (size_t i = 0; i < totals.size(); ++i) {
      const TermId reduction = stage.reductions[i];
      const Reg total = team_.combine(combine_of(reduction), code_.read(totals[i]));
      if (parts_ == 1) {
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
    on_leader([&] { Emitter(emitter_).store(stores); });
  }

  Launch finish(std::string name) && {
    return {std::move(name), std::move(code_).finish(), tiles_ * parts_, how_.team * how_.teams};
  }

 private:
  void enter_row(const Expr& number) {
    row_ = position_in(code_, number, layout_.row_vectors, layout_.lanes_across);
    emitter_ = Emitter(body_, code_).at(layout_.order.kept, row_.element, row_.mask);
    emitter_.hoist();
  }

  void for_each_trip(const std::function<void(const Expr&)>& visit) {
    const Expr trips = in_registers_ ? 1 : ceil_div(layout_.steps, parts_ * how_.team * how_.unroll);
    if (layout_.steps != 0) code_.loop(0, trips, visit);
  }

  Position step_at(const Expr& trip, int step) {
    const Expr number = ((trip * parts_ + part_) * how_.unroll + step) * how_.team + team_.member();
    return position_in(code_, number, layout_.steps, layout_.lanes_along);
  }

  /// The maximum's pass, which then makes the sum as well.
  void run_online(const Stage& stage) {
    const OnlineSum& online = online_.value();
    const std::vector<Reg> totals{code_.variable(identity(online.maximum)), code_.variable(identity(online.sum))};
    for_each_trip([&](const Expr& trip) { take_steps(stage, trip, totals); });
    emitter_.bind(online.maximum, team_.combine(ScalarOp::Max, code_.read(totals[0])));
    const Reg own = OnlineSum::rescaled(code_, totals[0], totals[1], emitter_.value(online.shift));
    emitter_.bind(online.sum, team_.combine(ScalarOp::Add, own));
    emitter_.hoist();
  }

  /// A running total for each reduction.
  std::vector<Reg> start(const Stage& stage) {
    std::vector<Reg> totals;
    totals.reserve(stage.reductions.size());
    for (const TermId reduction : stage.reductions) totals.push_back(code_.variable(identity(reduction)));
    return totals;
  }

  void take_steps(const Stage& stage, const Expr& trip, std::span<const Reg> totals) {
    const std::vector<TermId> reuses = in_registers_ ? stage.reuses : std::vector<TermId>{};
    std::vector<Emitter> steps;
    std::vector<Position> positions;
    for (int step = 0; step < how_.unroll; ++step) {
      const Position& at = positions.emplace_back(step_at(trip, step));
      steps.push_back(emitter_.at(layout_.order.reduced, at.element, at.mask));
      for (const TermId term : reuses) steps.back().bind(term, kept_.at({term, step}));
    }
    load_early(body_, steps, results_of(stage), reuses);

    const auto shares_of = [&](TermId reduction) {
      std::vector<Reg> shares;
      for (int step = 0; step < how_.unroll; ++step)
        shares.push_back(share(reduction, steps[step], positions[step].mask));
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
    for (int step = 0; step < how_.unroll; ++step) {
      for (const int id : stage.column_totals) add_to_columns(id, step, steps[step], positions[step]);
      if (in_registers_) {
        for (const TermId term : stage.keeps) kept_[{term, step}] = steps[step].value(term);
      }
      steps[step].store(stage.stores);
    }
  }

  void add_to_columns(int id, int step, Emitter& points, const Position& at) {
    const Body::Store& store = body_.stores[id];
    const Reg before = in_registers_ ? code_.read(columns_.at({id, step}))
                                     : code_.load(store.buffer, column_offset(at), points.mask());
    const Reg after = code_.apply(store.combine.value(), {before, points.value(store.value)});
    if (!in_registers_) return code_.store(store.buffer, column_offset(at), after, points.mask());
    code_.write(columns_.at({id, step}),
                row_.mask == kNoReg ? after : code_.apply(ScalarOp::Select, {row_.mask, after, before}));
  }

  Expr column_offset(const Position& at) const { return first_row_ * layout_.order.row_length + at.element; }

  std::vector<TermId> results_of(const Stage& stage) const {
    std::vector<TermId> results;
    for (const TermId reduction : stage.reductions) results.push_back(body_.terms[reduction].operands[0]);
    for (const int store : stage.stores) results.push_back(body_.stores[store].value);
    for (const int store : stage.column_totals) results.push_back(body_.stores[store].value);
    return results;
  }

  /// What one step adds to a reduction: the identity, if it lies past the end of the row.
  Reg share(TermId reduction, Emitter& step, Reg mask) {
    Reg value = code_.widen(step.value(body_.terms[reduction].operands[0]), how_.lanes);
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
  const Layout& layout_;
  Expr parts_;
  Expr tiles_;  ///< blocks across the rows
  CodeBuilder code_;
  Team team_;
  Expr block_;
  Expr part_;
  Expr first_row_;
  Position row_{};
  Emitter emitter_;
  bool in_registers_;
  /// By term and step.
  std::map<std::pair<TermId, int>, Reg> kept_;
  /// By store and step: the variables of the column totals.
  std::map<std::pair<int, int>, Reg> columns_;
  std::optional<OnlineSum> online_;  ///< of the pass that is being written
};

Launches lower_whole_rows(const Body& body, const Facts& facts, const Reduction& how, const Layout& layout) {
  LaunchWriter writer(body, facts, how, layout, 1);
  body.totals_columns() ? writer.run_rows() : writer.run_row();
  return {{std::move(writer).finish("fusile_reduction")}};
}

/// The stores over the kept axes get a launch of their own, in which one block has each row.
Launches lower_split_rows(const Body& body, const Facts& facts, const Reduction& how, const Layout& layout) {
  const std::vector<Stage>& stages = layout.stages.passes;
  Launches result;
  for (size_t next = 0; next < stages.size() + (layout.stages.row_stores.empty() ? 0 : 1); ++next) {
    LaunchWriter writer(body, facts, how, layout, next < stages.size() ? layout.parts : 1);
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

Reduction Reduction::from(const Schedule& schedule) {
  const auto knob = [&](const char* name) { return static_cast<int>(schedule.knobs.at(name)); };
  return {knob("across") != 0, knob("lanes"), knob("team"),  knob("teams"),
          knob("unroll"),      knob("split"), knob("blocks")};
}

Schedule Reduction::schedule() const {
  return {std::string(kKind),
          {{"across", across},
           {"lanes", lanes},
           {"team", team},
           {"teams", teams},
           {"unroll", unroll},
           {"split", split},
           {"blocks", blocks}}};
}

Launches lower(const Body& body, const Facts& facts, const Reduction& how) {
  const Layout layout(body, how);
  const AxisOrder& order = layout.order;
  FUSILE_CHECK(exact_div(how.across ? order.row_count : order.row_length, how.lanes), how.schedule());
  FUSILE_CHECK(how.team * how.teams <= kMaxBlockThreads, how.schedule());
  FUSILE_CHECK(!order.kept.empty() || how.teams == 1, how.schedule());
  FUSILE_CHECK(!order.reduced.empty() || how.team * how.unroll == 1, how.schedule());
  FUSILE_CHECK(!body.totals_columns() || (!how.across && how.split == 1), how.schedule());
  if (order.row_count == 0 && !body.totals_columns()) return {};
  return layout.parts == 1 ? lower_whole_rows(body, facts, how, layout) : lower_split_rows(body, facts, how, layout);
}

}  // namespace fusile::cuda
