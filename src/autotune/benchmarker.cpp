#include "autotune/benchmarker.h"

#include <algorithm>

#include "support/text.h"

namespace fusile::autotune {

bool Benchmarker::has_time(double share) const {
  return std::chrono::steady_clock::now() - start_ < std::chrono::duration<double>(share * settings_.seconds);
}

std::string Benchmarker::key_of(const Comparison& comparison) const {
  return text("contest ", machine_, '\n', comparison);
}

std::optional<bool> Benchmarker::recall(const Comparison& comparison) {
  // Less work is faster.
  if (comparison[0].calls.empty() || comparison[1].calls.empty()) return !comparison[0].calls.empty();
  for (const Candidate& side : comparison) {
    if (!std::ranges::all_of(side.calls, &TimedKernel::can_be_timed)) return false;
  }
  const std::string key = key_of(comparison);
  if (verdicts_.contains(key)) return verdicts_.at(key);
  const std::optional<std::string> kept = settings_.cache.find(key);
  if (!kept) return {};
  return verdicts_[key] = kept->starts_with("won");
}

void Benchmarker::prepare(std::span<const Comparison> comparisons) {
  std::vector<Comparison> open;
  for (const Comparison& comparison : comparisons) {
    if (has_time() && !recall(comparison).has_value()) open.push_back(comparison);
  }
  settings_.timer->prepare(open, settings_.interruption);
}

bool Benchmarker::candidate_wins(Measurement measurement) {
  const Comparison& comparison = measurement.comparison;
  settings_.interruption();
  if (const std::optional<bool> known = recall(comparison)) return *known;
  if (!has_time()) return false;

  const std::string key = key_of(comparison);
  try {
    measurement.outcome = measure_pair(settings_.timer->start(comparison));
  } catch (const std::exception& failure) {
    measurement.failure = failure.what();
  }
  const Outcome& outcome = measurement.outcome;
  // A failure may be a passing one, such as a lack of memory.
  if (measurement.failure.empty()) settings_.cache.store(key, outcome.candidate_wins ? "won" : "lost");
  settings_.on_measured(measurement);
  return verdicts_[key] = outcome.candidate_wins;
}

}  // namespace fusile::autotune
