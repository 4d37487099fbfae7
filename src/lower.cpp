// Every pass, in order. docs/internals/walk-through.md follows one small model through them.

#include "lower.h"

#include "codegen/liveness.h"
#include "fuse/fences.h"
#include "fuse/horizontal.h"
#include "fuse/materialize.h"
#include "fuse/order.h"
#include "fuse/plan/buffer_reuse.h"
#include "fuse/plan/describe.h"
#include "graph/text/text_form.h"
#include "support/dump.h"
#include "support/error.h"

namespace fusile {
namespace {

/// Hands a pass's result on, and dumps it under a name.
struct Dump {
  const CompileOptions& options;

  template <class Result>
  Result operator()(std::string_view name, Result result, const auto& describe) const {
    if (options.dumps) dump(name, [&] { return describe(result); });
    return result;
  }
  void operator()(std::string_view name, Graph& graph) const {
    if (options.dumps) dump(name, [&] { return write_graph(graph); });
  }
  template <class Result>
  Result operator()(std::string_view name, Result result) const {
    return (*this)(name, std::move(result), [](const Result& each) { return to_text(each); });
  }
};

struct Fused {
  BufferAssignment buffers;
  std::vector<bool> roots = {};
  Fusion fusion = {};
  LaunchOrder order = {};
};

/// No kernel crosses one of the `fences`.
Fused fuse(const Graph& graph, BufferAssignment assignment, std::span<const ValueId> fences, FusionPolicy& policy,
           const CompileOptions& options) {
  const Dump after{options};
  Fused fused{std::move(assignment)};
  auto& [buffers, roots, fusion, order] = fused;
  const auto with_roots = [&](const std::vector<bool>& chosen) { return describe(graph, fused.buffers, chosen); };

  roots = after("roots.txt", choose_materialized(graph, buffers, options.targets, policy), with_roots);
  fusion = after("groups.txt", merge_roots(graph, buffers, roots, fences, options.targets, policy));
  order = after("launches.txt", LaunchOrder{fuse_horizontally(fusion, buffers)});
  order = after("order.txt", order_for_memory(std::move(order.launches), fusion, graph, buffers));
  return fused;
}

}  // namespace

std::optional<HoistedGraph> optimise(Graph& graph, FusionPolicy& policy, const CompileOptions& options) {
  const Dump after{options};
  const Targets& targets = options.targets;
  std::optional<HoistedGraph> hoisted;

  after("imported.graph", graph);
  after("merge_seeds.graph", merge_seeds(graph));
  after("fold_batch_norms.graph", fold_batch_norms(graph));
  after("split_table_gradients.graph", split_table_gradients(graph, options.matmul));
  after("recognise_attention.graph", recognise_attention(graph, options.matmul, targets, policy));
  after("chunk_products.graph", chunk_products(graph, options.matmul, targets));
  after("select_implementations.graph", select_implementations(graph, options.matmul, targets, policy));
  after("pad_dots.graph", pad_dots(graph, targets));
  after("pack_filters.graph", pack_filters(graph));
  after("split_biases.graph", split_biases(graph));
  after("channels_last.graph", prefer_channels_last(graph));
  after("pack_weights.graph", pack_weights(graph, targets));
  after("hoist_constants.graph", hoist_constants(graph, targets));
  after("detach_hoisted.graph", detach_hoisted(graph, hoisted));
  return hoisted;
}

Plan plan_optimised(Graph& graph, FusionPolicy& policy, const CompileOptions& options) {
  const Dump after{options};
  const auto with_places = [&](const BufferAssignment& buffers) { return describe(graph, buffers); };

  after("lowered.graph", lower_dots(graph, options.targets));
  Fused best = fuse(graph, after("layouts.txt", assign_buffers(graph), with_places), {}, policy, options);
  const std::vector<ValueId> fences = place_fences(graph, best.buffers, best.fusion, best.order.peak);
  if (!fences.empty()) {
    Fused fenced = fuse(graph, staged_at_fences(graph, best.buffers, fences), fences, policy, options);
    if (is_clearly_lower(fenced.order.peak, best.order.peak)) best = std::move(fenced);
  }
  Plan plan = after("steps.txt", write_plan(graph, best.buffers, best.roots, best.fusion, best.order.launches));

  graph.nodes.resize(best.buffers.first_appended);
  plan.graph = std::make_shared<const Graph>(std::move(graph));
  return plan;
}

Plan make_plan_with(FusionPolicy& policy, Graph graph, const CompileOptions& options) try {
  std::optional<HoistedGraph> hoisted = optimise(graph, policy, options);
  Plan plan = plan_optimised(graph, policy, options);
  plan.hoisted = std::move(hoisted);
  return plan;
} catch (const InternalError& error) {
  throw with_reproduction(error, graph, "compile");
}

Plan make_plan(Graph graph, const CompileOptions& options) {
  FusionPolicy cost_model;
  return make_plan_with(cost_model, std::move(graph), options);
}

CompiledProgram make_program(Plan plan, const CompileOptions& options) {
  const Dump after{options};
  const std::shared_ptr<const Graph> graph = plan.graph;
  std::optional<CompiledProgram> program;
  try {
    plan = after("plan.txt", reuse_dead_buffers(std::move(plan), options.donated));
    ExecutionPlan execution = after("memory.txt", plan_execution(plan));
    program.emplace(compile_kernels(plan, std::move(execution), options.targets, options.interruption));
  } catch (const InternalError& error) {
    throw with_reproduction(error, *graph, "compile");
  }
  if (plan.hoisted) {
    Plan once;
    with_large_stack([&] { once = make_plan(*plan.hoisted->region, options); });
    program->hoisted = {*plan.hoisted, std::make_shared<const CompiledProgram>(make_program(std::move(once), options))};
  }
  return std::move(*program);
}

InternalError with_reproduction(const InternalError& error, const Graph& graph, std::string_view command) try {
  const std::string path = write_temporary(".graph", write_graph(graph)).string();
  return InternalError(text(error.what(), "\nThis reproduces it: fusile ", command, ' ', path));
} catch (const Error& failure) {
  return InternalError(text(error.what(), "\nNo reproduction was saved: ", failure.what()));
}

}  // namespace fusile
