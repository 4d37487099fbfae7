#include "backend/gpu/schedules/stencil/stencil.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "backend/gpu/schedules/reduction/thread_group.h"
#include "backend/gpu/schedules/stencil/exact_casts.h"
#include "backend/gpu/schedules/stencil/tile_grid.h"
#include "backend/gpu/schedules/stencil/tile_memory.h"
#include "backend/gpu/schedules/steps.h"
#include "kernel/patterns/stencil.h"
#include "support/error.h"

namespace fusile::gpu {
namespace {

/// This bounds the time that a kernel takes to compile.
constexpr double kMaxUnrolledTerms = 1 << 15;
/// A team combines so many of its threads' totals at once.
constexpr int kCombinedTogether = 4;

std::vector<TermId> reductions_in(const Body& body) {
  std::vector<TermId> found;
  for (TermId id = 0; id < body.terms.size(); ++id) {
    if (body.terms[id].as<term::Reduce>() != nullptr) found.push_back(id);
  }
  return found;
}

ScalarOp combine_in(const Body& body, TermId reduction) { return body.terms[reduction].as<term::Reduce>()->combine; }

Reg identity_in(const Body& body, CodeBuilder& code, TermId reduction) {
  const DType dtype = body.terms[reduction].dtype;
  return code.constant(identity_of(combine_in(body, reduction), dtype), {dtype});
}

/// A product of two 16-bit floats is exact in float32, so it makes no difference whether it is rounded.
bool is_exact_product(const Body& body, const Term& term) {
  return std::ranges::all_of(term.operands, [&](TermId factor) {
    const Term& cast = body.terms[factor];
    if (!cast.applies(ScalarOp::Cast)) return false;
    const DType from = body.terms[cast.operands[0]].dtype;
    return is_half(from) || from == cast.dtype;  // as `without_exact_casts` leaves it
  });
}

/// `total` with the reduction's share at one point, which is the term `share`.
Reg accumulated(const ThreadTile& tile, TermId reduction, TermId share, Emitter& point, Reg total) {
  const Body& body = tile.body;
  const Term& term = body.terms[share];
  const term::Reduce& how = *body.terms[reduction].as<term::Reduce>();
  if (how.combine == ScalarOp::Add && is_float(term.dtype)) {
    if (term.applies(ScalarOp::Mul) && (how.is_dot || is_exact_product(body, term)))
      return tile.code.apply(ScalarOp::Fma, {point.value(term.operands[0]), point.value(term.operands[1]), total});
    // With a stride, most taps miss most points of the image's gradient. Which ones is known here, so this folds.
    const auto* other = term.applies(ScalarOp::Select) ? body.terms[term.operands[2]].as<term::Constant>() : nullptr;
    if (other != nullptr && to_bits(other->value, term.dtype) == 0) {
      const Reg more = accumulated(tile, reduction, term.operands[1], point, total);
      return tile.code.apply(ScalarOp::Select, {point.value(term.operands[0]), more, total});
    }
  }
  return tile.code.apply(how.combine, {total, point.value(share)});
}

class StencilWriter {
 public:
  StencilWriter(const Body& body, const Assumptions& assumptions, const Stencil& how)
      : body_(body),
        how_(how),
        order_(thread_order(body)),
        kept_(body, how, order_, ~body.reduced_axes()),
        reduced_(body, how, order_, body.reduced_axes()),
        reductions_(reductions_in(body)),
        parts_(max(1, min(how.split, ceil_div(reduced_.count(), how.team)))) {
    std::vector<DType> scratch;
    for (const TermId id : is_shared() ? reductions_ : std::vector<TermId>()) scratch.push_back(body.terms[id].dtype);
    signature_ = signature_of(body, assumptions, scratch);
  }

  Lowered lower() const {
    if (!is_shared()) return {{whole_tiles()}};
    Lowered lowered{{partial_totals(), final_totals()}};
    for (const TermId id : reductions_)
      lowered.scratch_bytes.push_back(row_count() * parts_ * byte_size(body_.terms[id].dtype));
    return lowered;
  }

 private:
  bool is_shared() const { return how_.team * how_.split > 1; }
  Expr row_count() const { return element_count(extents(body_, kept_.axes())); }
  int scratch_of(size_t reduction) const { return static_cast<int>(body_.buffers.size() + reduction); }

  /// Moves to the grid's tile of that number, and returns whether there is one. Its place gets names, which tell the
  /// simplifier its bounds, and keep it from rewriting each point's offset in its own way.
  static Reg enter(ThreadTile& tile, const TileGrid& grid, const Expr& number) {
    const Position own = position_in(tile.code, number, grid.count(), 1);
    const Shape place = grid.place_of(own.element);
    Reg mask = own.mask;
    for (const int axis : grid.axes()) {
      mask = tile.code.both(mask, tile.code.less(place[axis], grid.counts()[axis]));
      tile.place[axis] = tile.code.name(tile.code.index(place[axis]), grid.counts()[axis]);
    }
    return mask;
  }

  std::vector<TermId> loads_along(std::span<const TermId> results, bool vary_along_rows) const {
    std::vector<TermId> loads = loads_behind(body_, results);
    std::erase_if(loads,
                  [&](TermId id) { return ((body_.terms[id].axes & body_.reduced_axes()) != 0) != vary_along_rows; });
    return loads;
  }

  std::vector<int> stores_along(bool vary_along_rows) const {
    std::vector<int> stores;
    for (int id = 0; id < body_.stores.size(); ++id) {
      if (((body_.stores[id].axes & body_.reduced_axes()) != 0) == vary_along_rows) stores.push_back(id);
    }
    return stores;
  }

  std::vector<TermId> reduced_values() const {
    std::vector<TermId> values;
    for (const TermId id : reductions_) values.push_back(body_.terms[id].operands[0]);
    return values;
  }

  /// The tile's points, row by row, with what they load for `results`.
  std::vector<TilePoint> points_of(const ThreadTile& tile, std::span<const TilePoint> rows,
                                   std::span<const TermId> results) const {
    std::vector<TilePoint> points;
    for (const TilePoint& row : rows) std::ranges::move(tile.spread(row, reduced_.axes()), std::back_inserter(points));
    load_tile(tile, points, loads_along(results, true));
    return points;
  }

  Reg reduce(const ThreadTile& tile, TermId reduction, std::span<TilePoint> points, Reg total) const {
    for (TilePoint& point : points) {
      const Reg more = accumulated(tile, reduction, body_.terms[reduction].operands[0], point.emitter, total);
      const Reg exists = tile.exists(point.ragged_steps, body_.reduced_axes());
      total = exists == kNoReg ? more : tile.code.apply(ScalarOp::Select, {exists, more, total});
    }
    return total;
  }

  /// One tile has whole rows, so any number of reductions may follow each other.
  void run_unrolled(const ThreadTile& tile) const {
    std::vector<TermId> results = reduced_values();
    std::ranges::copy(stored_values(body_), std::back_inserter(results));
    std::vector<TilePoint> rows = tile.spread(tile.start(), kept_.axes());
    load_tile(tile, rows, loads_along(results, false));
    std::vector<TilePoint> points = points_of(tile, rows, results);
    const size_t length = points.size() / rows.size();
    for (size_t row = 0; row < rows.size(); ++row) {
      const std::span<TilePoint> own = std::span(points).subspan(row * length, length);
      for (const TermId reduction : reductions_) {
        const Reg total = reduce(tile, reduction, own, identity_in(body_, tile.code, reduction));
        rows[row].emitter.bind(reduction, total);
        for (TilePoint& point : own) point.emitter.bind(reduction, total);
      }
    }
    store_tile(tile, points, stores_along(true));
    store_tile(tile, rows, stores_along(false));
  }

  /// Reduces `trips` tiles of the reduced axes, if the thread has rows. Returns the totals by reduction and row.
  std::vector<Reg> run_loop(ThreadTile tile, Reg has_rows, const Expr& trips,
                            const std::function<Expr(const Expr&)>& number_of_trip) const {
    CodeBuilder& code = tile.code;
    std::vector<TilePoint> rows = tile.spread(tile.start(), kept_.axes());
    std::vector<Reg> totals;
    for (size_t i = 0; i < reductions_.size() * rows.size(); ++i)
      totals.push_back(code.variable(identity_in(body_, code, reductions_[i / rows.size()])));
    const auto take_tile = [&] {
      std::vector<TilePoint> points = points_of(tile, rows, reduced_values());
      const size_t length = points.size() / rows.size();
      for (size_t i = 0; i < totals.size(); ++i) {
        const std::span<TilePoint> own = std::span(points).subspan(i % rows.size() * length, length);
        code.write(totals[i], reduce(tile, reductions_[i / rows.size()], own, code.read(totals[i])));
      }
    };
    code.when(has_rows, [&] {
      load_tile(tile, rows, loads_along(reduced_values(), false));
      code.loop(0, trips, [&](const Expr& trip) { code.when(enter(tile, reduced_, number_of_trip(trip)), take_tile); });
    });
    for (Reg& total : totals) total = code.read(total);
    return totals;
  }

  Launch whole_tiles() const {
    const Expr blocks = ceil_div(kept_.count(), how_.threads);
    CodeBuilder code(signature_);
    const Expr number = code.coordinate(ins::Coordinate::Kind::Block, blocks) * how_.threads +
                        code.coordinate(ins::Coordinate::Kind::Thread, how_.threads);
    ThreadTile tile{body_, code, how_.lengths, Shape(body_.axes.size())};
    code.when(enter(tile, kept_, number), [&] {
      if (reduced_.count() == 1) return run_unrolled(tile);
      const std::vector<Reg> totals = run_loop(tile, kNoReg, reduced_.count(), std::identity());
      std::vector<TilePoint> rows = tile.spread(tile.start(), kept_.axes());
      load_tile(tile, rows, loads_along(stored_values(body_), false));
      for (size_t i = 0; i < totals.size(); ++i)
        rows[i % rows.size()].emitter.bind(reductions_[i / rows.size()], totals[i]);
      store_tile(tile, rows, stores_along(false));
    });
    return {"fusile_stencil", std::move(code).finish(), blocks, how_.threads};
  }

  /// Leaves each reduction's totals in scratch memory, as [part][row].
  Launch partial_totals() const {
    const int teams = how_.threads / how_.team;
    const Expr groups = ceil_div(kept_.count(), teams);
    CodeBuilder code(signature_);
    ThreadGroup team(code, how_.team, teams, lies_across(body_, how_, order_));
    const Division block = divide(code.coordinate(ins::Coordinate::Kind::Block, groups * parts_), groups);
    const Expr part = code.name(code.index(block.quotient), parts_);
    ThreadTile tile{body_, code, how_.lengths, Shape(body_.axes.size())};
    const Reg has_rows = enter(tile, kept_, block.remainder * teams + team.number());
    const Expr trips = ceil_div(reduced_.count(), how_.team * parts_);
    std::vector<Reg> totals = run_loop(
        tile, has_rows, trips, [&](const Expr& trip) { return (part * trips + trip) * how_.team + team.member(); });

    std::vector<TilePoint> rows = tile.spread(tile.start(), kept_.axes());
    for (size_t i = 0; i < reductions_.size(); ++i)
      combine_over(team, code, combine_in(body_, reductions_[i]),
                   std::span(totals).subspan(i * rows.size(), rows.size()));
    Shape index;
    for (const int axis : kept_.axes()) index.push_back(body_.variable(axis));
    const Expr row_number = flatten_index(index, extents(body_, kept_.axes()));
    code.when(code.both(has_rows, code.less(team.member(), 1)), [&] {
      for (size_t i = 0; i < totals.size(); ++i) {
        TilePoint& row = rows[i % rows.size()];
        code.store(scratch_of(i / rows.size()), part * row_count() + row.emitter.locate(row_number), totals[i],
                   tile.exists(row.ragged_steps));
      }
    });
    return {"fusile_stencil_0", std::move(code).finish(), groups * parts_, how_.threads};
  }

  static void combine_over(ThreadGroup& team, CodeBuilder& code, ScalarOp combine, std::span<Reg> totals) {
    for (size_t first = 0; first < totals.size(); first += kCombinedTogether) {
      const std::span<Reg> some = totals.subspan(first, std::min<size_t>(kCombinedTogether, totals.size() - first));
      std::vector<int> lanes(kCombinedTogether);
      std::iota(lanes.begin(), lanes.begin() + std::ssize(some), 0);
      const Reg combined = team.combine(combine, code.shuffle({some.begin(), some.end()}, lanes));
      for (int lane = 0; lane < some.size(); ++lane) some[lane] = code.shuffle({combined}, {lane});
    }
  }

  Launch final_totals() const {
    constexpr int kThreads = 256;
    constexpr int kPartsAtOnce = 4;
    const int size = std::min<int>(std::bit_ceil<unsigned>(divide_up(how_.split, kPartsAtOnce)), kWarpThreads);
    const Expr blocks = ceil_div(row_count(), kThreads / size);
    CodeBuilder code(signature_);
    ThreadGroup team(code, size, kThreads / size, true);
    const Expr block = code.coordinate(ins::Coordinate::Kind::Block, blocks);
    const Position row = position_in(code, block * (kThreads / size) + team.number(), row_count(), 1);
    Emitter emitter = Emitter(body_, code).at(kept_.axes(), row.element);
    for (size_t i = 0; i < reductions_.size(); ++i) {
      const ScalarOp combine = combine_in(body_, reductions_[i]);
      const Reg total = code.variable(identity_in(body_, code, reductions_[i]));
      const auto add_part = [&](const Expr& trip) {
        const Position part = position_in(code, trip * size + team.member(), parts_, 1);
        const Reg exists = code.both(part.mask, row.mask);
        const Reg before = code.read(total);
        const Reg loaded = code.load(scratch_of(i), part.element * row_count() + row.element, exists);
        const Reg after = code.apply(combine, {before, loaded});
        code.write(total, exists == kNoReg ? after : code.apply(ScalarOp::Select, {exists, after, before}));
      };
      code.loop(0, ceil_div(parts_, size), add_part, kPartsAtOnce);
      emitter.bind(reductions_[i], team.combine(combine, code.read(total)));
    }
    code.when(code.both(row.mask, code.less(team.member(), 1)), [&] { emitter.store_all(); });
    return {"fusile_stencil_1", std::move(code).finish(), blocks, kThreads};
  }

  const Body& body_;
  const Stencil& how_;
  const std::vector<int> order_;
  const TileGrid kept_;
  const TileGrid reduced_;
  const std::vector<TermId> reductions_;
  const Expr parts_;
  Code signature_;
};

}  // namespace

bool is_legal(const Body& body, const Stencil& how) {
  const AxisSet reduced = body.reduced_axes();
  const auto is_cut = [&](int axis) { return body.axes[axis].extent != how.lengths[axis]; };
  const bool loops = std::ranges::any_of(listed(reduced), is_cut);
  const auto follows_another = [&](const Term& term) {
    return term.as<term::Reduce>() != nullptr && body.terms[term.operands[0]].stage > 0;
  };
  const auto lies_along_rows = [&](const Body::Store& store) { return (store.axes & reduced) != 0; };
  if (loops ? std::ranges::any_of(body.terms, follows_another) || std::ranges::any_of(body.stores, lies_along_rows)
            : how.team * how.split > 1)
    return false;
  double terms = 0;
  for (const Term& term : body.terms) {
    double copies = 1;
    for (const int axis : listed(term.axes)) copies *= how.lengths[axis];
    terms += copies;
  }
  return terms <= kMaxUnrolledTerms && how.team <= how.threads;
}

Lowered lower_stencil(const Bundle& kernel, const Schedule& schedule, const GpuInfo& /*gpu*/) {
  Body body = without_exact_casts(kernel.body());
  const Stencil how = stencil_in(schedule, body);
  FUSILE_CHECK(is_legal(body, how), schedule);
  simplify_padding(body);
  return StencilWriter(body, kernel.assumptions(), how).lower();
}

}  // namespace fusile::gpu
