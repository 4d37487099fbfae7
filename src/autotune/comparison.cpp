#include "autotune/comparison.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "autotune/library_call.h"
#include "fuse/cost.h"
#include "support/text.h"

namespace fusile::autotune {
namespace {

/// The ids of the sizes that the user's program reads from tensors. Their hints are guesses.
std::set<int> data_dependent_sizes(const Plan& plan) {
  std::set<int> ids;
  for (const Plan::Step& step : plan.steps) {
    const auto* call = std::get_if<Plan::CallStep>(&step);
    if (call != nullptr && call->call.has_effects)
      ids.insert(call->call.sizes_bound.begin(), call->call.sizes_bound.end());
  }
  return ids;
}

bool mentions_any(const Expr& expr, const std::set<int>& ids) {
  return std::ranges::any_of(variables(expr), [&](const Expr& size) { return ids.contains(size.id()); });
}

/// One that cannot be timed is listed too, or else it would seem to cost nothing.
TimedKernel library_call(const Plan& plan, const Plan::CallStep& step) {
  TimedKernel call{.id = step.call.name,
                   .ops = {step.call.name},
                   .can_be_timed = is_safe_to_time(step),
                   .library = std::make_shared<const Plan::CallStep>(step)};
  for (const Place& place : buffers_of(step)) {
    call.can_be_timed &= plan.storages[place.storage].device == kHost;
    call.id += text(' ', place.dtype, '[', join(hinted(place.sizes)), ';', join(hinted(place.layout.strides)), ']');
  }
  return call;
}

}  // namespace

std::string TimedKernel::key() const { return text(id, ' ', changes, " [", join(sizes), ']'); }

double TimedKernel::predicted_seconds() const {
  if (instance == nullptr) return 0;
  const TargetInfo& machine = instance->target->info();
  double seconds = machine.launch_seconds;
  for (const auto& [body, members, assumed] : instance->bundle.families) {
    seconds += members * (estimate_seconds(body) - machine.launch_seconds);
  }
  return seconds;
}

double Candidate::predicted_seconds() const {
  double seconds = 0;
  for (const TimedKernel& call : calls) seconds += static_cast<double>(call.count()) * call.predicted_seconds();
  return seconds;
}

Candidate kernels_of(const Plan& plan, const Targets& targets) {
  Candidate side{.storages = std::make_shared<const std::vector<Storage>>(plan.storages)};
  const std::set<int> guessed = data_dependent_sizes(plan);
  const bool is_valid = std::ranges::none_of(plan.asserts, [&](const RuntimeAssert& assertion) {
    return !mentions_any(assertion.violation, guessed) && assertion.violation.hint() > 0;
  });
  std::vector<KernelSignature> signatures;
  std::ranges::transform(plan.kernels, std::back_inserter(signatures), kernel_signature);
  // Working out an instance is the costly part, so launches that are plainly alike are spared it.
  std::map<std::string, size_t> by_launch;
  std::map<std::string, size_t> by_key;
  const auto position_of = [&](TimedKernel call) {
    const auto [known, is_new] = by_key.try_emplace(call.key(), side.calls.size());
    if (is_new) side.calls.push_back(std::move(call));
    return known->second;
  };
  const auto add_launch = [&](TimedKernel& call, const std::vector<Place>& buffers, const Shape& sizes) {
    call.can_be_timed &=
        is_valid && std::ranges::none_of(sizes, [&](const Expr& size) { return mentions_any(size, guessed); });
    call.launches.push_back(buffers);
    for (size_t i = 0; i < buffers.size(); ++i) {
      if (plan.storages[buffers[i].storage].kind != Storage::Kind::Input)
        call.launches.back()[i] = call.launches.front()[i];
    }
  };
  for (const Plan::Step& any : plan.steps) {
    if (const auto* step = std::get_if<Plan::CallStep>(&any)) {
      Shape counts;
      for (const Place& place : step->operands) counts.push_back(element_count(place.sizes));
      add_launch(side.calls[position_of(library_call(plan, *step))], buffers_of(*step), counts);
      continue;
    }
    const auto* step = std::get_if<Plan::KernelStep>(&any);
    const Bundle& kernel = plan.kernels[step->kernel];
    const KernelSignature& signature = signatures[step->kernel];
    const std::vector<int64_t> sizes = hinted(step->sizes);
    const Assumptions assumptions = expected_assumptions(signature, step->buffers, sizes);
    const auto [known, is_new] =
        by_launch.try_emplace(text(step->kernel, ';', join(assumptions.alignments), ';', join(sizes)));
    if (is_new) {
      const auto instance =
          std::make_shared<const Instance>(instantiate(kernel, targets(kernel.body().device), assumptions, sizes));
      TimedKernel call{instance, instance->id(), instance->changes_in(plan.decisions), {}, step->ops};
      signature.scale(assumptions, sizes, call.sizes);
      known->second = position_of(std::move(call));
    }
    add_launch(side.calls[known->second], step->buffers, step->sizes);
  }
  return side;
}

Comparison comparison_between(const Candidate& baseline, const Candidate& candidate) {
  std::map<std::string, int64_t> surplus;
  for (const TimedKernel& call : baseline.calls) surplus[call.key()] += call.count();
  for (const TimedKernel& call : candidate.calls) surplus[call.key()] -= call.count();
  int64_t repeats = 0;
  for (const auto& [key, count] : surplus) repeats = std::gcd(repeats, count);

  const auto own_part = [&](const Candidate& side, int sign) {
    Candidate part{.storages = side.storages};
    for (const TimedKernel& call : side.calls) {
      const int64_t count = sign * surplus.at(call.key());
      if (count > 0) part.calls.emplace_back(call).launches.resize(count / repeats);
    }
    return part;
  };
  return {own_part(baseline, 1), own_part(candidate, -1)};
}

std::string to_text(const Comparison& comparison) {
  std::string result;
  for (const Candidate& side : comparison) {
    std::map<StorageId, size_t> numbers;
    for (const TimedKernel& call : side.calls) {
      result += text(call.count(), " x ", call.key(), " on");
      for (const Place& place : call.launches[0])
        result += text(' ', numbers.try_emplace(place.storage, numbers.size()).first->second);
      result += '\n';
    }
    result += '\n';
  }
  return result;
}

}  // namespace fusile::autotune
