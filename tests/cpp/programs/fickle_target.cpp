#include "programs/fickle_target.h"

#include <algorithm>
#include <utility>

#include "reference/dice.h"
#include "support/hash.h"
#include "support/text.h"

namespace fusile {
namespace {

class LoggedKernel final : public Kernel {
 public:
  LoggedKernel(std::unique_ptr<Kernel> kernel, Schedule schedule, ScheduleLog& log)
      : kernel_(std::move(kernel)), schedule_(std::move(schedule)), log_(log) {}

  void run(std::span<void* const> buffers, std::span<const int64_t> sizes, Launcher& launcher) const override {
    if (log_.is_rehearsal) return;
    kernel_->run(buffers, sizes, launcher);
    log_.note_run(schedule_);
  }
  const std::string& source() const override { return kernel_->source(); }

 private:
  std::unique_ptr<Kernel> kernel_;
  Schedule schedule_;
  ScheduleLog& log_;
};

class FickleTarget final : public Target {
 public:
  FickleTarget(std::shared_ptr<const Target> target, uint64_t seed, ScheduleLog& log)
      : target_(std::move(target)), seed_(seed), log_(log), machine_(target_->machine()) {
    reference::Dice dice(seed);
    machine_.launch_seconds *= dice.pick({1.0, 1.0, 1e-6});
    machine_.additions_per_second *= dice.pick({1.0, 1.0, 1e-3, 1e3});
    if (dice.one_in(4)) machine_.narrows_indices = false;
  }

  Machine machine() const override { return machine_; }

  Schedule choose(const Body& body, const Facts& facts) const override {
    std::vector<Schedule> schedules = alternatives(body, facts);
    for (const Schedule& schedule : schedules) log_.note_offered(schedule);
    // Kernels compile in parallel, so the choice must not depend on their order.
    uint64_t seed = seed_;
    for (const char letter : text(body, join(facts.alignments))) seed = mix(seed, letter);
    reference::Dice dice(seed);
    return dice.one_in(4) ? target_->choose(body, facts) : dice.pick(schedules);
  }

  std::vector<Schedule> alternatives(const Body& body, const Facts& facts) const override {
    return target_->alternatives(body, facts);
  }

  std::unique_ptr<Kernel> compile(const Body& body, const Facts& facts, const Schedule& schedule) const override {
    return std::make_unique<LoggedKernel>(target_->compile(body, facts, schedule), schedule, log_);
  }

 private:
  std::shared_ptr<const Target> target_;
  uint64_t seed_;
  ScheduleLog& log_;
  Machine machine_;
};

}  // namespace

void ScheduleLog::note(const Schedule& schedule, Settings& settings) {
  const std::lock_guard lock(mutex_);
  settings[schedule.kind].insert(0);
  for (const auto& [knob, value] : schedule.knobs) settings[text(schedule.kind, ' ', knob)].insert(value);
}

std::vector<std::string> ScheduleLog::untried() const {
  std::vector<std::string> names;
  for (const auto& [name, values] : offered_) {
    if (!run_.contains(name) || run_.at(name).size() < std::min<size_t>(values.size(), 2)) names.push_back(name);
  }
  return names;
}

std::shared_ptr<const Target> make_fickle(std::shared_ptr<const Target> target, uint64_t seed, ScheduleLog& log) {
  return std::make_shared<FickleTarget>(std::move(target), seed, log);
}

}  // namespace fusile
