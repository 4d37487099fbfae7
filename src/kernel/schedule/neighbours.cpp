#include "kernel/schedule/neighbours.h"

#include <algorithm>

#include "kernel/schedule/tile_phases.h"
#include "kernel/schedule/tiles.h"
#include "support/text.h"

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

void vary_tiles(const Body& body, const Schedule& schedule, int64_t most_bytes, Neighbours& neighbours) {
  const Transposition transposition = find_transposition(body).value();
  const Tiles tiles(body, transposition, schedule);
  const int64_t bytes = tiles.points() * std::max(crossing_bytes(body, split_into_phases(body, transposition)), 1);
  for (const int side : {0, 1}) {
    const int64_t length = tiles.length(side);
    if (length % 32 == 0) neighbours.set(text("tile_", side), length / 2);
    if (length % 16 == 0 && 2 * length <= tiles.extent(side).hint() && 2 * bytes <= most_bytes) {
      neighbours.set(text("tile_", side), 2 * length);
    }
  }
}

}  // namespace fusile
