#include "cuda/pointwise.h"

#include "cuda/steps.h"
#include "kernel/emitter.h"
#include "kernel/traffic.h"
#include "support/error.h"

namespace fusile::cuda {

Pointwise Pointwise::from(const Schedule& schedule) {
  const auto knob = [&](const char* name) { return static_cast<int>(schedule.knobs.at(name)); };
  return {.threads = knob("threads"), .lanes = knob("lanes"), .unroll = knob("unroll")};
}

Schedule Pointwise::schedule() const {
  return {std::string(kKind), {{"threads", threads}, {"lanes", lanes}, {"unroll", unroll}}};
}

Launches lower(const Body& body, const Facts& facts, const Pointwise& how) {
  FUSILE_CHECK(!body.has_reduction() && how.lanes <= how.threads, how.schedule());
  const std::vector<int> order = memory_order(body);
  const Expr count = element_count(extents(body, order));
  if (count == 0) return {};
  const Expr vectors = floor_div(count, how.lanes);
  const Expr leftover = mod(count, how.lanes);
  const Expr blocks = ceil_div(ceil_div(count, how.lanes), how.threads * how.unroll);

  CodeBuilder code(signature_of(body, facts));
  const Expr block = code.coordinate(ins::Coordinate::Kind::Block, blocks);
  const Expr thread = code.coordinate(ins::Coordinate::Kind::Thread, how.threads);
  const Emitter outside(body, code);
  std::vector<TermId> results;
  for (const Body::Store& store : body.stores) results.push_back(store.value);

  if (vectors != 0) {
    const Expr first = block * how.threads * how.unroll + thread;
    code.when(code.less(first, vectors), [&] {
      std::vector<Emitter> steps;
      for (int step = 0; step < how.unroll; ++step) {
        const Position at = position_in(code, first + step * how.threads, vectors, how.lanes);
        steps.push_back(outside.at(order, at.element, step == 0 ? kNoReg : at.mask));
      }
      load_early(body, steps, results);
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

}  // namespace fusile::cuda
