#pragma once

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

/// Halves and doubles the sides of a transpose's tile, through which at most `most_bytes` may cross. A side stays a
/// multiple of 16, or else as it is.
void vary_tiles(const Body& body, const Schedule& schedule, int64_t most_bytes, Neighbours& neighbours);

}  // namespace fusile
