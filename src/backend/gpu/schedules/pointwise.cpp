#include "backend/gpu/schedules/pointwise.h"

#include "backend/gpu/schedules/steps.h"
#include "kernel/code/emitter.h"
#include "kernel/patterns/accesses.h"
#include "support/error.h"

namespace fusile::gpu {
namespace {

Lowered lower_by_columns(const Body& body, const Assumptions& assumptions, const Pointwise& how,
                         std::span<const int> order) {
  FUSILE_CHECK(body.is_pointwise() && how.column_axes < order.size(), encode(how));
  const std::span<const int> columns = order.last(how.column_axes);
  const std::span<const int> outer = order.first(order.size() - columns.size() - 1);
  const std::span<const int> stepped = order.subspan(outer.size(), 1);
  const Expr length = body.axes[stepped[0]].extent;
  const std::optional<Expr> vectors = exact_div(element_count(extents(body, columns)), how.lanes);
  FUSILE_CHECK(vectors, encode(how));
  // A thread's steps are a band apart, so that in each step neighbouring threads stay neighbours in memory.
  const Expr band = ceil_div(length, how.unroll);
  const Shape threads{element_count(extents(body, outer)), band, vectors.value()};
  const Expr blocks = ceil_div(element_count(threads), how.threads);

  CodeBuilder code(signature_of(body, assumptions));
  const Expr block = code.coordinate(ins::Coordinate::Kind::Block, blocks);
  const Expr thread = code.coordinate(ins::Coordinate::Kind::Thread, how.threads);
  const Position own = position_in(code, block * how.threads + thread, element_count(threads), 1);
  code.when(own.mask, [&] {
    const Shape index = unflatten_index(own.element, threads);
    Emitter column =
        Emitter(body, code).at(outer, index[0]).at(columns, index[2] * how.lanes + CodeBuilder::lane(how.lanes));
    column.hoist();
    std::vector<TermId> hoisted;
    for (TermId id = 0; id < body.terms.size(); ++id) {
      if ((body.terms[id].axes >> stepped[0] & 1) == 0) hoisted.push_back(id);
    }
    std::vector<Emitter> steps;
    for (int step = 0; step < how.unroll; ++step) {
      const Position at = position_in(code, step * band + index[1], length, 1);
      steps.push_back(column.at(stepped, at.element, at.mask));
    }
    load_early(body, steps, stored_values(body), hoisted);
    for (Emitter& step : steps) step.store_all();
  });
  return {{{"fusile_pointwise", std::move(code).finish(), blocks, how.threads}}};
}

}  // namespace

Lowered lower(const Body& body, const Assumptions& assumptions, const Pointwise& how) {
  FUSILE_CHECK(!body.has_reduction() && how.lanes <= how.threads, encode(how));
  const std::vector<int> order = memory_order(body);
  const Expr count = element_count(extents(body, order));
  if (count == 0) return {};
  if (how.column_axes > 0) return lower_by_columns(body, assumptions, how, order);
  const Expr vectors = floor_div(count, how.lanes);
  const Expr leftover = mod(count, how.lanes);
  const Expr blocks = ceil_div(ceil_div(count, how.lanes), how.threads * how.unroll);

  CodeBuilder code(signature_of(body, assumptions));
  const Expr block = code.coordinate(ins::Coordinate::Kind::Block, blocks);
  const Expr thread = code.coordinate(ins::Coordinate::Kind::Thread, how.threads);
  const Emitter outside(body, code);

  if (vectors != 0) {
    const Expr first = block * how.threads * how.unroll + thread;
    code.when(code.less(first, vectors), [&] {
      std::vector<Emitter> steps;
      for (int step = 0; step < how.unroll; ++step) {
        const Position at = position_in(code, first + step * how.threads, vectors, how.lanes);
        steps.push_back(outside.at(order, at.element, step == 0 ? kNoReg : at.mask));
      }
      load_early(body, steps, stored_values(body));
      for (Emitter& step : steps) step.store_all();
    });
  }
  // What does not fill a vector goes to the first threads, one element each. That costs far less code than masks.
  if (leftover != 0) {
    const Position at = position_in(code, block * how.threads + thread, leftover, 1);
    code.when(at.mask, [&] { outside.at(order, vectors * how.lanes + at.element).store_all(); });
  }
  return {{{"fusile_pointwise", std::move(code).finish(), blocks, how.threads}}};
}

}  // namespace fusile::gpu
