#include "backend/cpu/schedules/matmul/epilogue.h"

#include <numeric>

#include "backend/cpu/schedules/tiling.h"
#include "backend/cpu/schedules/transpose/reorder.h"

namespace fusile::cpu {

Epilogue::Epilogue(CodeBuilder& code, const Blocking& blocking)
    : code_(code), blocking_(blocking), body_(blocking.gemm.body) {
  if (!blocking.gemm.totalled) return;
  for (const Body::Store& store : body_.stores) {
    const auto cleared = [&] {
      const int buffer = local(code, body_.buffers[store.buffer].dtype, blocking.columns.block);
      clear(store, buffer);
      return buffer;
    };
    totals_.push_back({cleared(), cleared()});
  }
}

void Epilogue::for_each_vector(const std::function<void(const Expr& columns)>& visit) {
  code_.loop(0, blocking_.columns.block / blocking_.lanes,
             [&](const Expr& vector) { visit(vector * blocking_.lanes + CodeBuilder::lane(blocking_.lanes)); });
}

void Epilogue::clear(const Body::Store& store, int buffer) {
  const DType dtype = body_.buffers[store.buffer].dtype;
  for_each_vector([&](const Expr& columns) {
    code_.store(buffer, columns, code_.constant(identity_of(store.combine.value(), dtype), {dtype}));
  });
}

void Epilogue::combine(const Body::Store& store, int buffer, const Expr& columns, Reg value) {
  code_.store(buffer, columns, code_.apply(store.combine.value(), {code_.load(buffer, columns), value}));
}

void Epilogue::finish_line(const Emitter& of_line, const Span& along, std::span<const int> sums, const Expr& first) {
  const Tiling tiling(body_, along.axes(), {std::ssize(along.axes()), 1, along.block(), blocking_.lanes});
  Segment segment{of_line, 0, along.first, along.used, std::gcd(known_divisor(along.dimension->extent), along.block())};
  segment.emitter.hoist();
  tiling.sweep(code_, segment, 1, [&](Points& points) {
    const Expr within = points.column - segment.first;
    for (size_t product = 0; product < sums.size(); ++product)
      points.emitter.bind(blocking_.gemm.products[product].sum, code_.load(sums[product], first + within));
    for (size_t id = 0; id < totals_.size(); ++id)
      combine(body_.stores[id], totals_[id].of_block, within, points.emitter.value(body_.stores[id].value));
    if (totals_.empty()) points.emitter.store_all();
  });
}

void Epilogue::finish_strip(const Block& block, const Expr& strip, std::span<const int> sums, const Expr& first) {
  const int64_t height = blocking_.how.height;
  const auto finish_row = [&](const Expr& row) {
    finish_line(block.outer.at(block.rows.axes(), block.rows.first + strip * height + row), block.columns, sums,
                first + row * block.columns.block());
  };
  code_.loop(0, min(height, block.rows.used - strip * height), finish_row, 1, height);
}

void Epilogue::finish_block(const Block& block, std::vector<int> sums) {
  for (size_t id = 0; id < totals_.size(); ++id) {
    const Total total = totals_[id];
    for_each_vector([&](const Expr& columns) {
      combine(body_.stores[id], total.of_task, columns, code_.load(total.of_block, columns));
    });
    clear(body_.stores[id], total.of_block);
  }
  if (!blocking_.transposes_results()) return;
  const int64_t pitch = round_up(block.rows.block(), blocking_.lanes);
  const Matrices matrix{1, pitch, block.columns.block(), 1, 1, block.rows.used, block.columns.used};
  for (int& buffer : sums) {
    const int transposed = local(code_, blocking_.gemm.dtype(), matrix.buffer_elements(blocking_.lanes));
    const auto read = [&](const Expr& /*matrix*/, const Expr& row, const Expr& columns) {
      return code_.load(buffer, row * block.columns.block() + columns);
    };
    emit_reorder(code_, read, transposed, matrix, blocking_.lanes);
    buffer = transposed;
  }
  const auto finish_column = [&](const Expr& column) {
    finish_line(block.outer.at(block.columns.axes(), block.columns.first + column), block.rows, sums, column * pitch);
  };
  code_.loop(0, block.columns.used, finish_column, 1, block.columns.block());
}

void Epilogue::store_totals(const Block& block) {
  for_each_vector([&](const Expr& columns) {
    const Expr positions = block.columns.first + columns;
    Emitter points = block.outer.at(block.columns.axes(), positions, code_.less(positions, blocking_.columns.extent));
    for (size_t id = 0; id < totals_.size(); ++id)
      code_.store(body_.stores[id].buffer, points.locate(body_.stores[id].offset),
                  code_.load(totals_[id].of_task, columns), points.mask());
  });
}

}  // namespace fusile::cpu
