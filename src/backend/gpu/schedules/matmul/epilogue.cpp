#include "backend/gpu/schedules/matmul/epilogue.h"

#include "backend/gpu/schedules/gemv/layout.h"

namespace fusile::gpu {
namespace {

constexpr int kEarlyBytes = 128;

}  // namespace

TileEpilogue::TileEpilogue(CodeBuilder& code, const Tiling& tiling, const WarpProduct& product, const Emitter& outer,
                           const Expr& first_row, const Expr& quarter)
    : code_(code), tiling_(tiling), body_(tiling.gemm.body), product_(product), quarter_(quarter) {
  for (const Term& term : body_.terms) {
    is_of_columns_.push_back((term.axes & (set_of(tiling.rows.axes) | body_.reduced_axes())) == 0 && term.stage == 0 &&
                             term.guard == kNoTerm);
  }
  for (int row = 0; row < 2 * tiling.how.tiles; ++row) {
    const Expr position = first_row + product.row_in_block(row);
    rows_.push_back(outer.at(tiling.rows.axes, position, code.less(position, tiling.gemm.count(tiling.rows.axes))));
    if (!tiling.gemm.totalled) continue;
    totals_.emplace_back();
    for (const Body::Store& store : body_.stores) {
      const DType dtype = body_.buffers[store.buffer].dtype;
      totals_.back().push_back(code.variable(code.constant(identity_of(store.combine.value(), dtype), {dtype})));
    }
  }
}

TileEpilogue::Points TileEpilogue::start(const Expr& first_column) const {
  Points points(tiling_.how.columns / kUnit);
  int bytes = 0;
  for (int unit = 0; unit < std::ssize(points); ++unit) {
    const Expr columns = first_column + unit * kUnit + quarter_ * kRun + CodeBuilder::lane(kRun);
    const Reg exist = code_.less(columns, tiling_.gemm.count(tiling_.columns.axes));
    for (const Emitter& row : rows_) {
      Emitter& run = points[unit].emplace_back(row.at(tiling_.columns.axes, columns, exist));
      for (TermId id = 0; id < std::ssize(body_.terms); ++id) {
        if (!tiling_.loads_for_each_result(body_.terms[id])) continue;
        bytes += kRun * byte_size(body_.terms[id].dtype);
        if (bytes <= kEarlyBytes) run.value(id);
      }
    }
  }
  return points;
}

void TileEpilogue::finish(Points points, const std::vector<Runs>& sums) const {
  const std::vector<Gemm::Product>& products = tiling_.gemm.products;
  for (size_t unit = 0; unit < points.size(); ++unit) {
    for (size_t row = 0; row < rows_.size(); ++row) {
      Emitter& run = points[unit][row];
      for (TermId id = 0; row > 0 && id < std::ssize(body_.terms); ++id) {
        if (is_of_columns_[id]) run.bind(id, points[unit][0].value(id));
      }
      for (size_t k = 0; k < products.size(); ++k) {
        const Runs& of_left = sums[tiling_.rows.of_product[k]];
        run.bind(products[k].sum,
                 product_.consecutive(of_left[row][tiling_.columns.of_product[k] * points.size() + unit]));
      }
      tiling_.gemm.totalled ? add_to_totals(run, row) : run.store_all();
    }
  }
}

void TileEpilogue::add_to_totals(Emitter& run, size_t row) const {
  for (size_t id = 0; id < body_.stores.size(); ++id) {
    const ScalarOp combine = body_.stores[id].combine.value();
    Reg values = code_.widen(run.value(body_.stores[id].value), kRun);
    if (const Reg exist = run.mask(set_of(tiling_.columns.axes)); exist != kNoReg) {
      const Type type = code_.type(values);
      values = code_.apply(ScalarOp::Select, {exist, values, code_.constant(identity_of(combine, type.dtype), type)});
    }
    const Reg total = totals_[row][id];
    code_.write(total, code_.apply(combine, {code_.read(total), code_.combine_lanes(combine, values)}));
  }
}

void TileEpilogue::store_totals() const {
  for (size_t row = 0; row < totals_.size(); ++row) {
    Emitter point = rows_[row];
    for (size_t id = 0; id < body_.stores.size(); ++id) {
      const Body::Store& store = body_.stores[id];
      const Reg total = code_.combine_threads(store.combine.value(), code_.read(totals_[row][id]), kQuarters);
      code_.store(store.buffer, point.locate(store.offset), total, code_.both(point.mask(), code_.less(quarter_, 1)));
    }
  }
}

}  // namespace fusile::gpu
