#include "backend/cpu/schedules/matmul/blocking.h"

#include <algorithm>

namespace fusile::cpu {
namespace {

/// The widest vector.
constexpr int64_t kLineMultiple = 16;

int64_t most(const Gemm& gemm, std::span<const int> axes) { return std::max<int64_t>(gemm.count(axes).range().max, 1); }

int64_t line_block(const Gemm& gemm, int64_t depth) {
  const int64_t wanted = round_up(divide_up(depth, std::min(most(gemm, gemm.groups), depth)), kLineMultiple);
  return round_up(gemm.count(gemm.line).constant() ? even_part(most(gemm, gemm.line), wanted) : wanted, kLineMultiple);
}

int64_t group_block(const Gemm& gemm, int64_t depth, int64_t line) {
  const int64_t wanted = std::max<int64_t>(2 * depth / std::min(line, most(gemm, gemm.line)), 1);
  return gemm.count(gemm.groups).constant() ? even_part(most(gemm, gemm.groups), wanted) : wanted;
}

}  // namespace

Blocking::Blocking(const Gemm& its_gemm, const Matmul& its_knobs)
    : gemm(its_gemm),
      how(its_knobs),
      of_columns(gemm.totalled ? gemm.inner_factor() : static_cast<int>(how.packed)),
      of_rows(1 - of_columns),
      lanes(static_cast<int>(how.lanes)),
      width(how.lanes * how.vectors),
      rows(gemm.body, gemm.own[of_rows], round_up(how.rows, how.height)),
      columns(gemm.body, gemm.own[of_columns], round_up(how.columns, width)),
      line(gemm.body, gemm.line, line_block(gemm, how.depth)),
      groups(gemm.body, gemm.groups, group_block(gemm, how.depth, line.block)) {}

}  // namespace fusile::cpu
