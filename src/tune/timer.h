#pragma once

#include "runtime/host.h"
#include "support/parallel.h"
#include "tune/contest.h"

namespace fusile::tune {

/// Times the sides of contests. Tests supply their own.
class Timer {
 public:
  /// Gives the seconds that one run of a side takes, by its position in the contest, afresh on each call.
  using Sampler = std::function<double(int side)>;

  virtual ~Timer() = default;
  /// Does, for several contests at once, what must not happen while one of them is timed.
  virtual void prepare(std::span<const Contest> contests, const Interruption& interruption) = 0;
  /// For a prepared contest, and valid until the next call. It and its result throw if a kernel fails.
  virtual Sampler start(const Contest& contest) = 0;
};

/// Runs the kernels on scratch memory of the host's.
std::unique_ptr<Timer> make_stopwatch(Host& host);

/// How a contest ended.
struct Outcome {
  std::array<double, 2> seconds = {};  ///< the median of each side
  int rounds = 0;
  /// By more than noise could explain.
  bool challenger_wins = false;
};

/// Lets the sides take turns until the outcome is clear.
Outcome race(const Timer::Sampler& sample);

}  // namespace fusile::tune
