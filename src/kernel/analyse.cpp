#include <algorithm>
#include <map>

#include "kernel/body.h"
#include "kernel/domain.h"
#include "kernel/tracer.h"

namespace fusile {
namespace {

AxisSet axes_in(const Expr& expr) {
  AxisSet result = 0;
  for (const Expr& variable : variables(expr)) {
    if (variable.role() == Role::Axis) result |= AxisSet{1} << variable.id();
  }
  return result;
}

/// Fills in what each term varies along, and how many reductions it waits for.
void find_depths(Body& body) {
  const AxisSet all = body.axes.empty() ? 0 : ~AxisSet{0} >> (64 - body.axes.size());
  for (Term& term : body.terms) {
    const auto inherit = [&](TermId used) {
      term.axes |= body.terms[used].axes;
      term.stage = std::max(term.stage, body.terms[used].stage);
    };
    std::ranges::for_each(term.operands, inherit);
    if (term.guard != kNoTerm) inherit(term.guard);
    if (const Expr* expr = expr_of(term)) term.axes |= axes_in(*expr);
    if (term.as<term::Reduce>() != nullptr) {
      term.axes = all & ~body.reduced_axes();
      ++term.stage;
    }
  }
}

void describe_buffers(const Group& group, Body& body) {
  for (const Node& node : group.graph.nodes) {
    body.index_bounds.push_back(element_count(node.sizes));
    if (const auto* input = node.as<op::Input>()) {
      body.buffers.resize(std::max<size_t>(body.buffers.size(), input->position + 1));
      body.buffers[input->position] = {node.dtype, span_of(node.sizes, input->strides)};
    }
  }
  for (const Group::Output& output : group.outputs) {
    const Node& node = group.graph[output.value];
    body.buffers.push_back({node.dtype, span_of(node.sizes, output.strides), true, !output.overlaps.empty()});
    for (const auto& overlap : output.overlaps) body.buffers[overlap.input].shares_memory = true;
  }
  for (const Body::Buffer& buffer : body.buffers) body.index_bounds.push_back(buffer.span);
  for (const Expr& size : group.sizes) body.index_bounds.push_back(max(size, -size));
  std::ranges::sort(body.index_bounds, {}, &Expr::hash);
  body.index_bounds.erase(std::ranges::unique(body.index_bounds).begin(), body.index_bounds.end());
}

/// Whether some point may read an element that another point writes.
bool races(const Body& body, const Body::Store& store, const Group::Output::Overlap& overlap) {
  const bool written_by_one_worker = !body.has_reduction() || (store.axes & body.reduced_axes()) != 0;
  return std::ranges::any_of(body.terms, [&](const Term& term) {
    const auto* load = term.as<term::Load>();
    if (load == nullptr || load->buffer != overlap.input) return false;
    const Expr read = load->offset + overlap.distance;
    if (read.range().max < store.offset.range().min || store.offset.range().max < read.range().min) return false;
    return read != store.offset || !written_by_one_worker;
  });
}

}  // namespace

std::variant<Body, Refusal> analyse(const Group& group) {
  const Graph& graph = group.graph;
  auto found = find_domain(group);
  if (auto* refusal = std::get_if<Refusal>(&found)) return std::move(*refusal);
  const Domain& domain = std::get<Domain>(found);

  Body body{.device = graph[group.outputs[0].value].device, .axes = domain.axes, .sizes = group.sizes};
  describe_buffers(group, body);
  const int first_output = static_cast<int>(body.buffers.size() - group.outputs.size());

  Tracer tracer(graph);
  std::map<ValueId, Expr> own_positions;
  for (const Domain::Anchor& anchor : domain.anchors) {
    if (anchor.output < 0) {
      tracer.reduce(anchor.value, anchor.index);
      Shape own = anchor.index;
      for (const int dim : graph[anchor.value].as<op::Reduce>()->dims) own[dim] = 0;
      own_positions[anchor.value] = flatten_index(own, graph[anchor.value].sizes);
      continue;
    }
    Body::Store store{first_output + anchor.output, dot(anchor.index, group.outputs[anchor.output].strides),
                      tracer.trace(anchor.value, anchor.index), 0};
    for (const Expr& entry : anchor.index) store.axes |= axes_in(entry);
    body.stores.push_back(store);
  }
  for (const auto& [source, position] : tracer.reads()) {
    if (graph[source].is<op::Reduce>() && position != own_positions.at(source)) {
      return Refusal{"one reads a reduction's result for another row"};
    }
  }
  body.terms = std::move(tracer).finish();
  find_depths(body);

  for (size_t output = 0; output < group.outputs.size(); ++output) {
    for (const auto& overlap : group.outputs[output].overlaps) {
      if (races(body, body.stores[output], overlap)) return Refusal{"one overwrites what the other has yet to read"};
    }
  }
  return body;
}

}  // namespace fusile
