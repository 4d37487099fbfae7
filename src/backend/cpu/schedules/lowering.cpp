#include "backend/cpu/schedules/lowering.h"

#include "backend/cpu/math/vector_math.h"
#include "backend/cpu/schedules/pairs.h"
#include "backend/cpu/schedules/tiling.h"
#include "kernel/patterns/accesses.h"

namespace fusile::cpu {

Launch make_launch(Code signature, const Expr& tasks, const Expr& points,
                   const std::function<void(CodeBuilder&, const Expr& task)>& emit_task) {
  CodeBuilder code(std::move(signature), expand_math);
  const Expr first = code.coordinate(ins::Coordinate::Kind::FirstTask, tasks + 1);
  const Expr end = code.coordinate(ins::Coordinate::Kind::EndTask, tasks + 1);
  code.loop(
      first, end, [&](const Expr& task) { emit_task(code, task); }, 1, tasks);
  return {std::move(code).finish(), tasks, points};
}

Lowered lower_pointwise(const Body& body, const Assumptions& assumptions, const Knobs& knobs) {
  const std::vector<int> axes = order_axes(body).kept;
  const bool has_pairs = stores_pairs(body, axes);
  const Tiling tiling(body, std::span(axes).first(axes.size() - (has_pairs ? 1 : 0)),
                      {knobs.inner_axes, knobs.rows, knobs.columns, knobs.lanes});
  const auto unroll = static_cast<int>(knobs.unroll);
  const auto emit_tile = [&](CodeBuilder& code, const Expr& tile) {
    tiling.for_each_segment(code, Emitter(body, code), tile, [&](Segment& segment) {
      const auto store = [&](Points& points) {
        if (has_pairs) return store_pairs(body, code, points.emitter, axes.back(), tiling.lanes());
        if (knobs.prefetch > 0) tiling.prefetch(code, points.emitter, knobs.prefetch);
        if (knobs.prefetch_below != 0) tiling.prefetch_below(code, points.emitter);
        points.emitter.store_all(knobs.stream != 0);
      };
      if (knobs.stream == 0 || has_pairs) return tiling.sweep(code, segment, unroll, store);
      tiling.sweep_aligned(code, segment, body.stores[0].offset, unroll, store);
    });
  };
  return {{make_launch(signature_of(body, assumptions), tiling.tile_count(), element_count(extents(body, axes)),
                       emit_tile)}};
}

}  // namespace fusile::cpu
