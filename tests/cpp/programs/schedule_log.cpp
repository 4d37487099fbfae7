#include "programs/schedule_log.h"

#include <algorithm>
#include <utility>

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

class LoggedTarget final : public Target {
 public:
  LoggedTarget(std::shared_ptr<const Target> target, ScheduleLog& log) : target_(std::move(target)), log_(log) {}

  TargetInfo info() const override { return target_->info(); }

  Schedule choose(const Body& body, const Assumptions& assumptions) const override {
    for (const Schedule& schedule : alternatives(body, assumptions)) log_.note_offered(schedule);
    return target_->choose(body, assumptions);
  }

  std::vector<Schedule> alternatives(const Body& body, const Assumptions& assumptions) const override {
    return target_->alternatives(body, assumptions);
  }

  std::unique_ptr<Kernel> compile(const Body& body, const Assumptions& assumptions,
                                  const Schedule& schedule) const override {
    return std::make_unique<LoggedKernel>(target_->compile(body, assumptions, schedule), schedule, log_);
  }

  std::vector<Schedule> bundle_schedules(const Bundle& bundle) const override {
    std::vector<Schedule> schedules = target_->bundle_schedules(bundle);
    for (const Schedule& schedule : schedules) log_.note_offered(schedule);
    return schedules;
  }

  std::unique_ptr<Kernel> compile_bundle(const Bundle& bundle, std::span<const Assumptions> assumptions,
                                         const Schedule& schedule) const override {
    return std::make_unique<LoggedKernel>(target_->compile_bundle(bundle, assumptions, schedule), schedule, log_);
  }

 private:
  std::shared_ptr<const Target> target_;
  ScheduleLog& log_;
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

std::shared_ptr<const Target> make_logged(std::shared_ptr<const Target> target, ScheduleLog& log) {
  return std::make_shared<LoggedTarget>(std::move(target), log);
}

}  // namespace fusile
