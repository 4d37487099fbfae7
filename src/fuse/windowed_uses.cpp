#include "fuse/windowed_uses.h"

#include <algorithm>

#include "kernel/patterns/stencil.h"

namespace fusile {
namespace {

int64_t elements_of(const Node& node) { return element_count(node.sizes).hint(); }

/// Whether a short dimension of a reduction's loops slides along another, and none merely repeats the value.
bool slides(const Evaluation& use, const Shape& loops) {
  const auto has_tap = [](const Expr& entry) {
    const std::vector<Expr> all = variables(entry);
    const auto is_tap = [](const Expr& each) { return each.role() == Role::Dim && known_at_most(each, kMaxTaps - 1); };
    return std::ranges::count(all, Role::Dim, &Expr::role) == 2 && !entry.mentions(Role::Data) &&
           std::ranges::any_of(all, is_tap);
  };
  const auto moves_it = [&](const Expr& loop) { return loop == 0 || mentions(use.index, loop); };
  return std::ranges::any_of(use.index, has_tap) && std::ranges::all_of(index_variables(Role::Dim, loops), moves_it);
}

/// Whether both are in one kernel, a few elements apart.
bool are_neighbours(const Evaluation& one, const Evaluation& other) {
  constexpr int64_t kReach = 8;
  const auto is_near = [](const Expr& left, const Expr& right) {
    const Range distance = (left - right).range();
    return distance.min == distance.max && std::abs(distance.min) <= kReach;
  };
  return one.root == other.root && one.index != other.index && std::ranges::equal(one.index, other.index, is_near);
}

}  // namespace

bool WindowedUses::have_stencils() const { return shares_windows(*targets_(graph_[value_].device)->shared_info()); }

bool WindowedUses::share(const Evaluation& use) const {
  const Node& root = graph_[use.root];
  const auto is_near = [&](const Evaluation& other) { return are_neighbours(use, other); };
  return (root.is<op::Reduce>() ? slides(use, graph_[root.operands[0]].sizes) : std::ranges::any_of(uses_, is_near)) &&
         have_stencils();
}

bool WindowedUses::share_all() const {
  return std::ranges::all_of(uses_, [&](const Evaluation& use) { return share(use); });
}

bool WindowedUses::are_padded_by_it() const {
  const Node& node = graph_[value_];
  const auto is_data = [&](ValueId piece) { return !graph_[piece].is<op::Constant>(); };
  return node.is<op::Cat>() && std::ranges::count_if(node.operands, is_data) == 1 &&
         std::ranges::any_of(uses_, [&](const Evaluation& use) { return share(use); });
}

/// A pass has laid it out for the stencil that reads it over and over.
bool WindowedUses::is_filter() const {
  constexpr int64_t kManyUses = 1 << 12;
  const auto repeats_it = [&](const Evaluation& use) {
    const Node& root = graph_[use.root];
    return root.is<op::Reduce>() && elements_of(graph_[root.operands[0]]) / kManyUses >= elements_of(graph_[value_]);
  };
  return graph_[value_].applies(ScalarOp::Copy) && std::ranges::any_of(uses_, repeats_it);
}

/// Whether it is a short reduction's many results, rounded, and another reduction reads them. If the two cannot share
/// a kernel, these are half the bytes to pass on.
bool WindowedUses::is_rounded_result() const {
  constexpr int kMaxEpilogue = 4;
  constexpr int64_t kManyResults = 1 << 16;
  const Node* node = &graph_[value_];
  const auto is_reduced = [&](const Evaluation& use) { return graph_[use.root].is<op::Reduce>(); };
  if (!node->applies(ScalarOp::Cast) || !is_half(node->dtype) || std::ranges::none_of(uses_, is_reduced)) return false;
  const int64_t results = elements_of(*node);
  for (int step = 0; step < kMaxEpilogue && (node->is<op::Apply>() || node->is<op::View>()); ++step)
    node = &graph_[node->operands[0]];
  return results >= kManyResults && node->is<op::Reduce>() && elements_of(*node) == results &&
         elements_of(graph_[node->operands[0]]) / kMaxTaps <= results;
}

}  // namespace fusile
