// A local search over whole plans. A move reverses one default answer, or changes one knob of one schedule.
// Planning again under that decision gives a second legal plan, whatever else follows from it. Only the kernels in
// which the two differ are timed, and the move is kept if its side wins. A decision holds wherever its choice comes
// up, so equal layers are decided at once.

#include <algorithm>
#include <set>
#include <sstream>

#include "autotune/benchmarker.h"
#include "support/text.h"

namespace fusile::autotune {
namespace {

/// Fusion is settled first, but must leave the schedules their time. It gets what they leave.
constexpr double kFusionShare = 0.5;
/// Work that is less than this share of all the kernels' is not worth a decision.
constexpr double kNegligibleShare = 0.005;
/// A stored value may be merged back into its user, and each such merge must then be undone too.
constexpr int kMaxFollowUps = 3;

/// A plan, and how it came about.
struct SearchState {
  Decisions decisions;
  std::map<std::string, FusionPolicy::Choice> choices;
  Candidate kernels;
};

/// How many moves are planned and compiled at once. After a win the rest are wasted, and all may outlast the time.
size_t batch_size() { return std::min(available_cores(), 8); }

class Search {
 public:
  Search(const Graph& graph, const CompileOptions& options, const Settings& settings, std::string machine)
      : graph_(graph),
        options_(options),
        settings_(settings),
        benchmarker_(settings, std::move(machine)),
        best_(plan({})) {}

  Decisions run() && {
    // One merge may gain nothing until others have been made, so the first moves make all at once.
    try_forcing({.merges = true}, "every merge", {"split", "fuse"});
    try_forcing({.merges = true, .values = true}, "every merge and value", {"store", "recompute"});
    while (benchmarker_.has_time(kFusionShare) && try_reversals()) continue;
    while (benchmarker_.has_time() && (try_schedules() || try_reversals())) continue;
    return std::move(best_.decisions);
  }

 private:
  /// Decisions that turn out to be of no consequence are dropped.
  SearchState plan(const Decisions& decisions, const FusionPolicy::ForcedChoices& insisted = {}) const {
    FusionPolicy policy(decisions, settings_.model, insisted);
    Plan plan = make_plan_with(policy, graph_, options_);
    plan.decisions = decisions;
    SearchState position{policy.overrulings(), policy.choices(), kernels_of(plan, options_.targets)};
    for (const TimedKernel& call : position.kernels.calls) {
      if (!call.changes.empty()) position.decisions[call.id] = decisions.at(call.id);
    }
    return position;
  }

  void try_forcing(const FusionPolicy::ForcedChoices& insisted, std::string subject,
                   std::array<std::string, 2> labels) {
    if (!benchmarker_.has_time(kFusionShare)) return;
    SearchState next = plan(best_.decisions, insisted);
    const Comparison comparison = comparison_between(best_.kernels, next.kernels);
    benchmarker_.prepare({&comparison, 1});
    if (benchmarker_.candidate_wins({comparison, "", std::move(subject), std::move(labels)})) best_ = std::move(next);
  }

  static void reverse(Decisions& decisions, const std::string& id, const FusionPolicy::Choice& choice) {
    decisions[id] = {choice.subject, FusionPolicy::label(choice.kind, !choice.is_fused)};
  }

  /// The best plan with one answer reversed.
  SearchState reversed(const std::string& id) const {
    Decisions decisions = best_.decisions;
    reverse(decisions, id, best_.choices.at(id));
    SearchState next = plan(decisions);
    for (int i = 0; i < kMaxFollowUps && comparison_between(best_.kernels, next.kernels)[1].calls.empty(); ++i) {
      const auto rank = [&](const auto& entry) {
        const auto& [other, choice] = entry;
        const bool is_new_merge =
            choice.kind == FusionPolicy::Kind::Merge && choice.is_fused && !best_.choices.contains(other);
        return is_new_merge ? choice.order : -1;
      };
      const auto last = std::ranges::max_element(next.choices, {}, rank);
      if (rank(*last) < 0) break;
      reverse(decisions, last->first, last->second);
      next = plan(decisions);
    }
    return next;
  }

  /// Tries the open choices that have the most at stake. False if there are none.
  bool try_reversals() {
    const double negligible = kNegligibleShare * best_.kernels.predicted_seconds();
    std::vector<std::string> ids;
    for (const auto& [id, choice] : best_.choices) {
      if (!settled_.contains(id) && choice.impact > negligible) ids.push_back(id);
    }
    std::ranges::stable_sort(ids, std::greater(), [&](const std::string& id) { return best_.choices.at(id).impact; });
    ids.resize(std::min(ids.size(), batch_size()));

    std::vector<SearchState> positions(ids.size());
    run_in_parallel(
        ids.size(), [&](size_t i) { positions[i] = reversed(ids[i]); }, settings_.interruption);
    std::vector<Comparison> comparisons;
    for (const SearchState& next : positions) comparisons.push_back(comparison_between(best_.kernels, next.kernels));
    benchmarker_.prepare(comparisons);
    for (size_t i = 0; i < ids.size(); ++i) {
      settled_.insert(ids[i]);
      const FusionPolicy::Choice& choice = best_.choices.at(ids[i]);
      const std::array<std::string, 2> labels{FusionPolicy::label(choice.kind, choice.is_fused),
                                              FusionPolicy::label(choice.kind, !choice.is_fused)};
      if (benchmarker_.candidate_wins({comparisons[i], ids[i], choice.subject, labels})) {
        // The other moves were made from the plan that this one replaces.
        best_ = std::move(positions[i]);
        break;
      }
    }
    return !ids.empty();
  }

  /// Changes the schedule of the costliest kernel that has not had its turn, for as long as that helps. False if there
  /// is no such kernel.
  bool try_schedules() {
    std::map<std::string, double> impacts;
    for (const TimedKernel& call : best_.kernels.calls) {
      if (call.instance != nullptr && !settled_.contains(call.id))
        impacts[call.id] += static_cast<double>(call.count()) * call.predicted_seconds();
    }
    const double negligible = kNegligibleShare * best_.kernels.predicted_seconds();
    std::erase_if(impacts, [&](const auto& entry) { return entry.second < negligible; });
    if (impacts.empty()) return false;
    const std::string id = std::ranges::max_element(impacts, {}, &decltype(impacts)::value_type::second)->first;
    settled_.insert(id);

    const TimedKernel& call = *std::ranges::find(best_.kernels.calls, id, &TimedKernel::id);
    const std::string subject = text("schedule of ", join(call.ops));
    // A change that has lost is not tried again after another has won.
    std::set<std::string> tried;
    std::set<std::string> seen{to_text(call.instance->schedule(call.changes).value())};
    while (benchmarker_.has_time()) {
      std::vector<std::pair<std::string, std::string>> moves;  // all changes, and the last of them
      std::vector<Comparison> comparisons;
      for (const std::string& changes : call.instance->further_changes(call.changes)) {
        const std::string last =
            changes.substr(call.changes.empty() ? 0 : call.changes.size() + kChangeSeparator.size());
        if (moves.size() == batch_size() || tried.contains(last) ||
            seen.contains(to_text(call.instance->schedule(changes).value())))
          continue;
        moves.emplace_back(changes, last);
        comparisons.push_back(comparison_between(best_.kernels, rescheduled(id, changes)));
      }
      if (moves.empty()) break;
      benchmarker_.prepare(comparisons);
      for (size_t i = 0; i < moves.size(); ++i) {
        const auto& [changes, last] = moves[i];
        tried.insert(last);
        if (!benchmarker_.candidate_wins({comparisons[i], id, subject, {call.changes, changes}})) continue;
        seen.insert(to_text(call.instance->schedule(changes).value()));
        best_.decisions[id] = {subject, changes};
        for (TimedKernel& each : best_.kernels.calls) {
          if (each.id == id) each.changes = changes;
        }
        break;
      }
    }
    return true;
  }

  Candidate rescheduled(const std::string& id, const std::string& changes) const {
    Candidate kernels = best_.kernels;
    for (TimedKernel& call : kernels.calls) {
      if (call.id == id) call.changes = changes;
    }
    return kernels;
  }

  const Graph& graph_;
  const CompileOptions& options_;
  const Settings& settings_;
  Benchmarker benchmarker_;
  SearchState best_;
  /// The choices and the kernels that have had their turn.
  std::set<std::string> settled_;
};

std::string to_lines(const Decisions& decisions) {
  std::string lines;
  for (const auto& [id, decision] : decisions) lines += text(id, '\n', decision.choice, '\n', decision.subject, '\n');
  return lines;
}

Decisions from_lines(const std::string& lines) {
  Decisions decisions;
  std::istringstream stream(lines);
  for (std::string id; std::getline(stream, id);)
    std::getline(std::getline(stream, decisions[id].choice), decisions[id].subject);
  return decisions;
}

}  // namespace

Decisions search(const Graph& graph, const CompileOptions& options, const Settings& settings) {
  const std::string machine =
      text("Fusile " FUSILE_VERSION " on ", hardware_of(graph, options.targets), ", ", settings.threads, " threads");
  const auto spell = [](std::optional<bool> answer) { return !answer ? '-' : *answer ? '1' : '0'; };
  // A search that ran out of time is kept too. One that is given more goes on where it ended, by the kept comparisons.
  const std::string key =
      text("search ", machine, ' ', identity_of(graph), ' ', std::to_string(settings.seconds), ' ',
           static_cast<int>(options.matmul), spell(settings.model.merges), spell(settings.model.values));
  if (const std::optional<std::string> kept = settings.cache.find(key)) return from_lines(*kept);

  bool has_failed = false;
  Settings watched = settings;
  watched.on_measured = [&](const Measurement& measurement) {
    has_failed |= !measurement.failure.empty();
    settings.on_measured(measurement);
  };
  CompileOptions quiet = options;
  quiet.dumps = false;
  Decisions decisions = Search(graph, quiet, watched, machine).run();
  // The next process may have the memory that this one lacked.
  if (!has_failed) settings.cache.store(key, to_lines(decisions));
  return decisions;
}

}  // namespace fusile::autotune
