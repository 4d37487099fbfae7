#include "kernel/fickle_target.h"

#include <algorithm>
#include <array>
#include <utility>

#include "support/hash.h"
#include "support/text.h"

namespace fusile {
namespace {

class FickleTarget final : public Target {
 public:
  FickleTarget(std::shared_ptr<const Target> target, uint64_t seed, std::string kind)
      : target_(std::move(target)), seed_(seed), kind_(std::move(kind)) {}

  Machine machine() const override {
    Machine machine = target_->machine();
    machine.launch_seconds *= std::array{1.0, 1.0, 1e-6}[mix(seed_, 0) % 3];
    machine.additions_per_second *= std::array{1.0, 1.0, 1e-3, 1e3}[mix(seed_, 1) % 4];
    if (mix(seed_, 2) % 4 == 0) machine.narrows_indices = false;
    return machine;
  }

  Schedule choose(const Body& body, const Facts& facts) const override {
    const uint64_t bits = toss(text(body, join(facts.alignments)));
    std::vector<Schedule> schedules = alternatives(body, facts);
    const auto is_other = [&](const Schedule& schedule) { return schedule.kind != kind_; };
    const bool is_forced = !std::ranges::all_of(schedules, is_other);
    if (is_forced) std::erase_if(schedules, is_other);
    Schedule usual = target_->choose(body, facts);
    if (bits % 4 == 0 && !(is_forced && is_other(usual))) {
      // As far from it as tuning might get.
      for (uint64_t change = 0; change < bits / 4 % 4 && !is_forced; ++change) {
        const std::vector<Schedule> near = target_->variations(body, facts, usual);
        if (!near.empty()) usual = near[mix(bits, change) % near.size()];
      }
      return usual;
    }
    return schedules[bits / 4 % schedules.size()];
  }

  std::vector<Schedule> alternatives(const Body& body, const Facts& facts) const override {
    return target_->alternatives(body, facts);
  }

  std::unique_ptr<Kernel> compile(const Body& body, const Facts& facts, const Schedule& schedule) const override {
    return target_->compile(body, facts, schedule);
  }

  std::vector<Schedule> bundle_schedules(const Bundle& bundle) const override {
    std::vector<Schedule> schedules = target_->bundle_schedules(bundle);
    std::swap(schedules[0], schedules[toss(text(bundle)) % schedules.size()]);
    return schedules;
  }

  std::unique_ptr<Kernel> compile_bundle(const Bundle& bundle, std::span<const Facts> facts,
                                         const Schedule& schedule) const override {
    return target_->compile_bundle(bundle, facts, schedule);
  }

 private:
  /// Kernels compile in parallel, so a choice must not depend on their order.
  uint64_t toss(const std::string& subject) const {
    uint64_t bits = seed_;
    for (const char letter : subject) bits = mix(bits, letter);
    return bits;
  }

  std::shared_ptr<const Target> target_;
  uint64_t seed_;
  std::string kind_;
};

}  // namespace

std::shared_ptr<const Target> make_fickle(std::shared_ptr<const Target> target, uint64_t seed, std::string kind) {
  return std::make_shared<FickleTarget>(std::move(target), seed, std::move(kind));
}

}  // namespace fusile
