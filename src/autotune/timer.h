#pragma once

#include "autotune/comparison.h"
#include "runtime/host.h"
#include "support/parallel.h"

namespace fusile::autotune {

/// Times the sides of comparisons. Tests supply their own.
class Timer {
 public:
  /// Gives the seconds that one run of a side takes, by its position in the comparison, afresh on each call.
  using Sampler = std::function<double(int side)>;

  virtual ~Timer() = default;
  /// Does, for several comparisons at once, what must not happen while one of them is timed.
  virtual void prepare(std::span<const Comparison> comparisons, const Interruption& interruption) = 0;
  /// For a prepared comparison, and valid until the next call. It and its result throw if a kernel fails.
  virtual Sampler start(const Comparison& comparison) = 0;
};

/// Runs the kernels on scratch memory of the host's.
std::unique_ptr<Timer> make_device_timer(Host& host);

/// How a comparison ended.
struct Outcome {
  std::array<double, 2> seconds = {};  ///< the median of each side
  int rounds = 0;
  /// By more than noise could explain.
  bool candidate_wins = false;
};

/// Lets the sides take turns until the outcome is clear.
Outcome measure_pair(const Timer::Sampler& sample);

}  // namespace fusile::autotune
