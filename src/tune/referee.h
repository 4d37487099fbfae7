#pragma once

#include <chrono>

#include "tune/tune.h"

namespace fusile::tune {

/// Decides contests within a search's time. It times none twice, in this process or another.
class Referee {
 public:
  /// `machine` stands for all that timings depend on, but for the kernels.
  Referee(const Settings& settings, std::string machine) : settings_(settings), machine_(std::move(machine)) {}

  /// Whether less than `share` of the time has gone.
  bool has_time(double share = 1) const;
  /// Compiles, in parallel, what these contests will need.
  void prepare(std::span<const Contest> contests);
  /// For a prepared contest. A challenger that fails, or comes too late, loses.
  bool challenger_wins(Measurement measurement);

 private:
  std::string key_of(const Contest& contest) const;
  std::optional<bool> recall(const Contest& contest);

  const Settings& settings_;
  std::string machine_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::map<std::string, bool> verdicts_;
};

}  // namespace fusile::tune
