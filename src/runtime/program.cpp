#include "runtime/program.h"

#include <algorithm>

#include "runtime/execution.h"

namespace fusile {
namespace {

/// A launch when every size has its hint and every storage is well aligned.
struct Example {
  const Variants* kernel;
  Facts facts;
  std::vector<int64_t> sizes;

  const Variant& variant() const { return kernel->select(facts, sizes); }
};

}  // namespace

Program::Program(const Plan& plan, std::span<const Node> inputs, const Targets& targets,
                 const Interruption& interruption)
    : script_(write_script(plan, inputs)) {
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
      report_.launches.push_back({nullptr, launch->ops});
    } else if (const op::Call& call = std::get<Plan::CallStep>(step).call; call.callee->traits().is_reported) {
      report_.library_calls.push_back(call.name);
    }
  }
  // One thread takes all the examples of a kernel, in order, so the variants do not depend on timing.
  const auto compile = [&](size_t kernel) {
    for (const Example* example : examples_by_kernel[kernel]) example->variant();
  };
  run_in_parallel(kernels_.size(), compile, interruption);
  for (size_t i = 0; i < examples.size(); ++i) report_.launches[i].variant = &examples[i].variant();
}

std::vector<Handle> Program::run(Host& host, std::vector<Handle> inputs, std::span<int64_t> sizes) const {
  return execute(script_, kernels_, host, std::move(inputs), sizes);
}

}  // namespace fusile
