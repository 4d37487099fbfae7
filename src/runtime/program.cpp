#include "runtime/program.h"

#include <algorithm>
#include <future>
#include <thread>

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

Example example_of(const Plan::KernelStep& step, const Variants& kernel) {
  Example example{&kernel};
  for (const Expr& size : step.sizes) example.sizes.push_back(size.hint());
  std::vector<void*> buffers;
  for (const Place& place : step.buffers) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): only its alignment is looked at
    buffers.push_back(reinterpret_cast<void*>(place.layout.offset.hint() * byte_size(place.dtype)));
  }
  kernel.observe(buffers, example.sizes, example.facts);
  return example;
}

/// One thread takes all the examples of a kernel, in order, so the variants do not depend on timing.
void compile_in_parallel(const std::vector<std::vector<const Example*>>& examples_by_kernel,
                         const Interruption& interruption) {
  std::atomic<size_t> next = 0;
  const auto work = [&](const Interruption& before_each) {
    for (size_t kernel = next++; kernel < examples_by_kernel.size(); kernel = next++) {
      before_each();
      for (const Example* example : examples_by_kernel[kernel]) example->variant();
    }
  };
  const size_t threads = std::min<size_t>(std::thread::hardware_concurrency(), examples_by_kernel.size());
  std::vector<std::future<void>> helpers;
  for (size_t i = 1; i < threads; ++i) helpers.push_back(std::async(std::launch::async, work, [] {}));
  try {
    work(interruption);
  } catch (...) {
    next = examples_by_kernel.size();  // the helpers are waited for, so leave them nothing to start
    throw;
  }
  for (std::future<void>& helper : helpers) helper.get();
}

}  // namespace

Program::Program(const Plan& plan, std::span<const Node> inputs, const Targets& targets,
                 const Interruption& interruption)
    : script_(write_script(plan, inputs)) {
  for (const Plan::Source& source : plan.sources) kernels_.emplace_back(source.body, targets(source.body.device));
  for (const Bundle& bundle : plan.bundles) kernels_.emplace_back(bundle, targets(bundle.families[0].body.device));

  std::deque<Example> examples;
  std::vector<std::vector<const Example*>> examples_by_kernel(kernels_.size());
  for (const Plan::Step& step : plan.steps) {
    if (const auto* launch = std::get_if<Plan::KernelStep>(&step)) {
      const int kernel = plan.kernel_of(*launch);
      examples_by_kernel[kernel].push_back(&examples.emplace_back(example_of(*launch, kernels_[kernel])));
      report_.launches.push_back({nullptr, launch->ops});
    } else if (const op::Call& call = std::get<Plan::CallStep>(step).call; call.callee->traits().is_reported) {
      report_.library_calls.push_back(call.name);
    }
  }
  compile_in_parallel(examples_by_kernel, interruption);
  for (size_t i = 0; i < examples.size(); ++i) report_.launches[i].variant = &examples[i].variant();
}

std::vector<Handle> Program::run(Host& host, std::vector<Handle> inputs, std::span<int64_t> sizes) const {
  return execute(script_, kernels_, host, std::move(inputs), sizes);
}

}  // namespace fusile
