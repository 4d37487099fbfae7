#include "fuse/plan/probes.h"

#include <set>

namespace fusile {

ProbeFinder::ProbeFinder(const Graph& graph, const BufferAssignment& assignment)
    : graph_(graph), assignment_(assignment) {
  for (int number = 0; number < graph.signature.probes.size(); ++number) {
    const ValueId value = graph.signature.probes[number];
    watchers_.emplace(value, number);
    if (graph[value].is<op::View>()) watchers_.emplace(graph[value].operands[0], number);
  }
  for (ValueId value = 0; value < graph.size() && !watchers_.empty(); ++value) {
    if (graph[value].is<op::Result>() && assignment.places[value].storage >= 0)
      results_.emplace(graph[value].operands[0], value);
  }
}

void ProbeFinder::add(ValueId value, const Place& place, Plan& plan) const {
  for (auto [watcher, end] = watchers_.equal_range(value); watcher != end; ++watcher) {
    const ValueId watched = graph_.signature.probes[watcher->second];
    const std::optional<Place> seen = watched == value ? place : view_of(place, graph_[watched]);
    if (seen) plan.probes.push_back({plan.steps.size(), watcher->second, *seen});
  }
}

void ProbeFinder::after_call(ValueId call, Plan& plan) const {
  for (auto [result, end] = results_.equal_range(call); result != end; ++result)
    add(result->second, assignment_.places[result->second], plan);
}

void ProbeFinder::after_kernel(std::span<const ValueId> roots, std::span<const Place> buffers, Plan& plan) const {
  if (watchers_.empty()) return;
  std::set<StorageId> touched;
  for (const Place& place : buffers) touched.insert(place.storage);
  for (ValueId value : roots) {
    const Place& place = assignment_.places[value];
    if (!touched.contains(place.storage)) continue;
    // Updates complete the Scatter that follows them, and a Copy holds its operand.
    add(graph_[value].is<op::Updates>() ? value + 1 : value, place, plan);
    while (graph_[value].applies(ScalarOp::Copy)) {
      value = graph_[value].operands[0];
      add(value, place, plan);
    }
  }
}

}  // namespace fusile
