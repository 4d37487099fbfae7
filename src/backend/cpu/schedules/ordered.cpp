// Scans and scatters. A task is a tile of the free axes, and walks the ordered axes from first to last, so the result
// is that of a serial loop whatever the number of threads.
#include <numeric>

#include "backend/cpu/schedules/lowering.h"
#include "backend/cpu/schedules/tiling.h"
#include "kernel/patterns/accesses.h"

namespace fusile::cpu {
namespace {

/// A running extreme takes the later of 0.0 and -0.0, as eager's does.
Reg take_step(CodeBuilder& code, ScalarOp combine, Reg earlier, Reg later) {
  using enum ScalarOp;
  if (!is_float(code.type(later).dtype) || (combine != Max && combine != Min))
    return code.apply(combine, {earlier, later});
  const Reg wins = combine == Max ? code.apply(Le, {earlier, later}) : code.apply(Le, {later, earlier});
  return code.apply(Select, {code.apply(Or, {wins, code.apply(Ne, {later, later})}), later, earlier});
}

/// A scan along consecutive elements that does not round, so that its terms may be grouped in any way. Each lane takes
/// in those 1, 2, 4, ... before it, and then the total of the earlier vectors.
void emit_exact_row_scan(const Body& body, CodeBuilder& code, const Emitter& row, int lanes) {
  const Term& term = body.terms[body.scan()];
  const ScalarOp combine = term.as<term::Scan>()->combine;
  const std::vector<int> ordered = body.ordered_axes();
  const Reg identity = code.widen(code.constant(identity_of(combine, term.dtype), {term.dtype}), lanes);
  const Reg total = code.variable(identity);
  const auto emit_vector = [&](Emitter points) {
    Reg values = code.widen(points.value(term.operands[0]), lanes);
    std::vector<int> earlier(lanes);
    for (int distance = 1; distance < lanes; distance *= 2) {
      std::iota(earlier.begin(), earlier.end(), lanes - distance);
      values = take_step(code, combine, code.shuffle({identity, values}, earlier), values);
    }
    values = take_step(code, combine, code.read(total), values);
    code.write(total, code.shuffle({values}, std::vector(lanes, lanes - 1)));
    points.bind(body.scan(), values);
    points.store_all();
  };
  const Expr steps = element_count(extents(body, ordered));
  const Expr whole = floor_div(steps, lanes);
  code.loop(0, whole,
            [&](const Expr& vector) { emit_vector(row.at(ordered, vector * lanes + CodeBuilder::lane(lanes))); });
  if (exact_div(steps, lanes)) return;
  const Expr rest = whole * lanes + CodeBuilder::lane(lanes);
  code.when(code.less(whole * lanes, steps), [&] { emit_vector(row.at(ordered, rest, code.less(rest, steps))); });
}

/// Any other goes a strip at a time. Only the running total is serial: what comes before and after it is done in
/// vectors.
void emit_row_scan(const Body& body, CodeBuilder& code, const Emitter& row, const Knobs& knobs) {
  const TermId scan = body.scan();
  const Term& term = body.terms[scan];
  const ScalarOp combine = term.as<term::Scan>()->combine;
  const std::vector<int> ordered = body.ordered_axes();
  const Expr steps = element_count(extents(body, ordered));
  const auto lanes = static_cast<int>(knobs.lanes);
  if (!is_float(term.dtype) || combine == ScalarOp::Max || combine == ScalarOp::Min)
    return emit_exact_row_scan(body, code, row, lanes);
  const int64_t capacity = knobs.columns;
  const int strip = code.allocate(Code::Buffer::Space::Local, term.dtype, capacity);
  const Reg total = code.variable(code.constant(identity_of(combine, term.dtype), {term.dtype}));
  const auto emit_strip = [&](const Expr& first, const Expr& length) {
    const auto sweep = [&](const auto& visit) {
      code.loop(0, ceil_div(length, lanes), [&](const Expr& vector) {
        const Expr column = vector * lanes + CodeBuilder::lane(lanes);
        visit(row.at(ordered, first + column, code.less(column, length)), column);
      });
    };
    sweep([&](Emitter points, const Expr& column) { code.store(strip, column, points.value(term.operands[0])); });
    code.loop(0, length, [&](const Expr& column) {
      code.write(total, code.apply(combine, {code.read(total), code.load(strip, column)}));
      code.store(strip, column, code.read(total));
    });
    sweep([&](Emitter points, const Expr& column) {
      points.bind(scan, code.load(strip, column));
      points.store_all();
    });
  };
  const auto [whole, rest] = divide(steps, capacity);
  if (whole != 0) code.loop(0, whole, [&](const Expr& number) { emit_strip(number * capacity, capacity); });
  if (rest != 0) emit_strip(steps - rest, rest);
}

}  // namespace

Lowered lower_ordered(const Body& body, const Assumptions& assumptions, const Knobs& knobs) {
  const AxisOrder order = order_axes(body);
  const std::vector<int> ordered = body.ordered_axes();
  const Expr steps = element_count(extents(body, ordered));
  const Tiling tiling(body, order.kept,
                      {order.innermost_is_kept ? knobs.inner_axes : 0, knobs.rows, knobs.columns, knobs.lanes});
  const TermId scan = body.scan();

  const auto emit_segment = [&](CodeBuilder& code, const Segment& segment) {
    if (scan != kNoTerm && !order.innermost_is_kept && knobs.lanes > 1)
      return emit_row_scan(body, code, segment.emitter, knobs);
    // The running total of each column of the segment.
    int totals = -1;
    const auto total_at = [&](const Points& points) { return points.column - segment.first; };
    if (scan != kNoTerm) {
      const Term& term = body.terms[scan];
      totals = code.allocate(Code::Buffer::Space::Local, term.dtype, tiling.line_length() == 1 ? 1 : knobs.columns);
      const Reg identity = code.constant(identity_of(term.as<term::Scan>()->combine, term.dtype), {term.dtype});
      tiling.sweep(code, segment, 1, [&](Points& points) { code.store(totals, total_at(points), identity); });
    }
    code.loop(0, steps, [&](const Expr& step) {
      Segment line = segment;
      line.emitter = segment.emitter.at(ordered, step);
      line.emitter.hoist();
      tiling.sweep(code, line, 1, [&](Points& points) {
        if (scan != kNoTerm) {
          const Term& term = body.terms[scan];
          const Reg total = take_step(code, term.as<term::Scan>()->combine, code.load(totals, total_at(points)),
                                      points.emitter.value(term.operands[0]));
          code.store(totals, total_at(points), total);
          points.emitter.bind(scan, total);
        }
        points.emitter.store_all();
      });
    });
  };
  const auto emit_tile = [&](CodeBuilder& code, const Expr& tile) {
    tiling.for_each_segment(code, Emitter(body, code), tile, [&](Segment& segment) { emit_segment(code, segment); });
  };
  return {{make_launch(signature_of(body, assumptions), tiling.tile_count(), order.row_count * steps, emit_tile)}};
}

}  // namespace fusile::cpu
