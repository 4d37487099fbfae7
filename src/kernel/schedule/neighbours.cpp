#include "kernel/schedule/neighbours.h"

#include <algorithm>

namespace fusile {

void Neighbours::add(Schedule schedule) {
  if (schedule != from_ && std::ranges::find(schedules_, schedule) == schedules_.end()) {
    schedules_.push_back(std::move(schedule));
  }
}

void Neighbours::set(const std::string& knob, int64_t value) {
  Schedule schedule = from_;
  schedule.knobs.at(knob) = value;
  add(std::move(schedule));
}

void Neighbours::scale(const std::string& knob, int64_t factor, int64_t least, int64_t most) {
  const int64_t value = from_.knobs.at(knob);
  if (value < most) set(knob, std::clamp(value * factor, least, most));
  if (value > least) set(knob, std::clamp(value / factor, least, most));
}

}  // namespace fusile
