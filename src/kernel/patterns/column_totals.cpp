#include "kernel/patterns/column_totals.h"

#include <algorithm>
#include <bit>
#include <map>

#include <numeric>
#include "kernel/patterns/accesses.h"
#include "kernel/patterns/axis_order.h"
#include "support/text.h"

namespace fusile {
namespace {

/// The body that combines the parts. Its buffers are, for each total, the parts and then the result.
Body combining_body(const Body& body, int64_t parts) {
  const AxisOrder order = order_axes(body);
  Body result{.device = body.device, .target = body.target, .sizes = body.sizes};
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
  if (!has_dot(body) && (!body.has_reduction() || order.innermost_is_kept || order.kept.empty())) return false;
  for (size_t output = 0; output < view.combines.size(); ++output) {
    if (!view.combines[output]) continue;
    Body::Store& store = body.stores[output];
    // Each element must belong to one position in the row, and each position to one element.
    Shape distinct = view.group.graph[view.group.outputs[output].value].sizes;
    for (size_t dim = 0; dim < distinct.size(); ++dim) {
      if (view.group.outputs[output].strides[dim] == 0) distinct[dim] = 1;
    }
    const bool covers_all = std::popcount(store.axes) == body.axes.size();
    const bool is_placed = has_dot(body) || (covers_all && axes_in(store.offset) == body.reduced_axes());
    if (!is_placed || element_count(distinct) != element_count(extents(body, listed(axes_in(store.offset)))))
      return false;
    store.combine = view.combines[output];
  }
  return true;
}

Bundle writing_parts(Bundle kernel) {
  auto& [body, members, assumptions] = kernel.families[0];
  for (const Body::Store& store : body.stores) {
    if (store.totals_columns()) assumptions.alignments[store.buffer] = body.target->wide_alignment;
  }
  return kernel;
}

KernelImage with_column_totals(KernelImage image, const Bundle& kernel, int64_t parts, const Target& target) {
  const auto& [body, members, assumptions] = kernel.families[0];
  const auto add_scratch = [&, count = body.buffers.size()](const Expr& bytes) {
    image.scratch_bytes.push_back(bytes);
    return static_cast<int>(count + image.scratch_bytes.size()) - 1;
  };
  std::vector<int> first_buffers(body.buffers.size() + image.scratch_bytes.size());
  std::iota(first_buffers.begin(), first_buffers.end(), 0);
  std::vector<int> second_buffers;
  Assumptions own{.narrow_indices = assumptions.narrow_indices, .sizes = assumptions.sizes};
  for (const Body::Store& store : body.stores) {
    if (!store.totals_columns()) continue;
    const Expr bytes = parts * order_axes(body).row_length * byte_size(body.buffers[store.buffer].dtype);
    first_buffers[store.buffer] = add_scratch(bytes);
    second_buffers.insert(second_buffers.end(), {first_buffers[store.buffer], store.buffer});
    own.alignments.insert(own.alignments.end(), {body.target->wide_alignment, assumptions.alignments[store.buffer]});
  }
  for (KernelImage::Launch& launch : image.launches) launch.buffers = first_buffers;

  const Bundle combining{{{combining_body(body, parts), 1, own}}};
  KernelImage second = target.compile(combining, target.choose(combining));
  std::ranges::transform(second.scratch_bytes, std::back_inserter(second_buffers), add_scratch);
  for (KernelImage::Launch& launch : second.launches) {
    launch.module += static_cast<int>(image.modules.size());
    launch.buffers = second_buffers;
    image.launches.push_back(std::move(launch));
  }
  std::ranges::move(second.modules, std::back_inserter(image.modules));
  image.source += second.source;
  return image;
}

}  // namespace fusile
