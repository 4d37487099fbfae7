// A local search over whole plans. A move reverses one default answer, or changes one knob of one schedule.
// Planning again under that decision gives a second legal plan, whatever else follows from it. Only the kernels in
// which the two differ are timed, and the move is kept if its side wins. A decision holds wherever its question comes
// up, so equal layers are decided at once.

#include <algorithm>
#include <set>
#include <sstream>

#include "support/text.h"
#include "tune/referee.h"

namespace fusile::tune {
namespace {

/// Fusion is settled first, but must leave the schedules their time. It gets what they leave.
constexpr double kFusionShare = 0.5;
/// Work that is less than this share of all the kernels' is not worth a decision.
constexpr double kNegligibleShare = 0.005;
/// A stored value may be merged back into its user, and each such merge must then be undone too.
constexpr int kMaxFollowUps = 3;

/// A plan, and how it came about.
struct Position {
  Decisions decisions;
  std::map<std::string, Judge::Question> questions;
  Side kernels;
};

/// How many moves are planned and compiled at once. After a win the rest are wasted, and all may outlast the time.
size_t batch_size() { return std::min(available_cores(), 8); }

class Search {
 public:
  Search(const Graph& graph, const Targets& targets, const Settings& settings, std::span<const RivalProducts> products,
         std::string machine)
      : graph_(graph),
        products_(products),
        targets_(targets),
        settings_(settings),
        referee_(settings, std::move(machine)),
        best_(plan({})) {}

  Decisions run() && {
    // One merge may gain nothing until others have been made, so the first moves make all at once.
    try_leaning({.merges = true}, "every merge", {"split", "fuse"});
    try_leaning({.merges = true, .values = true}, "every merge and value", {"store", "recompute"});
    while (referee_.has_time(kFusionShare) && try_reversals()) continue;
    while (referee_.has_time() && (try_schedules() || try_reversals())) continue;
    return std::move(best_.decisions);
  }

 private:
  /// Decisions that turn out to be of no consequence are dropped.
  Position plan(const Decisions& decisions, const Judge::Leaning& insisted = {}) const {
    Judge judge(decisions, settings_.model, insisted);
    Plan plan = make_judged_plan(choose_products(graph_, products_, judge), targets_, judge);
    plan.decisions = decisions;
    Position position{judge.overrulings(), judge.questions(), kernels_of(plan, targets_)};
    for (const Call& call : position.kernels.calls) {
      if (!call.changes.empty()) position.decisions[call.id] = decisions.at(call.id);
    }
    return position;
  }

  void try_leaning(const Judge::Leaning& insisted, std::string subject, std::array<std::string, 2> choices) {
    if (!referee_.has_time(kFusionShare)) return;
    Position next = plan(best_.decisions, insisted);
    const Contest contest = contest_between(best_.kernels, next.kernels);
    referee_.prepare({&contest, 1});
    if (referee_.challenger_wins({contest, "", std::move(subject), std::move(choices)})) best_ = std::move(next);
  }

  static void reverse(Decisions& decisions, const std::string& id, const Judge::Question& question) {
    decisions[id] = {question.subject, Judge::choice(question.kind, !question.went_together)};
  }

  /// The best plan with one answer reversed.
  Position reversed(const std::string& id) const {
    Decisions decisions = best_.decisions;
    reverse(decisions, id, best_.questions.at(id));
    Position next = plan(decisions);
    for (int i = 0; i < kMaxFollowUps && contest_between(best_.kernels, next.kernels)[1].calls.empty(); ++i) {
      const auto rank = [&](const auto& entry) {
        const auto& [other, question] = entry;
        const bool is_new_merge =
            question.kind == Judge::Kind::Merge && question.went_together && !best_.questions.contains(other);
        return is_new_merge ? question.order : -1;
      };
      const auto last = std::ranges::max_element(next.questions, {}, rank);
      if (rank(*last) < 0) break;
      reverse(decisions, last->first, last->second);
      next = plan(decisions);
    }
    return next;
  }

  /// Tries the open questions that have the most at stake. False if there are none.
  bool try_reversals() {
    const double negligible = kNegligibleShare * best_.kernels.predicted_seconds();
    std::vector<std::string> ids;
    for (const auto& [id, question] : best_.questions) {
      if (!settled_.contains(id) && question.stake > negligible) ids.push_back(id);
    }
    std::ranges::stable_sort(ids, std::greater(), [&](const std::string& id) { return best_.questions.at(id).stake; });
    ids.resize(std::min(ids.size(), batch_size()));

    std::vector<Position> positions(ids.size());
    run_in_parallel(
        ids.size(), [&](size_t i) { positions[i] = reversed(ids[i]); }, settings_.interruption);
    std::vector<Contest> contests;
    for (const Position& next : positions) contests.push_back(contest_between(best_.kernels, next.kernels));
    referee_.prepare(contests);
    for (size_t i = 0; i < ids.size(); ++i) {
      settled_.insert(ids[i]);
      const Judge::Question& question = best_.questions.at(ids[i]);
      const std::array<std::string, 2> choices{Judge::choice(question.kind, question.went_together),
                                               Judge::choice(question.kind, !question.went_together)};
      if (referee_.challenger_wins({contests[i], ids[i], question.subject, choices})) {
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
    std::map<std::string, double> stakes;
    for (const Call& call : best_.kernels.calls) {
      if (call.instance != nullptr && !settled_.contains(call.id))
        stakes[call.id] += static_cast<double>(call.count()) * call.predicted_seconds();
    }
    const double negligible = kNegligibleShare * best_.kernels.predicted_seconds();
    std::erase_if(stakes, [&](const auto& entry) { return entry.second < negligible; });
    if (stakes.empty()) return false;
    const std::string id = std::ranges::max_element(stakes, {}, &decltype(stakes)::value_type::second)->first;
    settled_.insert(id);

    const Call& call = *std::ranges::find(best_.kernels.calls, id, &Call::id);
    const std::string subject = text("schedule of ", join(call.ops));
    // A change that has lost is not tried again after another has won.
    std::set<std::string> tried;
    std::set<std::string> seen{to_text(call.instance->schedule(call.changes).value())};
    while (referee_.has_time()) {
      std::vector<std::pair<std::string, std::string>> moves;  // all changes, and the last of them
      std::vector<Contest> contests;
      for (const std::string& changes : call.instance->further_changes(call.changes)) {
        const std::string last =
            changes.substr(call.changes.empty() ? 0 : call.changes.size() + kChangeSeparator.size());
        if (moves.size() == batch_size() || tried.contains(last) ||
            seen.contains(to_text(call.instance->schedule(changes).value())))
          continue;
        moves.emplace_back(changes, last);
        contests.push_back(contest_between(best_.kernels, rescheduled(id, changes)));
      }
      if (moves.empty()) break;
      referee_.prepare(contests);
      for (size_t i = 0; i < moves.size(); ++i) {
        const auto& [changes, last] = moves[i];
        tried.insert(last);
        if (!referee_.challenger_wins({contests[i], id, subject, {call.changes, changes}})) continue;
        seen.insert(to_text(call.instance->schedule(changes).value()));
        best_.decisions[id] = {subject, changes};
        for (Call& each : best_.kernels.calls) {
          if (each.id == id) each.changes = changes;
        }
        break;
      }
    }
    return true;
  }

  Side rescheduled(const std::string& id, const std::string& changes) const {
    Side kernels = best_.kernels;
    for (Call& call : kernels.calls) {
      if (call.id == id) call.changes = changes;
    }
    return kernels;
  }

  const Graph& graph_;
  std::span<const RivalProducts> products_;
  const Targets& targets_;
  const Settings& settings_;
  Referee referee_;
  Position best_;
  /// The questions and the kernels that have had their turn.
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

Decisions search(const Graph& graph, const Targets& targets, const Settings& settings,
                 std::span<const RivalProducts> products) {
  const std::string machine =
      text("Fusile " FUSILE_VERSION " on ", hardware_of(graph, targets), ", ", settings.threads, " threads");
  const auto spell = [](std::optional<bool> answer) { return !answer ? '-' : *answer ? '1' : '0'; };
  // A search that ran out of time is kept too. One that is given more goes on where it ended, by the kept contests.
  const std::string key = text("search ", machine, ' ', identity_of(graph), ' ', std::to_string(settings.seconds), ' ',
                               spell(settings.model.merges), spell(settings.model.values));
  if (const std::optional<std::string> kept = settings.cache.find(key)) return from_lines(*kept);

  bool has_failed = false;
  Settings watched = settings;
  watched.on_measured = [&](const Measurement& measurement) {
    has_failed |= !measurement.failure.empty();
    settings.on_measured(measurement);
  };
  Decisions decisions = Search(graph, targets, watched, products, machine).run();
  // The next process may have the memory that this one lacked.
  if (!has_failed) settings.cache.store(key, to_lines(decisions));
  return decisions;
}

}  // namespace fusile::tune
