#include "backend/gpu/schedules/reduction/peeling.h"

#include <algorithm>

#include "kernel/patterns/accesses.h"
#include "kernel/patterns/axis_order.h"

namespace fusile::gpu {
namespace {

/// The offset of a row's first element, if the others follow it in an aligned buffer.
std::optional<Expr> start_of_run(const Body& body, const Assumptions& assumptions, const AxisOrder& order,
                                 const Access& access) {
  const bool is_aligned = assumptions.alignments[access.buffer] > byte_size(body.buffers[access.buffer].dtype);
  if (!is_aligned || access.offset.mentions(Role::Data) || !is_linear(body, access, order.reduced) ||
      stride_along(body, access, order.reduced.back()) != Expr(1))
    return {};
  Shape point(body.axes.size());
  for (const int axis : order.kept) point[axis] = body.variable(axis);
  return substitute(access.offset, Role::Axis, point);
}

bool has_fixed_pitch(const Body& body, const AxisOrder& order, const Access& access) {
  return is_linear(body, access, order.kept) && stride_along(body, access, order.kept.back());
}

}  // namespace

Peeling find_peeling(const Body& body, const Assumptions& assumptions, int lanes) {
  const AxisOrder order = order_axes(body);
  std::vector<Access> along = accesses(body);
  std::erase_if(along, [&](const Access& access) {
    return (access.axes & body.reduced_axes()) == 0 || (access.is_store && body.stores[access.id].totals_columns());
  });
  std::vector<std::optional<Expr>> starts;
  double all_bytes = 0;
  for (const Access& access : along) {
    starts.push_back(start_of_run(body, assumptions, order, access));
    all_bytes += access.bytes;
  }

  Peeling best{.other_accesses = static_cast<int>(along.size())};
  for (size_t leader = 0; leader < along.size(); ++leader) {
    if (!starts[leader] || (body.totals_columns() && !has_fixed_pitch(body, order, along[leader]))) continue;
    Peeling peeling{*starts[leader]};
    for (size_t i = 0; i < along.size(); ++i) {
      const bool is_aligned = starts[i] && exact_div(*starts[i] - peeling.start, lanes);
      ++(is_aligned ? peeling.aligned_accesses : peeling.other_accesses);
      if (is_aligned) peeling.aligned_share += along[i].bytes / std::max(all_bytes, 1.0);
    }
    if (peeling.aligned_share > best.aligned_share) best = peeling;
  }
  return best;
}

int most_edge_elements(const Expr& length, int lanes) {
  // Each edge is short of a vector, and the rest of the row is whole vectors.
  const Expr leftover = mod(length, lanes);
  const int64_t most =
      leftover == lanes - 1 ? lanes - 1 : std::min<int64_t>(leftover.range().max + lanes, 2 * lanes - 2);
  return static_cast<int>(std::min(most, length.range().max));
}

PeeledRow::PeeledRow(CodeBuilder& code, const Expr& start, const Expr& length, int lanes, Reg exists)
    : code_(&code),
      length_(length),
      lanes_(lanes),
      exists_(exists),
      head_(ceil_div(start, lanes) * lanes - start),
      bounded_head_(head_.constant() ? head_ : code.name(code.index(head_), lanes)),
      vectors_(floor_div(max(length - bounded_head_, 0), lanes)) {}

Position PeeledRow::vector(const Expr& number) const {
  const Reg mask = code_->less(number, vectors_);
  const Expr bounded = mask == kNoReg ? number : code_->name(code_->index(number), floor_div(length_, lanes_));
  return {head_ + bounded * lanes_ + CodeBuilder::lane(lanes_), code_->both(exists_, mask)};
}

Position PeeledRow::edge_element(const Expr& number) const {
  CodeBuilder& code = *code_;
  const Expr in_tail = number + vectors_ * lanes_;
  const Reg is_in_head = code.less(number, bounded_head_);
  const Reg element = is_in_head == kNoReg
                          ? code.index(number)
                          : code.apply(ScalarOp::Select, {is_in_head, code.index(number), code.index(in_tail)});
  return {code.name(element, length_), code.both(exists_, code.less(in_tail, length_))};
}

}  // namespace fusile::gpu
