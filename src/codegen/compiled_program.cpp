#include "codegen/compiled_program.h"

#include <algorithm>

#include "codegen/instance.h"
#include "fuse/cost.h"
#include "support/dump.h"
#include "support/text.h"

namespace fusile {
namespace {

/// All but the images.
std::vector<CompiledProgram::Step> describe_steps(const Plan& plan) {
  std::vector<CompiledProgram::Step> report;
  std::vector<std::set<size_t>> writers(plan.storages.size());
  for (const Plan::Step& step : plan.steps) {
    std::vector<std::pair<Place, bool>> uses;  // with whether it is written
    if (const auto* launch = std::get_if<Plan::KernelStep>(&step)) {
      report.push_back({nullptr, launch->ops, launch->origins});
      const std::vector<bool> written = plan.written_by(*launch);
      for (size_t i = 0; i < written.size(); ++i) uses.emplace_back(launch->buffers[i], written[i]);
    } else {
      const auto& [call, operands, results, origin] = std::get<Plan::CallStep>(step);
      report.push_back({.image = nullptr, .ops = {call.name}, .origins = {origin}, .reason = call.reason});
      for (const Place& place : operands) uses.emplace_back(place, false);
      for (const Plan::CallStep::Result& result : results) uses.emplace_back(result.place, true);
    }
    CompiledProgram::Step& described = report.back();
    for (const auto& [place, is_written] : uses) {
      described.device = plan.storages[place.storage].device;
      const int64_t elements =
          std::min(element_count(place.sizes).hint(), span_of(place.sizes, place.layout.strides).hint());
      described.bytes += static_cast<double>(elements) * byte_size(place.dtype);
      if (!is_written) described.follows.insert(writers[place.storage].begin(), writers[place.storage].end());
    }
    for (const auto& [place, is_written] : uses) {
      if (!is_written) continue;
      // Memory may be overwritten by any number of steps, each after the last.
      std::set<size_t>& earlier = writers[place.storage];
      if (plan.storages[place.storage].kind == Storage::Kind::Input ||
          std::ranges::includes(described.follows, earlier))
        earlier.clear();
      earlier.insert(report.size() - 1);
    }
    // A kernel may touch just a part of a tensor, as a gather does.
    if (const auto* launch = std::get_if<Plan::KernelStep>(&step);
        launch != nullptr && plan.kernels[launch->kernel].is_single()) {
      described.bytes = std::min(described.bytes, distinct_bytes(plan.kernels[launch->kernel].body()));
    }
  }
  return report;
}

Variants::Compiler compiler_of(const Bundle& kernel, const std::shared_ptr<const Target>& target,
                               const std::shared_ptr<const Decisions>& decisions) {
  return [=](const Assumptions& assumptions, std::span<const int64_t> example) {
    const Instance instance = instantiate(kernel, target, assumptions, example);
    std::unique_ptr<Kernel> built = instance.build(instance.schedule(instance.changes_in(*decisions)).value());
    dump(text("kernel", target->info().source_suffix), [&] {
      return text(target->info().source_comment, ' ', built->image().schedule, '\n', built->image().source);
    });
    return built;
  };
}

}  // namespace

CompiledProgram compile_kernels(const Plan& plan, ExecutionPlan execution, const Targets& targets,
                                const Interruption& interruption) {
  CompiledProgram program{Program(std::move(execution)), describe_steps(plan), plan.refusals, plan.graph};
  const auto decisions = std::make_shared<const Decisions>(plan.decisions);
  for (const Bundle& kernel : plan.kernels)
    program.kernels.emplace_back(kernel_signature(kernel),
                                 compiler_of(kernel, targets(kernel.body().device), decisions));

  std::vector<std::vector<size_t>> steps_by_kernel(plan.kernels.size());
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    if (const auto* step = std::get_if<Plan::KernelStep>(&plan.steps[i])) steps_by_kernel[step->kernel].push_back(i);
  }
  // One thread takes all the steps of a kernel, in order, so the variants do not depend on timing.
  const auto compile = [&](size_t kernel) {
    const Variants& variants = program.kernels[kernel];
    for (const size_t i : steps_by_kernel[kernel]) {
      const auto& step = std::get<Plan::KernelStep>(plan.steps[i]);
      const std::vector<int64_t> sizes = hinted(step.sizes);
      program.report[i].image =
          &variants.select(expected_assumptions(variants.signature(), step.buffers, sizes), sizes).kernel->image();
    }
  };
  run_in_parallel(plan.kernels.size(), compile, interruption);
  return program;
}

}  // namespace fusile
