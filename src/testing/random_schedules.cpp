#include "testing/random_schedules.h"

#include <algorithm>
#include <array>
#include <utility>

#include "support/hash.h"
#include "support/text.h"
#include "testing/forwarding_target.h"
#include "testing/sample_schedules.h"

namespace fusile {
namespace {

TargetInfo with_random_costs(TargetInfo machine, uint64_t seed) {
  machine.launch_seconds *= std::array{1.0, 1.0, 1e-6}[mix(seed, 0) % 3];
  machine.additions_per_second *= std::array{1.0, 1.0, 1e-3, 1e3}[mix(seed, 1) % 4];
  if (mix(seed, 2) % 4 == 0) machine.narrows_indices = false;
  if (mix(seed, 3) % 4 != 0) machine.max_plain_multiply_adds = 0;
  return machine;
}

class RandomScheduleTarget final : public ForwardingTarget {
 public:
  RandomScheduleTarget(const std::shared_ptr<const Target>& target, uint64_t seed, std::string kind)
      : ForwardingTarget(target, with_random_costs(target->info(), seed)), seed_(seed), kind_(std::move(kind)) {}

  Schedule choose(const Bundle& kernel) const override {
    const uint64_t bits = hash_choice(text(kernel.body(), join(kernel.assumptions().alignments)));
    std::vector<Schedule> schedules = sample_schedules(*inner, kernel);
    const auto is_other = [&](const Schedule& schedule) { return schedule.kind != kind_; };
    const bool is_forced = !std::ranges::all_of(schedules, is_other);
    if (is_forced) std::erase_if(schedules, is_other);
    Schedule usual = inner->choose(kernel);
    if (bits % 4 != 0 || (is_forced && is_other(usual))) return schedules[bits / 4 % schedules.size()];
    // As far from the heuristic's as tuning might get.
    for (uint64_t change = 0; change < bits / 4 % 4; ++change) {
      std::vector<Schedule> near = neighbours(kernel, usual);
      if (is_forced) std::erase_if(near, is_other);
      if (!near.empty()) usual = near[mix(bits, change) % near.size()];
    }
    return usual;
  }

 private:
  /// Kernels compile in parallel, so a choice must not depend on their order.
  uint64_t hash_choice(const std::string& subject) const {
    uint64_t bits = seed_;
    for (const char letter : subject) bits = mix(bits, letter);
    return bits;
  }

  uint64_t seed_;
  std::string kind_;
};

}  // namespace

std::shared_ptr<const Target> with_random_schedules(const std::shared_ptr<const Target>& target, uint64_t seed,
                                                    std::string kind) {
  return std::make_shared<RandomScheduleTarget>(target, seed, std::move(kind));
}

}  // namespace fusile
