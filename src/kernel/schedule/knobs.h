#pragma once

#include "runtime/image.h"

// A kind of schedule keeps its numbers in a struct, which has a `kind` and names them in `each_knob`:
//
//     void each_knob(auto visit) {
//       visit("lanes", lanes);
//       visit("unroll", unroll);
//     }
//
// Users' tuning files hold these names.

namespace fusile {

Schedule encode(auto knobs) {
  Schedule schedule{std::string(knobs.kind)};
  knobs.each_knob([&](const char* name, auto value) { schedule.knobs[name] = static_cast<int64_t>(value); });
  return schedule;
}

template <class Knobs>
Knobs decode(const Schedule& schedule, Knobs knobs = {}) {
  knobs.each_knob(
      [&]<class Number>(const char* name, Number& value) { value = static_cast<Number>(schedule.knobs.at(name)); });
  return knobs;
}

}  // namespace fusile
