#include "backend/gpu/schedules/horizontal/interleaved_columns.h"

#include "backend/gpu/schedules/steps.h"
#include "kernel/patterns/axis_order.h"

namespace fusile::gpu {

Launch lower(const Body& body, const Assumptions& assumptions, const InterleavedColumns& how) {
  const OutputOrder order = order_by_output(body);
  const Expr bands = ceil_div(order.row_count, how.trips * how.unroll);
  CodeBuilder code(signature_of(body, assumptions));
  const Expr band = code.coordinate(ins::Coordinate::Kind::Block, bands);
  const Expr vector = code.coordinate(ins::Coordinate::Kind::Thread, floor_div(order.row_length, how.lanes));

  // Other members may have more bands, and so may the last block, which the simplifier must not rule out.
  const Expr any_band = code.coordinate(ins::Coordinate::Kind::Block, int64_t{1} << 31);
  code.when(code.less(any_band, bands), [&] {
    Emitter column = Emitter(body, code).at(order.columns, vector * how.lanes + CodeBuilder::lane(how.lanes));
    column.hoist();
    code.loop(0, how.trips, [&](const Expr& trip) {
      std::vector<Emitter> steps;
      for (int step = 0; step < how.unroll; ++step) {
        const Position row = position_in(code, (band * how.trips + trip) * how.unroll + step, order.row_count, 1);
        steps.push_back(column.at(order.rows, row.element, row.mask));
      }
      load_early(body, steps, stored_values(body));
      for (Emitter& step : steps) step.store_all();
    });
  });
  return {"", std::move(code).finish(), bands, 0};
}

}  // namespace fusile::gpu
