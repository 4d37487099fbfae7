#include "backend/cpu/schedules/matmul/epilogue.h"

#include <numeric>

#include "backend/cpu/schedules/tiling.h"
#include "backend/cpu/schedules/transpose/reorder.h"

namespace fusile::cpu {
namespace {

/// One line of results, whose sums start at `first`.
void finish_line(CodeBuilder& code, const Blocking& blocking, const Emitter& of_line, const Span& along,
                 std::span<const int> sums, const Expr& first) {
  const Gemm& gemm = blocking.gemm;
  const Tiling tiling(gemm.body, along.axes(), {std::ssize(along.axes()), 1, along.block(), blocking.lanes});
  Segment segment{of_line, 0, along.first, along.used, std::gcd(known_divisor(along.dimension->extent), along.block())};
  segment.emitter.hoist();
  tiling.sweep(code, segment, 1, [&](Points& points) {
    for (size_t product = 0; product < sums.size(); ++product)
      points.emitter.bind(gemm.products[product].sum, code.load(sums[product], first + points.column - segment.first));
    points.emitter.store_all();
  });
}

}  // namespace

void emit_strip_epilogue(CodeBuilder& code, const Blocking& blocking, const Block& block, const Expr& strip,
                         std::span<const int> sums, const Expr& first) {
  const int64_t height = blocking.how.height;
  const auto finish_row = [&](const Expr& row) {
    finish_line(code, blocking, block.outer.at(block.rows.axes(), block.rows.first + strip * height + row),
                block.columns, sums, first + row * block.columns.block());
  };
  code.loop(0, min(height, block.rows.used - strip * height), finish_row, 1, height);
}

void emit_transposed_epilogue(CodeBuilder& code, const Blocking& blocking, const Block& block, std::vector<int> sums) {
  const int64_t pitch = round_up(block.rows.block(), blocking.lanes);
  const Matrices matrix{1, pitch, block.columns.block(), 1, 1, block.rows.used, block.columns.used};
  for (int& buffer : sums) {
    const int transposed = local_floats(code, matrix.buffer_elements(blocking.lanes));
    const auto read = [&](const Expr& /*matrix*/, const Expr& row, const Expr& columns) {
      return code.load(buffer, row * block.columns.block() + columns);
    };
    emit_reorder(code, read, transposed, matrix, blocking.lanes);
    buffer = transposed;
  }
  const auto finish_column = [&](const Expr& column) {
    finish_line(code, blocking, block.outer.at(block.columns.axes(), block.columns.first + column), block.rows, sums,
                column * pitch);
  };
  code.loop(0, block.columns.used, finish_column, 1, block.columns.block());
}

}  // namespace fusile::cpu
