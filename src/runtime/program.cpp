#include "runtime/program.h"

#include <algorithm>

#include "fuse/cost.h"
#include "runtime/execution.h"

namespace fusile {
namespace {

/// A launch when every size has its hint and every storage is well aligned.
struct Example {
  const Variants* kernel;
  Assumptions assumptions;
  std::vector<int64_t> sizes;

  const Variant& variant() const { return kernel->select(assumptions, sizes); }
};

/// All but the variants.
std::vector<Program::Step> describe_steps(const Plan& plan) {
  std::vector<Program::Step> report;
  std::vector<std::set<size_t>> writers(plan.storages.size());
  for (const Plan::Step& step : plan.steps) {
    std::vector<std::pair<Place, bool>> uses;  // with whether it is written
    if (const auto* launch = std::get_if<Plan::KernelStep>(&step)) {
      report.push_back({nullptr, launch->ops, launch->origins});
      const std::vector<bool> written = plan.written_by(*launch);
      for (size_t i = 0; i < written.size(); ++i) uses.emplace_back(launch->buffers[i], written[i]);
    } else {
      const auto& [call, operands, results, origin] = std::get<Plan::CallStep>(step);
      report.push_back({.variant = nullptr, .ops = {call.name}, .origins = {origin}, .reason = call.reason});
      for (const Place& place : operands) uses.emplace_back(place, false);
      for (const Plan::CallStep::Result& result : results) uses.emplace_back(result.place, true);
    }
    Program::Step& described = report.back();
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
    if (const auto* launch = std::get_if<Plan::KernelStep>(&step); launch != nullptr && !launch->is_bundle) {
      described.bytes = std::min(described.bytes, distinct_bytes(plan.sources[launch->source].body));
    }
  }
  return report;
}

}  // namespace

Program::Program(const Plan& plan, std::span<const Node> inputs, const Targets& targets,
                 const Interruption& interruption)
    : plan_(plan_execution(plan, inputs)), report_(describe_steps(plan)), refusals_(plan.refusals) {
  for (const Storage& storage : plan.storages) {
    if (std::ranges::count(devices_, storage.device) == 0) devices_.push_back(storage.device);
  }
  const auto decisions = std::make_shared<const Decisions>(plan.decisions);
  const auto add = [&](const Bundle& bundle) {
    kernels_.emplace_back(bundle, targets(bundle.families[0].body.device), decisions);
  };
  for (const Plan::Source& source : plan.sources) add({{{source.body}}});
  std::ranges::for_each(plan.bundles, add);

  std::deque<Example> examples;
  std::vector<std::vector<const Example*>> examples_by_kernel(kernels_.size());
  for (const Plan::Step& step : plan.steps) {
    if (const auto* launch = std::get_if<Plan::KernelStep>(&step)) {
      const int kernel = plan.kernel_of(*launch);
      const std::vector<int64_t> sizes = hinted(launch->sizes);
      examples.push_back({&kernels_[kernel], kernels_[kernel].expect(launch->buffers, sizes), sizes});
      examples_by_kernel[kernel].push_back(&examples.back());
    }
  }
  // One thread takes all the examples of a kernel, in order, so the variants do not depend on timing.
  const auto compile = [&](size_t kernel) {
    for (const Example* example : examples_by_kernel[kernel]) example->variant();
  };
  run_in_parallel(kernels_.size(), compile, interruption);
  auto example = examples.begin();
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    if (std::holds_alternative<Plan::KernelStep>(plan.steps[i])) report_[i].variant = &example++->variant();
  }
}

std::vector<Handle> Program::run(Host& host, std::vector<Handle> inputs, std::span<int64_t> sizes) const {
  return execute(plan_, kernels_, host, std::move(inputs), sizes);
}

}  // namespace fusile
