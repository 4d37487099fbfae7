#include "backend/gpu/schedules/reduction/reduction.h"

#include <map>

#include "backend/gpu/schedules/reduction/cluster.h"
#include "backend/gpu/schedules/reduction/layout.h"
#include "backend/gpu/schedules/reduction/peeling.h"
#include "backend/gpu/schedules/reduction/shared_row_cache.h"
#include "support/error.h"

namespace fusile::gpu {
namespace {

/// Steps that a thread takes together. Those from `unroll` on each take one element of a peeled row's edges.
struct Trip {
  Expr number;
  int first_step;
  int end_step;
};

/// The steps of a trip, each with the mask of its position in the row.
struct Steps {
  std::vector<Emitter> points;
  std::vector<Reg> masks;
  std::vector<int> lanes;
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
    for (const RowWalk& walk : layout_.walks) run(walk);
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

  /// Walks this block's part of the row. If its cluster has all of it, the walk's reductions are then known.
  void run(const RowWalk& walk) {
    if (walk.pair) {
      run_pair(walk, *walk.pair);
    } else {
      const std::vector<TermId>& reductions = walk.stage.reductions;
      const std::vector<Reg> totals = start(reductions);
      const auto add = [&](Steps& steps) { accumulate(reductions, totals, steps); };
      for_each_trip([&](const Trip& trip) { take_steps(walk.stage, trip, add); }, walk.goes_back);
      for (size_t i = 0; i < totals.size(); ++i) publish(reductions[i], combine(reductions[i], code_.read(totals[i])));
    }
    emitter_.hoist();
  }

  /// Finishes the reductions of a walk that an earlier launch made.
  void collect(const RowWalk& walk) {
    const auto partials = [&](std::span<const TermId> terms, const Expr& part) {
      std::vector<Reg> values;
      for (const TermId term : terms) values.push_back(code_.load(layout_.partials.at(term), partial_offset(part)));
      return values;
    };
    collect(walk.stage.reductions, [&](const Expr& part) { return partials(walk.stage.reductions, part); });
    if (const std::optional<PairedPasses>& pair = walk.pair) {
      const Reg reference = emitter_.value(pair->reference);
      collect(pair->seconds, [&](const Expr& part) {
        const Reg count = pair->counts() ? partials({&pair->reference, 1}, part)[0] : kNoReg;
        return pair->converted(code_, {partials({&pair->first, 1}, part)[0], partials(pair->seconds, part), count},
                               reference);
      });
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

  void for_each_trip(const std::function<void(const Trip&)>& visit, bool goes_back = false) {
    const int end = how_.unroll + layout_.edge_steps;
    if (layout_.in_registers && layout_.steps != 0) return visit({0, 0, end});
    if (end > how_.unroll) visit({0, how_.unroll, end});
    const Expr trips = ceil_div(layout_.steps, parts_ * how_.team * how_.unroll);
    code_.loop(0, trips, [&](const Expr& trip) {
      visit({goes_back && trips != 1 ? code_.name(code_.index(trips - 1 - trip), trips) : trip, 0, how_.unroll});
    });
  }

  /// A pair is near to being bound by its arithmetic, so only the last trip should have masks. False if that is not
  /// done.
  bool take_whole_trips_apart(const std::function<void(const Trip&)>& visit) {
    const Division trips = divide(layout_.steps, parts_ * how_.team * how_.unroll);
    if (how_.peel || how_.stash || !layout_.steps.constant() || trips.quotient.hint() < 2) return false;
    code_.loop(0, trips.quotient, [&](const Expr& trip) { visit({trip, 0, how_.unroll}); });
    if (trips.remainder != 0) visit({trips.quotient, 0, how_.unroll});
    return true;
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

  void publish(TermId term, Reg total) {
    if (parts_ == how_.cluster) return emitter_.bind(term, total);
    on_leader([&] { code_.store(layout_.partials.at(term), partial_offset(part_), total, row_.mask); });
  }

  void collect(std::span<const TermId> reductions, const std::function<std::vector<Reg>(const Expr&)>& of_part) {
    const std::vector<Reg> totals = start(reductions);
    const auto add_partials = [&](const Expr& trip) {
      const Position part = position_in(code_, trip * how_.team + team_.member(), layout_.parts, 1);
      code_.when(code_.both(part.mask, row_.mask), [&] {
        const std::vector<Reg> values = of_part(part.element);
        for (size_t i = 0; i < totals.size(); ++i) accumulate(reductions[i], totals[i], values[i]);
      });
    };
    code_.loop(0, ceil_div(layout_.parts, how_.team), add_partials, how_.unroll);
    for (size_t i = 0; i < totals.size(); ++i)
      emitter_.bind(reductions[i], team_.combine(combine_of(reductions[i]), code_.read(totals[i])));
  }

  void run_pair(const RowWalk& walk, const PairedPasses& pair) {
    const PairedPasses::Part own{code_.variable(identity(pair.first)), start(pair.seconds),
                                 pair.counts() ? code_.variable(code_.constant(0.0, {DType::Float32})) : kNoReg};
    const auto so_far = [&] {
      PairedPasses::Part part{code_.read(own.first), own.seconds, pair.counts() ? code_.read(own.count) : kNoReg};
      for (Reg& total : part.seconds) total = code_.read(total);
      return part;
    };
    const auto add = [&](Steps& steps) {
      const PairedPasses::Part before = so_far();
      accumulate({&pair.first, 1}, {&own.first, 1}, steps);
      if (pair.counts()) code_.write(own.count, code_.apply(ScalarOp::Add, {before.count, elements_in(steps)}));
      const Reg reference = pair.reference_of(code_, so_far());
      const std::vector<Reg> converted = pair.converted(code_, before, reference);
      for (size_t i = 0; i < converted.size(); ++i) code_.write(own.seconds[i], converted[i]);
      for (Emitter& step : steps.points) pair.refer(body_, code_, step, reference);
      accumulate(pair.seconds, own.seconds, steps);
    };
    const auto take_trip = [&](const Trip& trip) { take_steps(walk.stage, trip, add); };
    if (!take_whole_trips_apart(take_trip)) for_each_trip(take_trip, walk.goes_back);

    const PairedPasses::Part mine = so_far();
    PairedPasses::Part block{combine(pair.first, mine.first), {}};
    publish(pair.first, block.first);
    const bool is_whole = parts_ == how_.cluster;
    if (pair.counts() && !is_whole) {
      block.count = team_.combine(ScalarOp::Add, code_.widen(mine.count, layout_.lanes_across));
      publish(pair.reference, block.count);
    }
    const std::vector<Reg> converted =
        pair.converted(code_, mine, is_whole ? emitter_.value(pair.reference) : pair.reference_of(code_, block));
    for (size_t i = 0; i < converted.size(); ++i) publish(pair.seconds[i], combine(pair.seconds[i], converted[i]));
  }

  /// Of each row.
  Reg elements_in(const Steps& steps) {
    std::vector<Reg> counts;
    for (size_t i = 0; i < steps.masks.size(); ++i) {
      const Reg all = code_.constant(how_.across ? 1.0 : steps.lanes[i], {DType::Float32});
      const Reg none = code_.constant(0.0, {DType::Float32});
      counts.push_back(steps.masks[i] == kNoReg ? all : code_.apply(ScalarOp::Select, {steps.masks[i], all, none}));
    }
    return code_.combine_all(ScalarOp::Add, counts);
  }

  /// A running total for each reduction.
  std::vector<Reg> start(std::span<const TermId> reductions) {
    std::vector<Reg> totals;
    totals.reserve(reductions.size());
    for (const TermId reduction : reductions) totals.push_back(code_.variable(identity(reduction)));
    return totals;
  }

  void take_steps(const Stage& stage, const Trip& trip, const std::function<void(Steps&)>& reduce) {
    // A row's edges are not worth a place in the stash.
    const bool is_held = layout_.in_registers || (layout_.stash_slots > 0 && !is_edge(trip.first_step));
    const std::vector<TermId> reuses = is_held ? stage.reuses : std::vector<TermId>{};
    const std::vector<TermId> keeps = is_held ? stage.keeps : std::vector<TermId>{};
    const int count = trip.end_step - trip.first_step;
    Steps steps;
    auto& [points, masks, lanes] = steps;
    for (int step = trip.first_step; step < trip.end_step; ++step) {
      const Position at = step_at(trip, step, peeled_row_);
      masks.push_back(at.mask);
      lanes.push_back(lanes_of(step));
      points.push_back(emitter_.at(layout_.order.reduced, at.element, at.mask));
      for (const TermId term : reuses) points.back().bind(term, held(term, trip, step, at.mask));
    }
    load_early(body_, points, results_of(body_, stage), reuses, kMaxEarlyLoads / how_.unroll * count);
    reduce(steps);
    for (int i = 0; i < count; ++i) {
      const int step = trip.first_step + i;
      for (const int id : stage.column_totals)
        add_to_columns(id, step, points[i], step_at(trip, step, peeled_columns_));
      for (const TermId term : keeps) hold(term, trip, step, points[i].value(term), masks[i]);
      points[i].store(stage.stores);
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

  void accumulate(std::span<const TermId> reductions, std::span<const Reg> totals, Steps& steps) {
    for (size_t i = 0; i < totals.size(); ++i) {
      std::vector<Reg> shares;
      for (size_t step = 0; step < steps.points.size(); ++step)
        shares.push_back(share(reductions[i], steps.points[step], steps.masks[step], steps.lanes[step]));
      accumulate(reductions[i], totals[i], code_.combine_all(combine_of(reductions[i]), shares));
    }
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
  const std::vector<RowWalk>& walks = layout.walks;
  Lowered result;
  for (size_t next = 0; next < walks.size() + (layout.stages.row_stores.empty() ? 0 : 1); ++next) {
    LaunchWriter writer(body, assumptions, how, layout, next < walks.size() ? layout.parts : 1);
    for (size_t done = 0; done < next; ++done) writer.collect(walks[done]);
    if (next < walks.size()) {
      writer.run(walks[next]);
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
