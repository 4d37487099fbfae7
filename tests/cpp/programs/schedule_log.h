#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "kernel/target.h"

namespace fusile {

/// Which schedules were legal, and which ran.
class ScheduleLog {
 public:
  void note_offered(const Schedule& schedule) { note(schedule, offered_); }
  void note_run(const Schedule& schedule) { note(schedule, run_); }

  /// The kinds that never ran, and the knobs that had a choice of values but only ever ran with one.
  std::vector<std::string> untried() const;
  bool has_run(const std::string& kind) const { return run_.contains(kind); }

  /// While this is set, kernels are compiled as they are needed but do nothing.
  bool is_rehearsal = false;

 private:
  /// By kind, or by kind and knob.
  using Settings = std::map<std::string, std::set<int64_t>>;
  void note(const Schedule& schedule, Settings& settings);

  std::mutex mutex_;
  Settings offered_;
  Settings run_;
};

/// `target`, except that it keeps `log`.
std::shared_ptr<const Target> make_logged(const std::shared_ptr<const Target>& target, ScheduleLog& log);

}  // namespace fusile
