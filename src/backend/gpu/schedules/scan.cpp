#include "backend/gpu/schedules/scan.h"

#include "backend/gpu/gpu_info.h"
#include "backend/gpu/schedules/steps.h"
#include "kernel/patterns/accesses.h"
#include "kernel/patterns/axis_order.h"
#include "support/error.h"

namespace fusile::gpu {
namespace {

struct Totals {
  Reg own;  ///< up to and including this member
  Reg team;
};

/// Each round joins neighbouring runs of members, and the upper run takes in the total of the lower.
Totals scan_team(CodeBuilder& code, ScalarOp combine, Reg value, const Expr& member, int size) {
  Totals totals{value, value};
  for (int run = 1; run < size; run *= 2) {
    const Reg other = code.append({ins::WarpExchange{run}, code.type(value), {totals.team}});
    const Reg is_upper = code.less(run - 1, mod(member, 2 * run));
    totals.own = code.apply(ScalarOp::Select, {is_upper, code.apply(combine, {other, totals.own}), totals.own});
    totals.team = code.apply(combine, {other, totals.team});
  }
  return totals;
}

}  // namespace

Lowered lower(const Body& body, const Assumptions& assumptions, const Scan& how) {
  FUSILE_CHECK(how.team <= kWarpThreads && how.team * how.teams % kWarpThreads == 0, encode(how));
  const AxisOrder order = order_axes(body);
  const std::vector<int> ordered = body.ordered_axes();
  const Expr length = element_count(extents(body, ordered));
  const TermId scan = body.scan();
  const Term& term = body.terms[scan];
  const ScalarOp combine = term.as<term::Scan>()->combine;
  const Expr blocks = ceil_div(order.row_count, how.teams);

  CodeBuilder code(signature_of(body, assumptions));
  const Expr thread = code.coordinate(ins::Coordinate::Kind::Thread, how.team * how.teams);
  const Expr member = mod(thread, how.team);
  const Expr number = code.coordinate(ins::Coordinate::Kind::Block, blocks) * how.teams + floor_div(thread, how.team);
  const Position row = position_in(code, number, order.row_count, 1);
  Emitter outside = Emitter(body, code).at(order.kept, row.element, row.mask);
  outside.hoist();

  const Reg identity = code.constant(identity_of(combine, term.dtype), {term.dtype});
  const Reg carry = code.variable(identity);
  code.loop(0, ceil_div(length, how.team * how.unroll), [&](const Expr& trip) {
    std::vector<Emitter> steps;
    for (int step = 0; step < how.unroll; ++step) {
      const Position at = position_in(code, (trip * how.unroll + step) * how.team + member, length, 1);
      steps.push_back(outside.at(ordered, at.element, at.mask));
    }
    load_early(body, steps, term.operands);
    // What lies past the end of the row only reaches totals that are not stored.
    for (Emitter& step : steps) {
      const Totals totals = scan_team(code, combine, step.value(term.operands[0]), member, how.team);
      const Reg before = code.read(carry);
      step.bind(scan, code.apply(combine, {before, totals.own}));
      code.write(carry, code.apply(combine, {before, totals.team}));
      step.store_all();
    }
  });
  return {{{"fusile_scan", std::move(code).finish(), blocks, how.team * how.teams}}};
}

}  // namespace fusile::gpu
