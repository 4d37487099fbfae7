#include "kernel/patterns/column_totals.h"

#include <algorithm>
#include <bit>
#include <map>

#include "kernel/patterns/accesses.h"
#include "kernel/patterns/axis_order.h"
#include "support/text.h"

namespace fusile {
namespace {

/// The body that combines the parts. Its buffers are, for each total, the parts and then the result.
Body combining_body(const Body& body, int64_t parts) {
  const AxisOrder order = order_axes(body);
  Body result{.device = body.device, .sizes = body.sizes};
  Shape positions(body.axes.size());
  Shape index;
  for (const int axis : order.reduced) {
    result.axes.push_back({body.axes[axis].extent});
    index.push_back(positions[axis] = result.variable(static_cast<int>(index.size())));
  }
  const AxisSet columns = (AxisSet{1} << index.size()) - 1;
  Expr offset = flatten_index(index, extents(body, order.reduced));
  if (parts > 1) {
    result.axes.push_back({parts, true});
    offset += result.variable(static_cast<int>(index.size())) * order.row_length;
  }
  for (const Body::Store& store : body.stores) {
    if (!store.totals_columns()) continue;
    const DType dtype = body.buffers[store.buffer].dtype;
    const auto first = static_cast<int>(result.buffers.size());
    result.buffers.insert(result.buffers.end(), {{dtype, parts * order.row_length}, body.buffers[store.buffer]});
    result.terms.push_back({term::Load{first, offset}, dtype});
    const auto last_term = [&] { return static_cast<TermId>(result.terms.size()) - 1; };
    if (parts > 1) result.terms.push_back({term::Reduce{store.combine.value()}, dtype, {last_term()}});
    result.stores.push_back({first + 1, substitute(store.offset, Role::Axis, positions), last_term(), columns});
  }
  find_depths(result);
  return result;
}

class TotallingKernel final : public Kernel {
 public:
  TotallingKernel(std::unique_ptr<Kernel> first, std::unique_ptr<Kernel> second, const Body& body, int64_t parts)
      : first_(std::move(first)),
        second_(std::move(second)),
        device_(body.device),
        source_(first_->source() + second_->source()) {
    for (const Body::Store& store : body.stores) {
      if (!store.totals_columns()) continue;
      part_bytes_.emplace_back(store.buffer,
                               parts * order_axes(body).row_length * byte_size(body.buffers[store.buffer].dtype));
    }
  }

  void run(std::span<void* const> buffers, std::span<const int64_t> sizes, Launcher& launcher) const override {
    std::vector<void*> with_parts(buffers.begin(), buffers.end());
    std::vector<void*> totals;
    for (const auto& [buffer, bytes] : part_bytes_) {
      with_parts[buffer] = launcher.scratch(device_, evaluate(bytes, sizes));
      totals.insert(totals.end(), {with_parts[buffer], buffers[buffer]});
    }
    first_->run(with_parts, sizes, launcher);
    second_->run(totals, sizes, launcher);
  }

  const std::string& source() const override { return source_; }

 private:
  std::unique_ptr<Kernel> first_;
  std::unique_ptr<Kernel> second_;
  Device device_;
  std::string source_;
  std::vector<std::pair<int, Expr>> part_bytes_;  ///< with the buffer that they stand in for
};

}  // namespace

std::vector<ColumnView> column_views(const Group& group) {
  const Graph& graph = group.graph;
  std::vector<bool> is_used(graph.size());
  for (const Node& node : graph.nodes) {
    for (const ValueId operand : node.operands) is_used[operand] = true;
  }
  std::map<std::string, ColumnView> by_shape;
  for (size_t output = 0; output < group.outputs.size(); ++output) {
    const ValueId value = group.outputs[output].value;
    const auto* reduce = graph[value].as<op::Reduce>();
    if (reduce == nullptr || reduce->is_dot || is_used[value]) continue;
    const Shape& sizes = graph[graph[value].operands[0]].sizes;
    ColumnView& view = by_shape[text(join(sizes), ';', join(reduce->dims))];
    if (view.combines.empty()) view = {group, std::vector<std::optional<ScalarOp>>(group.outputs.size())};
    view.combines[output] = reduce->combine;
    view.group.graph.nodes[value].op = op::Apply{ScalarOp::Copy};
    view.group.graph.nodes[value].sizes = sizes;
    for (const int dim : reduce->dims) view.group.outputs[output].strides[dim] = 0;
  }
  std::vector<ColumnView> views;
  for (auto& [shape, view] : by_shape) views.push_back(std::move(view));
  return views;
}

bool mark_column_totals(const ColumnView& view, Body& body) {
  const AxisOrder order = order_axes(body);
  if (!body.has_reduction() || order.innermost_is_kept || order.kept.empty()) return false;
  for (size_t output = 0; output < view.combines.size(); ++output) {
    if (!view.combines[output]) continue;
    Body::Store& store = body.stores[output];
    // Each element must belong to one position in the row, and each position to one element.
    Shape distinct = view.group.graph[view.group.outputs[output].value].sizes;
    for (size_t dim = 0; dim < distinct.size(); ++dim) {
      if (view.group.outputs[output].strides[dim] == 0) distinct[dim] = 1;
    }
    const bool covers_all = std::popcount(store.axes) == body.axes.size();
    if (!covers_all || axes_in(store.offset) != body.reduced_axes() || element_count(distinct) != order.row_length)
      return false;
    store.combine = view.combines[output];
  }
  return true;
}

Assumptions assumptions_for_parts(const Body& body, Assumptions assumptions, const TargetInfo& machine) {
  for (const Body::Store& store : body.stores) {
    if (store.totals_columns()) assumptions.alignments[store.buffer] = machine.wide_alignment;
  }
  return assumptions;
}

std::unique_ptr<Kernel> with_column_totals(std::unique_ptr<Kernel> kernel, const Body& body,
                                           const Assumptions& assumptions, int64_t parts, const Target& target) {
  const Body combining = combining_body(body, parts);
  Assumptions own{.narrow_indices = assumptions.narrow_indices, .sizes = assumptions.sizes};
  for (const Body::Store& store : body.stores) {
    if (!store.totals_columns()) continue;
    own.alignments.insert(own.alignments.end(), {target.info().wide_alignment, assumptions.alignments[store.buffer]});
  }
  auto second = target.compile(combining, own, target.choose(combining, own));
  return std::make_unique<TotallingKernel>(std::move(kernel), std::move(second), body, parts);
}

}  // namespace fusile
