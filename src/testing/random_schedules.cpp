#include "testing/random_schedules.h"

#include <algorithm>
#include <array>
#include <utility>

#include "support/hash.h"
#include "support/text.h"

namespace fusile {
namespace {

class RandomScheduleTarget final : public Target {
 public:
  RandomScheduleTarget(std::shared_ptr<const Target> target, uint64_t seed, std::string kind)
      : target_(std::move(target)), seed_(seed), kind_(std::move(kind)) {}

  TargetInfo info() const override {
    TargetInfo machine = target_->info();
    machine.launch_seconds *= std::array{1.0, 1.0, 1e-6}[mix(seed_, 0) % 3];
    machine.additions_per_second *= std::array{1.0, 1.0, 1e-3, 1e3}[mix(seed_, 1) % 4];
    if (mix(seed_, 2) % 4 == 0) machine.narrows_indices = false;
    return machine;
  }

  Schedule choose(const Body& body, const Assumptions& assumptions) const override {
    const uint64_t bits = hash_choice(text(body, join(assumptions.alignments)));
    std::vector<Schedule> schedules = alternatives(body, assumptions);
    const auto is_other = [&](const Schedule& schedule) { return schedule.kind != kind_; };
    const bool is_forced = !std::ranges::all_of(schedules, is_other);
    if (is_forced) std::erase_if(schedules, is_other);
    Schedule usual = target_->choose(body, assumptions);
    if (bits % 4 == 0 && !(is_forced && is_other(usual))) {
      // As far from it as tuning might get.
      for (uint64_t change = 0; change < bits / 4 % 4 && !is_forced; ++change) {
        const std::vector<Schedule> near = target_->neighbours(body, assumptions, usual);
        if (!near.empty()) usual = near[mix(bits, change) % near.size()];
      }
      return usual;
    }
    return schedules[bits / 4 % schedules.size()];
  }

  std::vector<Schedule> alternatives(const Body& body, const Assumptions& assumptions) const override {
    return target_->alternatives(body, assumptions);
  }

  std::unique_ptr<Kernel> compile(const Body& body, const Assumptions& assumptions,
                                  const Schedule& schedule) const override {
    return target_->compile(body, assumptions, schedule);
  }

  std::vector<Schedule> bundle_schedules(const Bundle& bundle) const override {
    std::vector<Schedule> schedules = target_->bundle_schedules(bundle);
    std::swap(schedules[0], schedules[hash_choice(text(bundle)) % schedules.size()]);
    return schedules;
  }

  std::unique_ptr<Kernel> compile_bundle(const Bundle& bundle, std::span<const Assumptions> assumptions,
                                         const Schedule& schedule) const override {
    return target_->compile_bundle(bundle, assumptions, schedule);
  }

 private:
  /// Kernels compile in parallel, so a choice must not depend on their order.
  uint64_t hash_choice(const std::string& subject) const {
    uint64_t bits = seed_;
    for (const char letter : subject) bits = mix(bits, letter);
    return bits;
  }

  std::shared_ptr<const Target> target_;
  uint64_t seed_;
  std::string kind_;
};

}  // namespace

std::shared_ptr<const Target> with_random_schedules(std::shared_ptr<const Target> target, uint64_t seed,
                                                    std::string kind) {
  return std::make_shared<RandomScheduleTarget>(std::move(target), seed, std::move(kind));
}

}  // namespace fusile
