#include "tune/referee.h"

#include <algorithm>

#include "support/text.h"

namespace fusile::tune {

bool Referee::has_time(double share) const {
  return std::chrono::steady_clock::now() - start_ < std::chrono::duration<double>(share * settings_.seconds);
}

std::string Referee::key_of(const Contest& contest) const { return text("contest ", machine_, '\n', contest); }

std::optional<bool> Referee::recall(const Contest& contest) {
  // Less work is faster.
  if (contest[0].calls.empty() || contest[1].calls.empty()) return !contest[0].calls.empty();
  for (const Side& side : contest) {
    if (!std::ranges::all_of(side.calls, &Call::can_be_timed)) return false;
  }
  const std::string key = key_of(contest);
  if (verdicts_.contains(key)) return verdicts_.at(key);
  const std::optional<std::string> kept = settings_.cache.find(key);
  if (!kept) return {};
  return verdicts_[key] = kept->starts_with("won");
}

void Referee::prepare(std::span<const Contest> contests) {
  std::vector<Contest> open;
  for (const Contest& contest : contests) {
    if (has_time() && !recall(contest).has_value()) open.push_back(contest);
  }
  settings_.timer->prepare(open, settings_.interruption);
}

bool Referee::challenger_wins(Measurement measurement) {
  const Contest& contest = measurement.contest;
  settings_.interruption();
  if (const std::optional<bool> known = recall(contest)) return *known;
  if (!has_time()) return false;

  const std::string key = key_of(contest);
  try {
    measurement.outcome = race(settings_.timer->start(contest));
  } catch (const std::exception& failure) {
    measurement.failure = failure.what();
  }
  const Outcome& outcome = measurement.outcome;
  // A failure may be a passing one, such as a lack of memory.
  if (measurement.failure.empty()) settings_.cache.store(key, outcome.challenger_wins ? "won" : "lost");
  settings_.on_measured(measurement);
  return verdicts_[key] = outcome.challenger_wins;
}

}  // namespace fusile::tune
