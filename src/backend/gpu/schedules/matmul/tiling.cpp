#include "backend/gpu/schedules/matmul/tiling.h"

#include <algorithm>

namespace fusile::gpu {
namespace {

/// With so few channels, neighbouring taps share lines of the cache. With more, the first level only gets in the way.
bool has_short_lines(const Gemm& gemm, int side, DType element) {
  constexpr int64_t kCacheLine = 128;
  return gemm.factor(side).runs_along_line &&
         gemm.body.axes[gemm.line.back()].extent.hint() * byte_size(element) < kCacheLine;
}

Tiling::Side side_of(const Gemm& gemm, int side, DType element) {
  const Gemm::Factor& first = gemm.factor(side);
  Tiling::Side result{
      .axes = gemm.own[side],
      .rows_are_steps = !first.runs_along_line && hinted_stride(gemm.body, first.load, gemm.own[side].back()) == 1,
      .slides = gemm.slides(side) && has_short_lines(gemm, side, element)};
  for (const Gemm::Product& product : gemm.products) {
    const TermId factor = is_half(element) ? product.factors[side].narrow : product.factors[side].value;
    result.of_product.push_back(std::ranges::find(result.factors, factor) - result.factors.begin());
    if (result.of_product.back() == result.factors.size()) result.factors.push_back(factor);
  }
  return result;
}

}  // namespace

Tiling::Tiling(const Gemm& gemm, const TiledMatmul& how)
    : gemm(gemm), how(how), element(element_of(gemm, how.atom)), depth(gemm.groups) {
  const int across = gemm.totalled.value_or(gemm.inner_factor());
  rows = side_of(gemm, 1 - across, element);
  columns = side_of(gemm, across, element);
  depth.insert(depth.end(), gemm.line.begin(), gemm.line.end());
}

bool Tiling::loads_for_each_result(const Term& term) const {
  const bool is_plain = term.as<term::Load>() != nullptr && term.operands.empty() && term.guard == kNoTerm;
  return is_plain && (term.axes & set_of(depth)) == 0 && (term.axes & set_of(rows.axes)) != 0 &&
         (term.axes & set_of(columns.axes)) != 0;
}

int Tiling::slots() const {
  if (how.is_persistent()) return how.stages;
  return static_cast<int>(std::clamp<int64_t>((steps() * span()).range().max, 1, how.stages));
}

SharedFactor::Sizes Tiling::left_sizes() const {
  SharedFactor::Sizes sizes{element, how.rows(), how.depth, has_one_step() ? 1 : slots(), true, rows.slides};
  if (rows.rows_are_steps) std::swap(sizes.rows, sizes.columns);
  return sizes;
}

SharedFactor::Sizes Tiling::right_sizes() const {
  SharedFactor::Sizes sizes{
      element, all_columns(), how.depth, slots(), columns.rows_are_steps || how.is_persistent(), columns.slides};
  if (columns.rows_are_steps) std::swap(sizes.rows, sizes.columns);
  return sizes;
}

}  // namespace fusile::gpu
