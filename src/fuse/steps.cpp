#include "fuse/steps.h"

#include <algorithm>
#include <map>

namespace fusile {
namespace {

void order_by_memory(Steps& steps, const Graph& graph, const BufferAssignment& assignment) {
  std::vector<std::vector<int>> writers(assignment.storages.size());
  for (int step = 0; step < steps.values.size(); ++step) {
    const ValueId value = steps.values[step];
    if (!graph[value].is<op::Call>()) writers[assignment.places[value].storage].push_back(step);
  }
  for (ValueId value = 0; value < graph.size(); ++value) {
    if (!graph[value].is<op::Result>() || assignment.places[value].storage < 0) continue;
    const auto call = std::ranges::lower_bound(steps.values, graph[value].operands[0]);
    writers[assignment.places[value].storage].push_back(static_cast<int>(call - steps.values.begin()));
  }

  const auto precede_next_version = [&](int step, StorageId storage) {
    if (assignment.storages[storage].next < 0) return;
    for (const int writer : writers[assignment.storages[storage].next]) steps.dependencies.add(step, writer);
  };
  for (StorageId storage = 0; storage < writers.size(); ++storage) {
    for (const int writer : writers[storage]) precede_next_version(writer, storage);
  }
  for (int step = 0; step < steps.values.size(); ++step) {
    const auto read_directly = [&](StorageId storage) {
      for (const int writer : writers[storage]) steps.dependencies.add(writer, step);
      precede_next_version(step, storage);
    };
    const auto read = [&](const Place& place) {
      read_directly(place.storage);
      std::ranges::for_each(assignment.storages[place.storage].viewed, read_directly);
    };
    for (const ValueId value : steps.loads[step]) read(assignment.places[value]);
    if (const auto call = assignment.calls.find(steps.values[step]); call != assignment.calls.end()) {
      std::ranges::for_each(call->second, read);
    }
  }
}

/// The ids of the symbolic sizes that a step needs, to allocate its results too.
std::set<int> sizes_used(const Graph& graph, const BufferAssignment& assignment, const std::vector<ValueId>& values,
                         std::vector<Place> places) {
  std::set<int> ids;
  const auto note = [&](const Expr& expr) {
    for (const Expr& variable : variables(expr)) {
      if (variable.role() == Role::Size) ids.insert(variable.id());
    }
  };
  for (const ValueId value : values) {
    Node node = graph[value];
    for_each_expr(node, note);
    if (assignment.places[value].storage >= 0) places.push_back(assignment.places[value]);
  }
  for (const Place& place : places) {
    std::ranges::for_each(place.sizes, note);
    std::ranges::for_each(place.layout.strides, note);
    note(place.layout.offset);
    note(assignment.storages[place.storage].elements);
  }
  return ids;
}

/// Calls with effects keep their order, but for waits. A step that uses a data-dependent size waits for the call that
/// binds it, and for the assertions about it that the user's program has made by then.
void order_by_effects(Steps& steps, const Graph& graph, const BufferAssignment& assignment,
                      const Extractor& extractor) {
  std::map<int, int> binders;
  std::map<ValueId, int> effects;
  for (int step = 0; step < steps.values.size(); ++step) {
    const auto* call = graph[steps.values[step]].as<op::Call>();
    if (call == nullptr) continue;
    for (const int id : call->sizes_bound) binders[id] = step;
    if (call->waits) steps.dependencies.postpone(step);
    if (!call->has_effects || call->waits) continue;
    if (!effects.empty()) steps.dependencies.add(effects.rbegin()->second, step);
    effects[steps.values[step]] = step;
  }
  if (binders.empty()) return;

  for (int step = 0; step < steps.values.size(); ++step) {
    const ValueId value = steps.values[step];
    std::set<int> ids;
    if (graph[value].is<op::Call>()) {
      ids = sizes_used(graph, assignment, {value}, assignment.calls.at(value));
    } else {
      BackwardSlice slice = extractor.backward_slice({&value, 1});
      slice.computed.insert(slice.computed.end(), slice.loaded.begin(), slice.loaded.end());
      ids = sizes_used(graph, assignment, slice.computed, {});
    }
    for (const int id : ids) {
      const auto binder = binders.find(id);
      if (binder == binders.end()) continue;
      steps.dependencies.add(binder->second, step);
      const auto next_effect = effects.lower_bound(assignment.original_of(graph, value));
      if (next_effect != effects.begin()) steps.dependencies.add(std::prev(next_effect)->second, step);
    }
  }
}

}  // namespace

Steps find_steps(const Graph& graph, const BufferAssignment& assignment, const std::vector<bool>& roots) {
  const Extractor extractor(graph, assignment, roots);
  std::vector<ValueId> values;
  std::vector<std::vector<ValueId>> loads;
  std::vector<int> positions;
  for (ValueId value = 0; value < graph.size(); ++value) {
    if (!roots[value] && !assignment.calls.contains(value)) continue;
    values.push_back(value);
    loads.push_back(roots[value] ? extractor.backward_slice({&value, 1}).loaded : std::vector<ValueId>());
    positions.push_back(assignment.position_of(graph, value));
  }
  Steps steps{std::move(values), std::move(loads), Dependencies(positions)};
  order_by_memory(steps, graph, assignment);
  order_by_effects(steps, graph, assignment, extractor);
  return steps;
}

}  // namespace fusile
