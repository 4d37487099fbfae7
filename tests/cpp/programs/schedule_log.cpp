#include "programs/schedule_log.h"

#include <algorithm>
#include <utility>

#include "support/text.h"
#include "testing/forwarding_target.h"
#include "testing/sample_schedules.h"

namespace fusile {
namespace {

class LoggedKernel final : public Kernel {
 public:
  LoggedKernel(std::unique_ptr<Kernel> kernel, ScheduleLog& log)
      : Kernel(kernel->image()), kernel_(std::move(kernel)), log_(log) {}

  void run(std::span<void* const> buffers, std::span<const int64_t> sizes, Launcher& launcher) const override {
    if (log_.is_rehearsal) return;
    kernel_->run(buffers, sizes, launcher);
    log_.note_run(image().schedule);
  }

 private:
  std::unique_ptr<Kernel> kernel_;
  ScheduleLog& log_;
};

class LoggedTarget final : public ForwardingTarget {
 public:
  LoggedTarget(const std::shared_ptr<const Target>& target, ScheduleLog& log) : ForwardingTarget(target), log_(log) {}

  Schedule choose(const Bundle& kernel) const override {
    for (const Schedule& schedule : sample_schedules(*inner, kernel)) log_.note_offered(schedule);
    return inner->choose(kernel);
  }

  std::unique_ptr<Kernel> load(KernelImage image) const override {
    return std::make_unique<LoggedKernel>(inner->load(std::move(image)), log_);
  }

 private:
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

std::shared_ptr<const Target> make_logged(const std::shared_ptr<const Target>& target, ScheduleLog& log) {
  return std::make_shared<LoggedTarget>(target, log);
}

}  // namespace fusile
