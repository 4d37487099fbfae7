#include <algorithm>
#include <map>

#include "graph/prologues.h"
#include "kernel/body/axes.h"
#include "kernel/body/body.h"
#include "kernel/body/concat_splits.h"
#include "kernel/body/domain.h"
#include "kernel/body/scalarize.h"
#include "kernel/patterns/column_totals.h"

namespace fusile {
namespace {

/// Attention never numbers its scores, so of what stands for each of those only the dimensions that meet count.
Shape bounds_beside_attention(const Node& node) {
  const bool has_each_score = node.is<op::Updates>() || (node.is<op::Attention>() &&
                                                         node.as<op::Attention>()->kind == op::Attention::Kind::Scores);
  if (!node.is<op::View>() && !node.is<op::Apply>() && !node.is<op::Iota>() && !has_each_score)
    return {element_count(node.sizes)};
  Shape bounds = node.sizes;
  for (const Expr& entry : node.is<op::View>() ? node.as<op::View>()->map : Shape()) {
    Expr points = 1;
    for (const Expr& variable : variables(entry))
      points = points * (variable.role() == Role::Dim ? variable.extent() : 1);
    bounds.push_back(points);
  }
  return bounds;
}

/// A GPU's tiled product numbers its results and its depth, and never all the points of its domain.
Shape bounds_of(const Graph& group, const Node& node) {
  for (const Node& sum : group.nodes) {
    if (sum.device == kHost || !is_blocked_sum(sum) || group[sum.operands[0]].sizes != node.sizes) continue;
    Shape depth;
    for (const int dim : sum.as<op::Reduce>()->dims) depth.push_back(node.sizes[dim]);
    return {element_count(sum.sizes), element_count(depth)};
  }
  return {element_count(node.sizes)};
}

void describe_buffers(const Group& group, Body& body) {
  const bool attends = std::ranges::any_of(group.graph.nodes, &Node::is<op::Attention>);
  for (const Node& node : group.graph.nodes) {
    // Blocks and tasks are numbered by queries.
    if (node.is<op::Attention>())
      body.index_bounds.push_back(element_count(Shape(node.sizes.begin(), node.sizes.end() - 1)));
    std::ranges::copy(attends ? bounds_beside_attention(node) : bounds_of(group.graph, node),
                      std::back_inserter(body.index_bounds));
    if (const auto* input = node.as<op::Input>()) {
      body.buffers.resize(std::max<size_t>(body.buffers.size(), input->position + 1));
      body.buffers[input->position] = {node.dtype, span_of(node.sizes, input->strides)};
    }
  }
  for (const Group::Output& output : group.outputs) {
    const Node& node = group.graph[output.value];
    const Shape& sizes = node.is<op::Updates>() ? node.as<op::Updates>()->target_sizes : node.sizes;
    body.buffers.push_back({node.dtype, span_of(sizes, output.strides), true, !output.overlaps.empty()});
    for (const auto& overlap : output.overlaps) body.buffers[overlap.input].shares_memory = true;
  }
  for (const Body::Buffer& buffer : body.buffers) body.index_bounds.push_back(buffer.span);
  for (const Expr& size : group.sizes) body.index_bounds.push_back(max(size, -size));
  std::ranges::sort(body.index_bounds, {}, &Expr::hash);
  body.index_bounds.erase(std::unique(body.index_bounds.begin(), body.index_bounds.end()), body.index_bounds.end());
}

/// Whether some point may read an element that another point writes.
bool races(const Body& body, const Body::Store& store, const Group::Output::Overlap& overlap) {
  const bool written_by_one_worker = !body.has_reduction() || (store.axes & body.reduced_axes()) != 0;
  return std::ranges::any_of(body.terms, [&](const Term& term) {
    const auto* load = term.as<term::Load>();
    if (load == nullptr || load->buffer != overlap.input) return false;
    const Expr read = load->offset + overlap.distance;
    if (read.range().max < store.offset.range().min || store.offset.range().max < read.range().min) return false;
    return read != store.offset || !written_by_one_worker || store.scatters;
  });
}

/// A scan, a scatter or attention brings a loop order of its own, so it shares a kernel with no reduction, and only
/// attention with its own kind.
bool has_rival_orders(const Group& group) {
  const std::vector<Node>& nodes = group.graph.nodes;
  const auto is_ordered = [](const Node& node) { return node.is<op::Scan>() || node.is<op::Attention>(); };
  const auto accumulations = std::ranges::count_if(nodes, accumulates);
  if (const auto updates = std::ranges::find_if(nodes, &Node::is<op::Updates>); updates != nodes.end())
    return group.outputs.size() > 1 || accumulations > (is_unstored_scores(group.graph, updates->operands[0]) ? 1 : 0);
  return accumulations > std::max<ptrdiff_t>(std::ranges::count_if(nodes, &Node::is<op::Attention>), 1) &&
         std::ranges::any_of(nodes, is_ordered);
}

Body::Store scalarize_store(const Group& group, const Domain::Anchor& anchor, int buffer, Scalarizer& scalarizer) {
  const Node& node = group.graph[anchor.value];
  const auto* updates = node.as<op::Updates>();
  const auto [index, value] = updates != nullptr
                                  ? scalarizer.update(node, anchor.index)
                                  : std::pair(anchor.index, scalarizer.scalarize(anchor.value, anchor.index));
  Body::Store store{buffer, dot(index, group.outputs[anchor.output].strides), value, 0, updates != nullptr};
  if (updates != nullptr) store.combine = updates->combine;
  for (const Expr& entry : anchor.index) store.axes |= axes_in(entry);
  return store;
}

/// A scan runs along what the domain took for reduced axes. A scatter's points can meet along the axes that its
/// address does not name.
std::optional<Refusal> find_ordered_axes(Body& body) {
  if (body.nested_axes() != 0) return {};
  const AxisSet scanned = body.scan() != kNoTerm ? body.reduced_axes() : 0;
  if (std::ranges::any_of(body.stores, [&](const Body::Store& store) { return (store.axes & scanned) != scanned; })) {
    return Refusal{"their sizes do not line up"};
  }
  const AxisSet ordered = body.scatters() ? ~axes_in(body.stores[0].offset) : scanned;
  for (size_t axis = 0; axis < body.axes.size(); ++axis) {
    if ((ordered >> axis & 1) != 0) body.axes[axis] = {.extent = body.axes[axis].extent, .ordered = true};
  }
  return {};
}

std::variant<Body, Refusal> scalarize_body(const Group& group, const Domain& domain) {
  const Graph& graph = group.graph;
  Body body{.device = graph[group.outputs[0].value].device, .axes = domain.axes, .sizes = group.sizes};
  describe_buffers(group, body);
  const int first_output = static_cast<int>(body.buffers.size() - group.outputs.size());

  Scalarizer scalarizer(graph);
  std::map<ValueId, Expr> own_positions;
  for (const Domain::Anchor& anchor : domain.anchors) {
    if (anchor.output >= 0) {
      body.stores.push_back(scalarize_store(group, anchor, first_output + anchor.output, scalarizer));
    } else {
      scalarizer.accumulate(anchor.value, anchor.index);
      own_positions[anchor.value] = own_position(graph[anchor.value], anchor.index);
    }
  }
  for (const auto& [source, position] : scalarizer.reads()) {
    if (accumulates(graph[source]) && position != own_positions.at(source)) {
      return Refusal{"one reads a reduction's result for another row"};
    }
  }
  body.terms = std::move(scalarizer).finish();
  if (auto refusal = find_ordered_axes(body)) return std::move(*refusal);
  find_depths(body);

  return body;
}

/// The body for some parts of equal length. Its axis runs over one part, and each point stores for all of them.
Body scalarize_parts(const Group& group, const Domain& domain, const ConcatSplits& splits, size_t first, size_t count) {
  Domain parts;
  Shape positions;
  for (int axis = 0; axis < domain.axes.size(); ++axis) {
    const Expr extent = axis == splits.axis ? splits.length(first) : domain.axes[axis].extent;
    positions.push_back(Expr::variable(Role::Axis, static_cast<int>(parts.axes.size()), extent));
    if (extent != 1) parts.axes.push_back({extent});
  }
  const Expr within_part = positions[splits.axis];
  for (size_t part = first; part < first + count; ++part) {
    positions[splits.axis] = splits.edges[part] + within_part;
    for (Domain::Anchor anchor : domain.anchors) {
      for (Expr& entry : anchor.index) entry = substitute(entry, Role::Axis, positions);
      parts.anchors.push_back(std::move(anchor));
    }
  }
  return std::get<Body>(scalarize_body(group, parts));
}

std::variant<Body, Refusal> analyse_as_it_is(const Group& group) {
  if (has_rival_orders(group)) return Refusal{"a scan, a scatter or attention needs loops of its own"};
  auto found = find_domain(group);
  if (auto* refusal = std::get_if<Refusal>(&found)) return std::move(*refusal);
  const Domain& domain = std::get<Domain>(found);
  auto scalarized = scalarize_body(group, domain);
  if (std::holds_alternative<Refusal>(scalarized)) return scalarized;
  const Body& body = std::get<Body>(scalarized);

  for (size_t output = 0; output < group.outputs.size(); ++output) {
    for (const auto& overlap : group.outputs[output].overlaps) {
      if (races(body, body.stores[output], overlap)) return Refusal{"one overwrites what the other has yet to read"};
    }
  }
  if (!body.is_pointwise()) return scalarized;
  const std::optional<ConcatSplits> splits = find_concat_splits(body);
  return regroup_axes(splits && splits->are_even() ? scalarize_parts(group, domain, *splits, 0, splits->part_count())
                                                   : body);
}

std::variant<Body, Refusal> analyse_with_column_totals(const Group& group) {
  auto plain = analyse_as_it_is(group);
  if (std::holds_alternative<Body>(plain) || has_rival_orders(group) ||
      std::ranges::any_of(group.graph.nodes, &Node::is<op::Attention>))
    return plain;
  for (const ColumnView& view : column_views(group)) {
    auto analysed = analyse_as_it_is(view.group);
    if (auto* body = std::get_if<Body>(&analysed); body != nullptr && mark_column_totals(view, *body)) return analysed;
  }
  return plain;
}

}  // namespace

std::variant<Body, Refusal> analyse(const Group& group, const std::shared_ptr<const TargetInfo>& target) {
  auto analysed = analyse_with_column_totals(group);
  if (auto* body = std::get_if<Body>(&analysed)) body->target = target;
  return analysed;
}

std::vector<Body> analyse_parts(const Group& group, const std::shared_ptr<const TargetInfo>& target) {
  const Domain domain = std::get<Domain>(find_domain(group));
  const std::optional<ConcatSplits> splits = find_concat_splits(std::get<Body>(scalarize_body(group, domain)));
  if (!splits || splits->are_even()) return {};
  std::vector<Body> bodies;
  for (size_t part = 0; part < splits->part_count(); ++part)
    bodies.emplace_back(scalarize_parts(group, domain, *splits, part, 1)).target = target;
  return bodies;
}

}  // namespace fusile
