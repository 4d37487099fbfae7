#pragma once

#include <chrono>

#include "autotune/autotune.h"

namespace fusile::autotune {

/// Decides comparisons within a search's time. It times none twice, in this process or another.
class Benchmarker {
 public:
  /// `machine` stands for all that timings depend on, but for the kernels.
  Benchmarker(const Settings& settings, std::string machine) : settings_(settings), machine_(std::move(machine)) {}

  /// Whether less than `share` of the time has gone.
  bool has_time(double share = 1) const;
  /// Compiles, in parallel, what these comparisons will need.
  void prepare(std::span<const Comparison> comparisons);
  /// For a prepared comparison. A candidate that fails, or comes too late, loses.
  bool candidate_wins(Measurement measurement);

 private:
  std::string key_of(const Comparison& comparison) const;
  std::optional<bool> recall(const Comparison& comparison);

  const Settings& settings_;
  std::string machine_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::map<std::string, bool> verdicts_;
};

}  // namespace fusile::autotune
