#include "export.h"

#include "backend/cpu/target.h"
#include "codegen/all_sizes.h"
#include "compile.h"
#include "graph/rewrite.h"
#include "graph/text/text_form.h"
#include "runtime/archive.h"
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

CompileOptions options_for(const ExportTarget& target, const Interruption& interruption) {
  cpu::CpuInfo processor =
      target.instruction_set.empty() ? cpu::host_cpu() : cpu::cpu_with(cpu::instruction_set(target.instruction_set));
  if (target.cores > 0) processor.cores = target.cores;
  const auto targets = [saving =
                            std::make_shared<SavingTarget>(cpu::make_target(std::move(processor)))](Device device) {
    require(device == kHost, "Fusile exports only programs for the CPU, but this one uses ", device);
    return saving;
  };
  return {targets, interruption, Matmul::Generated};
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

FrozenGraph freeze_for(const ExportTarget& target, Graph graph, const Interruption& interruption) {
  const DefaultFloatingPoint mode;
  const CompileOptions options = options_for(target, interruption);
  FrozenGraph frozen;
  with_large_stack([&] {
    FusionPolicy cost_model;
    avoid_libraries(recognise_attention(graph, options.matmul, options.targets, cost_model));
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
  with_large_stack([&] { read = read_graph(graph, "graph"); });
  require(std::ranges::none_of(read.nodes, &Node::is<op::Call>), "its graph calls a library");
  return kernels_of(compile(std::move(read), options_for(target, interruption)), interruption);
}

model::Kernels compile_exported(std::string_view graph, const std::string& target) {
  return compile_for({target}, graph, [] {});
}

}  // namespace fusile
