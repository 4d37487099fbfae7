#include <algorithm>

#include "graph/dot.h"
#include "graph/gemv.h"
#include "graph/prologues.h"
#include "graph/rewrite.h"
#include "passes/depthwise.h"
#include "passes/passes.h"
#include "passes/product_cost.h"
#include "support/hash.h"
#include "support/text.h"

namespace fusile {
namespace {

/// Adding up the lanes of one result of a GEMV takes as long as so much of its depth.
constexpr int64_t kDepthOfFinalSum = 128;
constexpr int64_t kCostOfGathering = 4;
constexpr int64_t kMinSide = 8;
constexpr int64_t kResultsOfTask = 512;
constexpr int64_t kShortDepth = 1024;

/// Why no blocked schedule serves the node, if none does.
std::optional<std::string> obstacle_to_blocking(const Graph& graph, const Node& node, const TargetInfo& target) {
  if (is_windowed_sum(graph, node, target))
    return has_small_window(graph, node) ? std::nullopt : std::optional("no stencil takes such filters on this device");
  if (!target.has_gemm_schedule(node.dtype) || (is_convolution(node) && !is_float(node.dtype)))
    return text("Fusile generates no large product of ", node.dtype, " on this device");
  if (is_convolution(node) && node.as<op::Dot>()->window->output_padding)
    return "Fusile generates no transposed convolution";
  if (is_factory(graph[node.operands[0]]) || is_factory(graph[node.operands[1]])) return "an operand is a constant";
  return {};
}

/// Whether the value is read through indices or through a view that has no strides, as after `roll`.
bool is_gathered(const Graph& graph, ValueId value) {
  const Node& base = graph[base_of(graph, value)];
  const auto* view = graph[value].as<op::View>();
  const Shape index = index_variables(Role::Dim, graph[value].sizes);
  return base.is<op::Gather>() || (view != nullptr && !as_strided(flatten_index(view->map, base.sizes), index));
}

/// For a node of a GEMV's shape: whether it has so many rows that arithmetic takes the time, and no weight to expand.
bool is_better_blocked(const Graph& graph, const Node& node, const TargetInfo& target) {
  const int side = activations_of(graph, node).value();
  const auto limit = target.max_gemv_rows.find(node.dtype);
  const int64_t cost_of_row = (is_gathered(graph, node.operands[1 - side]) ? kCostOfGathering : 1) +
                              kDepthOfFinalSum / depth_of(graph, node).hint();
  return limit != target.max_gemv_rows.end() && cost_of_row * node.sizes.end()[side - 2].hint() > limit->second &&
         !is_expanded(graph, node.operands[1 - side]);
}

bool suits_gemv(const Graph& graph, const Node& node, const TargetInfo& target) {
  if (!activations_of(graph, node) || is_trivial_product(graph, node, target)) return false;
  return !target.has_fastest_schedule(node.dtype) || !is_better_blocked(graph, node, target);
}

/// Whether the blocked schedule is at least as fast as a library: the product must fill its tiles, and the library must
/// have no better instruction.
bool suits_blocking(const Graph& graph, const Node& node, const TargetInfo& target) {
  if (is_depthwise(graph, node)) return true;
  if (!target.has_gemm_schedule(node.dtype)) return false;
  if (!target.has_fastest_schedule(node.dtype)) return false;
  const int64_t width = is_convolution(node) ? floor_div(node.sizes[1], node.as<op::Dot>()->window->groups).hint()
                                             : node.sizes.back().hint();
  const int64_t height = is_convolution(node)
                             ? element_count(node.sizes).hint() / std::max<int64_t>(node.sizes[1].hint(), 1)
                             : node.sizes.end()[-2].hint();
  const bool fills_tiles =
      std::min(width, height) >= kMinSide && (is_convolution(node) ? width : std::max(width, height)) >= 2 * kMinSide;
  // No task shares its sums, whereas a library also splits a long depth among its threads.
  const bool fills_cores =
      element_count(node.sizes).hint() >= kResultsOfTask * target.cores || depth_of(graph, node).hint() <= kShortDepth;
  return (fills_tiles && fills_cores) || (habits_of(graph, node).is_slow && !is_convolution(node));
}

/// It names the choice in users' tuning files.
FusionPolicy::Identity identify(const Graph& graph, const Node& node) {
  const std::string name = node.as<op::Dot>()->fallback.value().library->call(graph, node).name;
  std::vector<ValueId> operands = node.operands;
  if (operands.size() > 2) std::rotate(operands.begin(), operands.end() - 1, operands.end());
  std::string subject = name;
  for (const ValueId operand : operands) {
    if (graph[operand].sizes.size() >= 2) subject += text(" [", join(hinted(graph[operand].sizes)), ']');
  }
  return {fingerprint(text(subject, "opaque[] call ", name)), subject};
}

/// Why the node is left to its library, unless it is to be generated.
std::optional<std::string> reason_to_call(const Graph& graph, ValueId value, Matmul wish, const TargetInfo& target,
                                          const EpilogueFinder& epilogues, FusionPolicy& policy) {
  const Node& node = graph[value];
  if (wish == Matmul::Library) return "the option matmul asks for that";
  if (node.as<op::Dot>()->alpha == 0 || depth_of(graph, node) == 0) return "it multiplies nothing";
  if (!has_finite_scale(node)) return "its scale is not finite, so it matters which terms are scaled";
  const Expr work = element_count(node.sizes) * depth_of(graph, node);
  if (is_trivial_product(graph, node, target)) return {};
  const bool is_gemv = suits_gemv(graph, node, target);
  if (std::optional<std::string> obstacle = obstacle_to_blocking(graph, node, target); obstacle && !is_gemv)
    return obstacle;
  if (wish == Matmul::Generated) return {};
  if (work.hint() < kMinMultiplyAdds) return "it is too small to be worth compiling";
  const double seconds = static_cast<double>(work.hint()) / target.multiply_adds_per_second(node.dtype);
  const bool spares_enough = !is_gemv && is_faster_with_epilogue(graph, value, epilogues, target);
  const bool is_faster =
      spares_enough || suits_blocking(graph, node, target) || (is_gemv && !is_better_blocked(graph, node, target));
  if (policy.should_fuse(FusionPolicy::Kind::Dot, is_faster, seconds, [&] { return identify(graph, node); })) return {};
  return "the library is about as fast here; matmul='generated' overrules that, and tuning measures it";
}

/// Whether the Call's region is to be generated in its place.
bool is_worth_inlining(const Node& call, Matmul wish, const Targets& targets, FusionPolicy& policy) {
  if (!call.is<op::Call>() || call.regions.empty() || call.as<op::Call>()->attends || wish == Matmul::Library)
    return false;
  const Graph& region = *call.regions[0];
  const Node& dot = *std::ranges::find_if(region.nodes, &Node::is<op::Dot>);
  const TargetInfo target = targets(dot.device)->info();
  const bool has_few_rows = activations_of(region, dot) == 0;
  if (!has_few_rows && obstacle_to_blocking(region, dot, target)) return false;
  const bool is_faster = has_few_rows ? call.as<op::Call>()->prefers_region : suits_blocking(region, dot, target);
  const Shape sizes{dot.sizes[0], dot.sizes[1], depth_of(region, dot)};
  const double seconds = static_cast<double>(element_count(sizes).hint()) / target.additions_per_second;
  const std::string subject = text(call.as<op::Call>()->name, " [", join(hinted(sizes)), ']');
  return wish == Matmul::Generated || policy.should_fuse(FusionPolicy::Kind::Dot, is_faster, seconds, [&] {
    return FusionPolicy::Identity{fingerprint(subject), subject};
  });
}

void inline_quantised_products(Graph& graph, Matmul wish, const Targets& targets, FusionPolicy& policy) {
  if (std::ranges::all_of(graph.nodes, [](const Node& node) { return !node.is<op::Call>() || node.regions.empty(); }))
    return;
  graph = Rewriter::run(graph, [&](Rewriter& out, ValueId value, Node& node) -> std::optional<ValueId> {
    if (node.is<op::Call>()) node.regions.clear();
    if (!node.is<op::Result>()) return {};
    const Node& call = graph[graph[value].operands[0]];
    return is_worth_inlining(call, wish, targets, policy) ? std::optional(out.inline_region(*call.regions[0], call)[0])
                                                          : std::nullopt;
  });
}

}  // namespace

TargetInfo target_of(const Node& node, const Targets& targets) {
  TargetInfo target = targets(node.device)->info();
  if (node.is<op::Dot>() && node.as<op::Dot>()->allows_tf32)
    std::ranges::copy(target.tf32_instructions, std::back_inserter(target.matrix_instructions));
  return target;
}

bool is_trivial_product(const Graph& graph, const Node& node, const TargetInfo& target) {
  if (is_convolution(node) || target.max_plain_multiply_adds == 0) return false;
  const Expr depth = depth_of(graph, node);
  return depth == 1 || known_at_most(element_count(node.sizes) * depth, target.max_plain_multiply_adds);
}

bool becomes_gemv(const Graph& graph, const Node& node, const Targets& targets) {
  return node.is<op::Dot>() && !node.as<op::Dot>()->fallback && suits_gemv(graph, node, targets(node.device)->info());
}

Graph& select_implementations(Graph& graph, Matmul wish, const Targets& targets, FusionPolicy& policy) {
  inline_quantised_products(graph, wish, targets, policy);
  const std::vector<int> uses = count_uses(graph);
  const EpilogueFinder epilogues(graph);
  for (ValueId value = 0; value < graph.size(); ++value) {
    auto* dot = std::get_if<op::Dot>(&graph.nodes[value].op);
    if (dot == nullptr || !dot->fallback || uses[value] == 0) continue;
    const TargetInfo target = target_of(graph[value], targets);
    if (std::optional<std::string> reason = reason_to_call(graph, value, wish, target, epilogues, policy)) {
      dot->fallback->reason = std::move(*reason);
    } else {
      dot->fallback.reset();
    }
  }
  return graph;
}

}  // namespace fusile
