#include "codegen/all_sizes.h"

namespace fusile {
namespace {

/// Each number is observed as its known divisor, which has no more factors than any of its values.
Assumptions at_all_sizes(const KernelSignature& signature, const ExecutionPlan::Launch& launch,
                         const std::set<StorageId>& unaligned) {
  std::vector<void*> addresses;
  for (size_t k = 0; k < launch.buffers.size(); ++k) {
    const int64_t divisor =
        unaligned.contains(launch.buffers[k]) ? 1 : known_divisor(launch.byte_offsets.expressions()[k]);
    addresses.push_back(reinterpret_cast<void*>(divisor));  // NOLINT(performance-no-int-to-ptr)
  }
  std::vector<int64_t> divisors;
  for (const Expr& size : launch.sizes.expressions())
    divisors.push_back(size.range().min < 0 ? 1 : known_divisor(size));
  Assumptions assumptions;
  signature.observe(addresses, divisors, assumptions);
  if (std::ranges::all_of(launch.sizes.expressions(), [](const Expr& size) { return size.constant().has_value(); })) {
    signature.observe(addresses, hinted(launch.sizes.expressions()), assumptions);
    return assumptions;
  }
  const Assumptions general = signature.general();
  assumptions.narrow_indices = false;
  for (size_t k = 0; k < general.sizes.size(); ++k) assumptions.sizes[k].range = general.sizes[k].range;
  return assumptions;
}

bool has_narrow_example(const KernelSignature& signature, const ExecutionPlan::Launch& launch) {
  Assumptions assumptions;
  signature.observe(std::vector<void*>(launch.buffers.size()), hinted(launch.sizes.expressions()), assumptions);
  return assumptions.narrow_indices;
}

}  // namespace

void compile_for_all_sizes(const Program& program, const std::set<int>& unaligned, const Interruption& interruption) {
  std::vector<std::vector<const ExecutionPlan::Launch*>> launches(program.kernels.size());
  for (const ExecutionPlan::Step& step : program.plan.steps) {
    if (const auto* launch = std::get_if<ExecutionPlan::Launch>(&step.work)) launches[launch->kernel].push_back(launch);
  }
  std::set<StorageId> storages;
  for (const int position : unaligned) {
    if (program.plan.reads(position)) storages.insert(program.plan.inputs[position]);
  }
  // A call takes the first variant that is right for it, so those that assume more come first.
  const auto compile = [&](size_t kernel) {
    const Variants& variants = program.kernels[kernel];
    for (const ExecutionPlan::Launch* launch : launches[kernel]) {
      Assumptions narrow = at_all_sizes(variants.signature(), *launch, {});
      narrow.narrow_indices = has_narrow_example(variants.signature(), *launch);
      variants.select(narrow, hinted(launch->sizes.expressions()));
    }
    for (const std::set<StorageId>& doubtful : {std::set<StorageId>(), storages}) {
      for (const ExecutionPlan::Launch* launch : launches[kernel])
        variants.select(at_all_sizes(variants.signature(), *launch, doubtful), hinted(launch->sizes.expressions()));
    }
  };
  run_in_parallel(launches.size(), compile, interruption);
}

}  // namespace fusile
