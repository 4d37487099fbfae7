#pragma once

#include "support/cache.h"
#include "tune/products.h"
#include "tune/timer.h"

namespace fusile::tune {

/// One contest that was timed.
struct Measurement {
  const Contest& contest;
  std::string id;  ///< of the decision, or empty if it is about many
  std::string subject;
  std::array<std::string, 2> choices;  ///< what each side stands for, such as "fuse" and "split"
  Outcome outcome = {};
  std::string failure = {};  ///< why there is no outcome, if there is none
};

struct Settings {
  /// The search starts no contest after this long.
  double seconds;
  Timer* timer;
  /// Of the host. Timings for another number are not reused.
  int threads = 1;
  /// Keeps the outcome of each contest, and of each search.
  Cache cache = {{}, 0};
  /// For tests: fixed answers in place of the cost model's.
  Judge::Leaning model = {};
  std::function<void(const Measurement&)> on_measured = [](const Measurement&) {};
  /// Between contests. It may throw, to end the search.
  Interruption interruption = [] {};
};

/// What a graph's decisions are stored under. Neither depends on which of several equal devices the graph is on.
std::string identity_of(const Graph& graph);
std::string hardware_of(const Graph& graph, const Targets& targets);

/// Finds out by measurement where the cost model and the heuristics are wrong about the graph.
Decisions search(const Graph& graph, const Targets& targets, const Settings& settings,
                 std::span<const RivalProducts> products = {});

struct Replay {
  Plan plan;
  /// The decisions that say nothing about this plan, or nothing that is legal.
  Decisions unapplied;
};
Replay replay(Graph graph, const Targets& targets, const Decisions& decisions, const Judge::Leaning& model = {},
              std::span<const RivalProducts> products = {});

}  // namespace fusile::tune
