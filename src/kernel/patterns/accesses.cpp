#include "kernel/patterns/accesses.h"

#include <algorithm>
#include <numeric>

#include "support/overloaded.h"

namespace fusile {
namespace {

double hint_of(const Expr& size) { return static_cast<double>(size.hint()); }

}  // namespace

std::vector<Access> accesses(const Body& body) {
  std::vector<Access> result;
  const auto add = [&](int buffer, const Expr& offset, AxisSet axes, bool is_store, int id) {
    const double elements = std::min(point_count(body, axes), hint_of(body.buffers[buffer].span));
    result.push_back({buffer, offset, axes, is_store, elements * byte_size(body.buffers[buffer].dtype), id});
  };
  for (TermId id = 0; id < body.terms.size(); ++id) {
    const Term& term = body.terms[id];
    if (const auto* load = term.as<term::Load>()) add(load->buffer, load->offset, term.axes, false, id);
  }
  for (int id = 0; id < body.stores.size(); ++id) {
    const Body::Store& store = body.stores[id];
    add(store.buffer, store.offset, store.axes, true, id);
  }
  return result;
}

std::optional<Expr> stride_along(const Body& body, const Access& access, int axis) {
  for (const Expr& variable : variables(access.offset)) {
    if (variable.role() == Role::Data && (body.terms[variable.id()].axes >> axis & 1) != 0) return {};
  }
  const auto linear = linear_in(access.offset, body.variable(axis));
  return linear ? std::optional(linear->coefficient) : std::nullopt;
}

int64_t hinted_stride(const Body& body, const Access& access, int axis) {
  const std::optional<Expr> stride = stride_along(body, access, axis);
  return stride && !stride->mentions(Role::Axis) && !stride->mentions(Role::Data) ? std::abs(stride->hint()) : 0;
}

double typical_stride(const Body& body, const Access& access, int axis) {
  if ((access.axes >> axis & 1) == 0) return 0;
  const auto offset_at = [&](int64_t position) {
    return substitute(access.offset,
                      [&](const Expr& variable) -> std::optional<Expr> {
                        if (variable.role() == Role::Size) return variable.hint();
                        return variable == body.variable(axis) ? position : 0;
                      })
        .hint();
  };
  if (offset_at(1) != offset_at(0)) return static_cast<double>(std::abs(offset_at(1) - offset_at(0)));
  return access.offset.mentions(Role::Data) ? hint_of(body.buffers[access.buffer].span) : 0;
}

std::vector<int> by_stride(const Body& body, const Access& access, AxisSet set) {
  std::vector<int> axes = listed(set);
  std::erase_if(axes, [&](int axis) { return axis >= body.axes.size(); });
  std::ranges::stable_sort(axes, std::greater(), [&](int axis) { return typical_stride(body, access, axis); });
  return axes;
}

bool is_linear(const Body& body, const Access& access, std::span<const int> axes) {
  for (size_t i = 1; i < axes.size(); ++i) {
    const std::optional<Expr> step = stride_along(body, access, axes[i]);
    if (!step || stride_along(body, access, axes[i - 1]) != *step * body.axes[axes[i]].extent) return false;
  }
  return true;
}

std::vector<int> memory_order(const Body& body) {
  const int count = static_cast<int>(body.axes.size());
  // votes[a][b]: the bytes of the accesses that want a outside b. A scattered store costs more than a scattered load.
  std::vector votes(count, std::vector<double>(count));
  for (const Access& access : accesses(body)) {
    std::vector<double> strides(count);
    for (int axis = 0; axis < count; ++axis) strides[axis] = typical_stride(body, access, axis);
    for (int outer = 0; outer < count; ++outer) {
      for (int inner = 0; inner < count; ++inner) {
        if (strides[inner] > 0 && strides[outer] > strides[inner]) {
          votes[outer][inner] += access.bytes * (access.is_store ? 1.5 : 1);
        }
      }
    }
  }
  // From the inside out, take the axis whose worst opposition is the weakest.
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (auto end = order.end(); end != order.begin(); --end) {
    const auto opposition = [&](int axis) {
      double worst = 0;
      for (auto other = order.begin(); other != end; ++other) worst = std::max(worst, votes[axis][*other]);
      return worst;
    };
    const auto best = std::ranges::min_element(std::make_reverse_iterator(end), order.rend(), {}, opposition);
    std::rotate(best.base() - 1, best.base(), end);
  }
  return order;
}

int mergeable_suffix(const Body& body, std::span<const int> order) {
  const std::vector<Access> all = accesses(body);
  const int count = static_cast<int>(order.size());
  for (int merged = 1; merged < count; ++merged) {
    const auto goes_on = [&](const Access& access) {
      return is_linear(body, access, order.subspan(count - merged - 1, 2));
    };
    if (!std::ranges::all_of(all, goes_on)) return merged;
  }
  return count;
}

Shape extents(const Body& body, std::span<const int> axes) {
  Shape result;
  for (const int axis : axes) result.push_back(body.axes[axis].extent);
  return result;
}

double point_count(const Body& body, AxisSet axes) {
  double count = 1;
  for (size_t axis = 0; axis < body.axes.size(); ++axis) {
    if ((axes >> axis & 1) != 0) count *= hint_of(body.axes[axis].extent);
  }
  return count;
}

int work_of(const Term& term) {
  return std::visit(Overloaded{
                        [](const term::Constant&) { return 0; },
                        [](const term::CheckedIndex&) { return 4; },
                        [](const term::Apply& apply) { return info(apply.op).work; },
                        [](const auto&) { return 1; },
                    },
                    term.op);
}

double total_work(const Body& body) {
  double work = 0;
  for (const Term& term : body.terms) {
    const auto* reduce = term.as<term::Reduce>();
    const AxisSet combined = reduce == nullptr ? 0 : reduce->is_nested ? body.nested_axes() : body.key_axes();
    work += work_of(term) * point_count(body, term.axes | combined);
  }
  for (const Body::Store& store : body.stores) work += point_count(body, store.axes);
  return work;
}

}  // namespace fusile
