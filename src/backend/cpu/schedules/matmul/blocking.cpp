#include "backend/cpu/schedules/matmul/blocking.h"

#include <algorithm>

namespace fusile::cpu {
namespace {

/// The widest vector.
constexpr int64_t kLineMultiple = 16;

int64_t most(const Expr& count) { return std::max<int64_t>(count.range().max, 1); }

Dimension line_of(const Gemm& gemm, const Atom& atom, int64_t depth) {
  const int64_t multiple = atom.has_tiles ? kSquare : 1;
  const Expr words = ceil_div(gemm.count(gemm.line), atom.elements() * multiple) * multiple;
  const int64_t wanted = round_up(divide_up(depth, std::min(most(gemm.count(gemm.groups)), depth)), kLineMultiple);
  return {gemm.line, words, round_up(words.constant() ? even_part(most(words), wanted) : wanted, kLineMultiple), 1};
}

Dimension groups_of(const Gemm& gemm, const Dimension& line, int64_t depth) {
  const Expr count = gemm.count(gemm.groups);
  const int64_t wanted = std::max<int64_t>(2 * depth / std::min(line.block, most(line.extent)), 1);
  return {gemm.groups, count, count.constant() ? even_part(most(count), wanted) : wanted, 1};
}

}  // namespace

Blocking::Blocking(const Gemm& its_gemm, const Matmul& its_knobs, const CpuInfo& cpu)
    : gemm(its_gemm),
      how(its_knobs),
      atom(kAtoms.at(how.atom)),
      has_instruction(cpu.has(atom.feature) && how.lanes == atom.lanes),
      of_columns(gemm.totalled ? gemm.inner_factor() : static_cast<int>(how.packed)),
      of_rows(1 - of_columns),
      lanes(static_cast<int>(how.lanes)),
      width(how.lanes * how.vectors),
      rows(gemm.own[of_rows], gemm.count(gemm.own[of_rows]), round_up(how.rows, how.height)),
      columns(gemm.own[of_columns], gemm.count(gemm.own[of_columns]), round_up(how.columns, width)),
      line(line_of(gemm, atom, how.depth)),
      groups(groups_of(gemm, line, how.depth)) {}

Shape Blocking::grid() const {
  const Expr outer = gemm.count(gemm.outer);
  return has_rows_outside() ? Shape{outer, rows.blocks, columns.blocks} : Shape{outer, columns.blocks, rows.blocks};
}

std::pair<Span, Span> Blocking::spans_at(const Shape& place) const {
  Span own(rows, place[has_rows_outside() ? 1 : 2]);
  // The block was chosen for one count of rows, so any other is shared out evenly: 196 as 102 and 94, not 132 and 64.
  // Vectors across the rows rely on where a block starts.
  if (!rows.extent.constant() && gemm.factor(of_rows).runs_along_line && !transposes_results() && !gemm.totalled) {
    const Expr share = min(ceil_div(rows.extent, max(rows.blocks, 1) * how.height), strips()) * how.height;
    own.first = own.number * share;
    own.used = min(share, rows.extent - own.first);
  }
  return {own, {columns, place[has_rows_outside() ? 2 : 1]}};
}

}  // namespace fusile::cpu
