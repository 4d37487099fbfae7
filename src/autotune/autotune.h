#pragma once

#include "autotune/timer.h"
#include "lower.h"
#include "support/cache.h"

namespace fusile::autotune {

/// One comparison that was timed.
struct Measurement {
  const Comparison& comparison;
  std::string id;  ///< of the decision, or empty if it is about many
  std::string subject;
  std::array<std::string, 2> choices;  ///< what each side stands for, such as "fuse" and "split"
  Outcome outcome = {};
  std::string failure = {};  ///< why there is no outcome, if there is none
};

struct Settings {
  /// The search starts no comparison after this long.
  double seconds;
  Timer* timer;
  /// Of the host. Timings for another number are not reused.
  int threads = 1;
  /// Keeps the outcome of each comparison, and of each search.
  Cache cache = {{}, 0};
  /// For tests: fixed answers in place of the cost model's.
  FusionPolicy::ForcedChoices model = {};
  std::function<void(const Measurement&)> on_measured = [](const Measurement&) {};
  /// Between comparisons. It may throw, to end the search.
  Interruption interruption = [] {};
};

/// What a graph's decisions are stored under. Neither depends on which of several equal devices the graph is on.
std::string identity_of(const Graph& graph);
std::string hardware_of(const Graph& graph, const Targets& targets);

/// Finds out by measurement where the cost model and the heuristics are wrong about the graph.
Decisions search(const Graph& graph, const CompileOptions& options, const Settings& settings);

struct Replay {
  Plan plan;
  /// The decisions that say nothing about this plan, or nothing that is legal.
  Decisions unapplied;
};
Replay replay(Graph graph, const CompileOptions& options, const Decisions& decisions,
              const FusionPolicy::ForcedChoices& model = {});

}  // namespace fusile::autotune
