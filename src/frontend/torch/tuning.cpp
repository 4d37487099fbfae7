#include "frontend/torch/tuning.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "autotune/autotune.h"
#include "frontend/torch/host/host.h"
#include "fuse/cost.h"
#include "support/text.h"

namespace fusile::torch {
namespace {

using namespace nb::literals;

nb::dict record(const auto&... fields) {
  nb::dict dict;
  ((dict[fields.name_] = fields.value), ...);
  return dict;
}

nb::list as_records(const Decisions& decisions) {
  nb::list records;
  for (const auto& [id, decision] : decisions)
    records.append(record("id"_a = id, "subject"_a = decision.subject, "choice"_a = decision.choice));
  return records;
}

Decisions from_records(nb::handle records) {
  Decisions decisions;
  for (const nb::handle each : records) {
    decisions[nb::cast<std::string>(each["id"])] = {nb::cast<std::string>(each["subject"]),
                                                    nb::cast<std::string>(each["choice"])};
  }
  return decisions;
}

nb::object describe(const autotune::TimedKernel& call) {
  if (call.library != nullptr) return record("ops"_a = call.ops, "launches"_a = call.count());
  Features total{};
  for (const auto& [body, members, assumed] : call.instance->bundle.families) {
    const Features own = features_of(body);
    for (double Features::*each :
         {&Features::bytes, &Features::scattered_bytes, &Features::distant_bytes, &Features::work})
      total.*each += members * own.*each;
  }
  return record("ops"_a = call.ops, "launches"_a = call.count(), "group"_a = to_text(call.instance->bundle),
                "schedule"_a = to_text(call.instance->schedule(call.changes).value()), "bytes"_a = total.bytes,
                "scattered_bytes"_a = total.scattered_bytes, "distant_bytes"_a = total.distant_bytes,
                "work"_a = total.work);
}

nb::object describe(const autotune::Measurement& measurement) {
  const auto& [comparison, id, subject, choices, outcome, failure] = measurement;
  nb::list sides;
  for (const int side : {0, 1}) {
    nb::list kernels;
    for (const autotune::TimedKernel& call : comparison[side].calls) kernels.append(describe(call));
    sides.append(record("choice"_a = choices[side], "predicted_seconds"_a = comparison[side].predicted_seconds(),
                        "measured_seconds"_a = failure.empty() ? std::optional(outcome.seconds[side]) : std::nullopt,
                        "kernels"_a = kernels));
  }
  return record("id"_a = id, "subject"_a = subject, "accepted"_a = outcome.candidate_wins, "rounds"_a = outcome.rounds,
                "failure"_a = failure.empty() ? std::nullopt : std::optional(failure), "incumbent"_a = sides[0],
                "challenger"_a = sides[1]);
}

}  // namespace

Planner plan_with(nb::handle tuner, Interruption interruption) {
  return [tuner, interruption = std::move(interruption)](Graph graph, const CompileOptions& options) {
    const std::string identity = autotune::identity_of(graph);
    const std::string hardware = autotune::hardware_of(graph, options.targets);
    const nb::gil_scoped_acquire gil;
    const auto always_fuse = nb::cast<std::optional<bool>>(tuner.attr("always_fuse"));
    const FusionPolicy::ForcedChoices model{always_fuse, always_fuse};

    const auto search = [&](double seconds, nb::handle on_measured) {
      Decisions decisions;
      {
        const nb::gil_scoped_release without_gil;
        TorchHost host(false);
        const std::unique_ptr<autotune::Timer> timer = autotune::make_device_timer(host);
        const auto report = [&](const autotune::Measurement& measurement) {
          const nb::gil_scoped_acquire again;
          on_measured(describe(measurement));
        };
        // Plans are made on several threads, of which only this one may run Python's signal handlers.
        decisions = autotune::search(
            graph, {.targets = native_target, .matmul = options.matmul},
            {seconds, timer.get(), host.thread_count(), Cache::from_environment(), model, report, interruption});
      }
      return as_records(decisions);
    };
    const auto mostly_apply = [&](nb::handle records) {
      const Decisions decisions = from_records(records);
      const nb::gil_scoped_release without_gil;
      const CompileOptions quietly{options.targets, [] {}, options.matmul, false};
      return 2 * autotune::replay(graph, quietly, decisions, model).unapplied.size() < decisions.size();
    };
    const Decisions decisions = from_records(
        tuner.attr("decide")(identity, hardware, nb::cpp_function(search), nb::cpp_function(mostly_apply)));

    autotune::Replay replay = [&] {
      const nb::gil_scoped_release without_gil;
      return autotune::replay(std::move(graph), options, decisions, model);
    }();
    if (!replay.unapplied.empty()) tuner.attr("notice_unapplied")(as_records(replay.unapplied));
    return std::move(replay.plan);
  };
}

}  // namespace fusile::torch
