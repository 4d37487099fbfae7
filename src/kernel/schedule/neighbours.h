#pragma once

#include "kernel/schedule/knobs.h"
#include "kernel/target.h"

namespace fusile {

/// Collects the schedules that are one change away from another.
class Neighbours {
 public:
  explicit Neighbours(Schedule from) : from_(std::move(from)) {}

  void add(Schedule schedule);
  void set(const std::string& knob, int64_t value);
  void toggle(const std::string& knob) { set(knob, from_.knobs.at(knob) == 0 ? 1 : 0); }
  /// The knob times `factor`, and over it, each kept within the limits.
  void scale(const std::string& knob, int64_t factor, int64_t least, int64_t most);

  std::vector<Schedule> finish() && { return std::move(schedules_); }

 private:
  Schedule from_;
  std::vector<Schedule> schedules_;
};

}  // namespace fusile
