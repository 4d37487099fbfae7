#include "kernel/patterns/gemm.h"

#include <algorithm>

namespace fusile {
namespace {

bool is_sum(const Term& term) { return term.as<term::Reduce>() != nullptr; }

}  // namespace

int Gemm::inner_operand(const Body& body) const {
  const Access store{body.stores[0].buffer, body.stores[0].offset, body.stores[0].axes};
  return !operands[0].axes.empty() && stride_along(body, store, operands[0].axes.back()) == 1 ? 0 : 1;
}

bool has_dot(const Body& body) {
  return std::ranges::any_of(body.terms,
                             [](const Term& term) { return is_sum(term) && term.as<term::Reduce>()->is_dot; });
}

std::optional<Gemm> find_gemm(const Body& body) {
  const AxisSet depth = body.reduced_axes();
  if (!has_dot(body) || depth == 0 || std::ranges::count_if(body.terms, is_sum) > 1) return {};
  if (std::ranges::any_of(body.stores, [&](const Body::Store& store) { return (store.axes & depth) != 0; })) return {};

  Gemm gemm{static_cast<TermId>(std::ranges::find_if(body.terms, is_sum) - body.terms.begin())};
  if (body.terms[gemm.sum].as<term::Reduce>()->is_gemv) return {};
  const Term& multiplication = body.terms[body.terms[gemm.sum].operands[0]];
  if (!multiplication.applies(ScalarOp::Mul)) return {};
  const std::vector<Access> all = accesses(body);
  for (const int side : {0, 1}) {
    const auto load = std::ranges::find_if(
        all, [&](const Access& access) { return !access.is_store && access.id == multiplication.operands[side]; });
    if (load == all.end() || !body.terms[load->id].operands.empty()) return {};
    gemm.operands[side].load = *load;
  }

  auto& [first, second] = gemm.operands;
  AxisSet outer = ~depth;
  for (Gemm::Operand& factor : gemm.operands) {
    std::vector<int>& axes = factor.axes =
        by_stride(body, factor.load, factor.load.axes & (first.load.axes ^ second.load.axes) & ~depth);
    while (!is_linear(body, factor.load, axes)) axes.erase(axes.begin());
    for (const int axis : axes) outer &= ~(AxisSet{1} << axis);
  }
  gemm.outer = by_stride(body, all.back(), outer);
  gemm.depth = by_stride(body, (first.load.bytes > second.load.bytes ? first : second).load, depth);
  for (Gemm::Operand& factor : gemm.operands)
    factor.runs_along_depth = stride_along(body, factor.load, gemm.depth.back()) == 1;
  return gemm;
}

}  // namespace fusile
