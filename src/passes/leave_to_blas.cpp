#include "passes/leave_to_blas.h"

#include "graph/dot.h"
#include "graph/rewrite.h"
#include "runtime/gpu/blas.h"

namespace fusile {
namespace {

class BlasDots final : public DotLibrary {
 public:
  /// Tensor cores load 16 bytes at a time.
  Habits habits(const Graph& /*graph*/, const Node& dot) const override {
    return {.row_alignment = is_half(dot.dtype) ? 8 : 1};
  }
  op::Call call(const Graph& /*graph*/, const Node& dot) const override {
    const op::Dot& how = *dot.as<op::Dot>();
    const gpu::BlasProduct::Form form{dot.device, how.alpha, how.beta, how.allows_tf32};
    return {.name = "cublas",
            .callee = std::make_shared<gpu::BlasProduct>(form),
            .fills_result = true,
            .only_queues_work = true};
  }
  std::optional<op::Call> packing(const Graph& /*graph*/, const Node& /*dot*/) const override { return {}; }
};

/// Those that the value has if nothing asks for others. A view may have none.
std::optional<Shape> likely_strides(const Graph& graph, ValueId value) {
  const Node& node = graph[value];
  if (const auto* input = node.as<op::Input>()) return input->strides;
  const auto* view = node.as<op::View>();
  if (view == nullptr) return node.eager_strides.value_or(contiguous_strides(node.sizes));
  const Expr address = dot(view->map, likely_strides(graph, node.operands[0]).value());
  const std::optional<Strided> layout = as_strided(address, index_variables(Role::Dim, node.sizes));
  return layout ? std::optional(layout->strides) : std::nullopt;
}

bool is_readable_by_blas(const Shape& sizes, const Shape& strides) {
  const auto runs_along = [&](int inner, int outer) {
    return (sizes.end()[inner] == 1 || strides.end()[inner] == 1) &&
           (sizes.end()[outer] == 1 || known_at_most(sizes.end()[inner], strides.end()[outer]));
  };
  return (runs_along(-1, -2) || runs_along(-2, -1)) && known_at_most(0, strides[0]);
}

/// A factor is read as it lies if it can be, and is otherwise copied.
Shape strides_of_factor(const Graph& graph, ValueId factor) {
  const Node& node = graph[factor];
  for (const std::optional<Shape>& strides : {likely_strides(graph, factor), node.eager_strides}) {
    if (strides && is_readable_by_blas(node.sizes, *strides)) return *strides;
  }
  return contiguous_strides(node.sizes);
}

}  // namespace

Graph& leave_to_blas(Graph& graph) {
  const auto library = std::make_shared<const BlasDots>();
  return graph = Rewriter::run(graph, [&](Rewriter& out, ValueId /*value*/, Node& node) -> std::optional<ValueId> {
           auto* dot = std::get_if<op::Dot>(&node.op);
           if (dot == nullptr || dot->fallback || dot->window || !is_float(node.dtype) || node.sizes.size() > 3)
             return {};
           std::vector<Shape> strides{strides_of_factor(out.graph(), node.operands[0]),
                                      strides_of_factor(out.graph(), node.operands[1])};
           if (dot->beta == 0) node.operands.resize(2);
           if (node.operands.size() > 2) {
             ValueId& addend = node.operands[2];
             const bool is_bias = dot->beta == 1 && node.sizes.size() == 2 && out[addend].sizes == Shape{node.sizes[1]};
             if (!is_bias) addend = out.broadcast(addend, node.sizes);
             strides.push_back(contiguous_strides(out[addend].sizes));
           }
           dot->fallback = {library, std::move(strides), contiguous_strides(node.sizes)};
           return {};
         });
}

bool falls_back_to_blas(const op::Dot& dot) {
  return dot.fallback && dynamic_cast<const BlasDots*>(dot.fallback->library.get()) != nullptr;
}

}  // namespace fusile
