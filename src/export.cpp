#include "export.h"

#include "backend/cpu/target.h"
#include "backend/gpu/nvidia/architectures.h"
#include "backend/gpu/nvidia/nvrtc.h"
#include "backend/gpu/target.h"
#include "codegen/all_sizes.h"
#include "compile.h"
#include "graph/rewrite.h"
#include "graph/text/text_form.h"
#include "passes/leave_to_blas.h"
#include "runtime/archive.h"
#include "runtime/cpu/instruction_sets.h"
#include "support/error.h"
#include "support/floating_point.h"

namespace fusile {
namespace {

/// A kernel that is only ever saved, since it may be for another processor.
class UnloadedKernel final : public Kernel {
 public:
  using Kernel::Kernel;
  void run(std::span<void* const> /*buffers*/, std::span<const int64_t> /*sizes*/,
           Launcher& /*launcher*/) const override {
    FUSILE_FAIL("a kernel for export was run");
  }
};

class SavingTarget final : public Target {
 public:
  explicit SavingTarget(std::shared_ptr<const Target> inner) : Target(inner->info()), inner_(std::move(inner)) {}

  Schedule choose(const Bundle& kernel) const override { return inner_->choose(kernel); }
  std::vector<Schedule> neighbours(const Bundle& kernel, const Schedule& schedule) const override {
    return inner_->neighbours(kernel, schedule);
  }
  KernelImage compile(const Bundle& kernel, const Schedule& schedule) const override {
    return inner_->compile(kernel, schedule);
  }
  std::unique_ptr<Kernel> load(KernelImage image) const override {
    return std::make_unique<UnloadedKernel>(std::move(image));
  }

 private:
  std::shared_ptr<const Target> inner_;
};

std::string name_of(const gpu::GpuInfo& gpu) { return text("sm_", gpu.architecture); }

/// The device's own description comes first.
std::vector<gpu::GpuInfo> known_gpus(Device device) {
  std::vector gpus{dynamic_cast<const gpu::GpuTarget&>(*native_target(device)).gpu()};
  const int own = gpus[0].architecture;
  std::ranges::copy_if(gpu::typical_gpus(), std::back_inserter(gpus),
                       [&](const gpu::GpuInfo& each) { return each.architecture != own; });
  return gpus;
}

std::shared_ptr<const Target> back_end_for(const ExportTarget& target) {
  if (target.device == kHost) {
    cpu::CpuInfo processor = target.name.empty() ? cpu::host_cpu() : cpu::cpu_with(cpu::instruction_set(target.name));
    if (target.cores > 0) processor.cores = target.cores;
    return cpu::make_target(std::move(processor));
  }
  const std::vector<gpu::GpuInfo> gpus = known_gpus(target.device);
  const auto found = std::ranges::find(gpus, target.name, name_of);
  require(found != gpus.end(), "Fusile knows no GPU of the architecture ", target.name);
  gpu::GpuInfo gpu = *found;
  if (target.cores > 0) gpu.multiprocessors = target.cores;
  gpu.makes_tensor_maps = gpu::compiles_tensor_maps(gpu.architecture);
  const auto compiler = [=](const std::string& source) { return gpu::compile_module(source, gpu.architecture); };
  return std::make_shared<gpu::GpuTarget>(gpu, compiler, gpu::Loader());
}

/// On a GPU, products have cuBLAS to fall back on, and are chosen as under `torch.compile`.
CompileOptions options_for(const ExportTarget& target, const Interruption& interruption) {
  const auto targets = [saving = std::make_shared<SavingTarget>(back_end_for(target))](Device) { return saving; };
  return {targets, interruption, target.device == kHost ? Matmul::Generated : Matmul::Auto};
}

/// A call that gives a tensor of another device is never hoisted, where it would run, but is left to be refused.
void pin_calls_off(Device device, Graph& graph) {
  for (const Node& node : graph.nodes) {
    if (!node.is<op::Result>() || node.dtype == DType::Opaque || node.device == device) continue;
    Node& call = graph.nodes[node.operands[0]];
    if (call.is<op::Call>() && call.regions.empty()) std::get<op::Call>(call.op).has_effects = true;
  }
}

/// The caller's inputs may lie anywhere. The others are in the file or in the runtime's own memory.
std::string saved(const CompiledProgram& program, const Interruption& interruption) {
  std::set<int> unaligned;
  for (const Node& node : program.graph->nodes) {
    if (const auto* input = node.as<op::Input>(); input != nullptr && !input->is_invariant)
      unaligned.insert(input->position);
  }
  compile_for_all_sizes(program, unaligned, interruption);
  return write_program(program);
}

model::Kernels kernels_of(const CompiledProgram& program, const Interruption& interruption) {
  if (!program.hoisted) return {saved(program, interruption)};
  return {saved(program, interruption), write_program(*program.hoisted->program), program.hoisted->operands,
          program.hoisted->first_result};
}

}  // namespace

Graph moved_to(Graph graph, Device device) {
  for (Node& node : graph.nodes) {
    node.device = device;
    for (auto& region : node.regions) region = std::make_shared<const Graph>(moved_to(*region, device));
  }
  return graph;
}

std::vector<std::pair<std::string, bool>> export_targets(Device device) {
  std::vector<std::pair<std::string, bool>> targets;
  if (device == kHost) {
    for (const cpu::InstructionSet& set : cpu::kInstructionSets) targets.emplace_back(set.name, runs_here(set));
  } else {
    for (const gpu::GpuInfo& gpu : known_gpus(device)) targets.emplace_back(name_of(gpu), targets.empty());
  }
  return targets;
}

FrozenGraph freeze_for(const ExportTarget& target, Graph graph, const Interruption& interruption) {
  const DefaultFloatingPoint mode;
  const CompileOptions options = options_for(target, interruption);
  FrozenGraph frozen;
  with_large_stack([&] {
    FusionPolicy cost_model;
    pin_calls_off(target.device, graph);
    graph = moved_to(std::move(graph), target.device);
    avoid_libraries(recognise_attention(graph, Matmul::Generated, options.targets, cost_model));
    if (target.device != kHost) leave_to_blas(graph);
    frozen.hoisted = optimise(graph, cost_model, options);
    frozen.graph = without_dead_nodes(graph);
  });
  for (Node& node : frozen.graph.nodes) {
    auto* input = std::get_if<op::Input>(&node.op);
    if (input != nullptr && frozen.hoisted && input->position >= frozen.hoisted->first_result)
      input->is_invariant = true;
  }
  return frozen;
}

model::Kernels compile_frozen(const ExportTarget& target, Graph graph, const Interruption& interruption) {
  const auto planner = [](Graph optimised, const CompileOptions& options) {
    FusionPolicy cost_model;
    return plan_optimised(optimised, cost_model, options);
  };
  return kernels_of(compile(std::move(graph), options_for(target, interruption), planner), interruption);
}

model::Kernels compile_for(const ExportTarget& target, std::string_view graph, const Interruption& interruption) {
  Graph read;
  with_large_stack([&] {
    read = moved_to(read_graph(graph, "graph"), target.device);
    if (target.device != kHost) leave_to_blas(read);
  });
  require(std::ranges::none_of(read.nodes, &Node::is<op::Call>), "its graph calls a library");
  return kernels_of(compile(std::move(read), options_for(target, interruption)), interruption);
}

model::Kernels compile_exported(std::string_view graph, const std::string& target, Device device) {
  return compile_for({target, 0, device}, graph, [] {});
}

}  // namespace fusile
