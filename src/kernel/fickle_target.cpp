#include "kernel/fickle_target.h"

#include <array>
#include <utility>

#include "support/hash.h"
#include "support/text.h"

namespace fusile {
namespace {

class FickleTarget final : public Target {
 public:
  FickleTarget(std::shared_ptr<const Target> target, uint64_t seed) : target_(std::move(target)), seed_(seed) {}

  Machine machine() const override {
    Machine machine = target_->machine();
    machine.launch_seconds *= std::array{1.0, 1.0, 1e-6}[mix(seed_, 0) % 3];
    machine.additions_per_second *= std::array{1.0, 1.0, 1e-3, 1e3}[mix(seed_, 1) % 4];
    if (mix(seed_, 2) % 4 == 0) machine.narrows_indices = false;
    return machine;
  }

  Schedule choose(const Body& body, const Facts& facts) const override {
    // Kernels compile in parallel, so the choice must not depend on their order.
    uint64_t bits = seed_;
    for (const char letter : text(body, join(facts.alignments))) bits = mix(bits, letter);
    if (bits % 4 == 0) return target_->choose(body, facts);
    const std::vector<Schedule> schedules = alternatives(body, facts);
    return schedules[bits / 4 % schedules.size()];
  }

  std::vector<Schedule> alternatives(const Body& body, const Facts& facts) const override {
    return target_->alternatives(body, facts);
  }

  std::unique_ptr<Kernel> compile(const Body& body, const Facts& facts, const Schedule& schedule) const override {
    return target_->compile(body, facts, schedule);
  }

 private:
  std::shared_ptr<const Target> target_;
  uint64_t seed_;
};

}  // namespace

std::shared_ptr<const Target> make_fickle(std::shared_ptr<const Target> target, uint64_t seed) {
  return std::make_shared<FickleTarget>(std::move(target), seed);
}

}  // namespace fusile
