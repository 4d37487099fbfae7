#include <algorithm>

#include "autotune/timer.h"

namespace fusile::autotune {
namespace {

/// A candidate must take at most this share of the baseline's time in the median round, and be ahead in three rounds
/// out of four.
constexpr double kWinningShare = 0.95;
constexpr int kMinRounds = 3;
constexpr int kMaxRounds = 13;
/// A lead like this in every round needs no more of them.
constexpr double kRunawayShare = 0.75;

double quantile(std::vector<double> values, double share) {
  std::ranges::sort(values);
  return values[static_cast<size_t>(share * static_cast<double>(values.size() - 1))];
}

}  // namespace

Outcome measure_pair(const Timer::Sampler& sample) {
  std::array<std::vector<double>, 2> seconds;
  // Neighbouring samples meet the same disturbances, so they are compared in pairs.
  std::vector<double> shares;
  while (shares.size() < kMaxRounds) {
    const int first = static_cast<int>(shares.size() % 2);
    for (const int side : {first, 1 - first}) seconds[side].push_back(sample(side));
    shares.push_back(seconds[1].back() / seconds[0].back());
    if (shares.size() < kMinRounds) continue;
    const bool is_lost = quantile(shares, 0.25) > kWinningShare + 0.02;
    if (is_lost || quantile(shares, 1) < kRunawayShare) break;
  }
  return {.seconds = {quantile(seconds[0], 0.5), quantile(seconds[1], 0.5)},
          .rounds = static_cast<int>(shares.size()),
          .candidate_wins = quantile(shares, 0.5) <= kWinningShare && quantile(shares, 0.75) < 1};
}

}  // namespace fusile::autotune
