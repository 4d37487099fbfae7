#include "fuse/extract.h"

#include <algorithm>
#include <map>
#include <set>

#include "fuse/canonical.h"
#include "fuse/materialize.h"

namespace fusile {
namespace {

/// Notes which inputs each output overwrites.
std::optional<Refusal> find_overlaps(Extract& extract, const BufferAssignment& assignment) {
  const size_t inputs = extract.buffers.size() - extract.group.outputs.size();
  const auto memory_of = [&](StorageId id) { return assignment.storages[id].memory; };
  std::map<StorageId, std::vector<size_t>> writers;  // by memory
  for (size_t i = inputs; i < extract.buffers.size(); ++i) writers[memory_of(extract.buffers[i].storage)].push_back(i);

  const Refusal clash{"one needs the memory that the other writes"};
  for (int other = 0; other < extract.buffers.size(); ++other) {
    const Place& place = extract.buffers[other];
    const auto& storage = assignment.storages[place.storage];
    for (const StorageId viewed : storage.viewed) {
      if (!writers[memory_of(viewed)].empty()) return clash;
    }
    for (const size_t writer : writers[storage.memory]) {
      const Place& written = extract.buffers[writer];
      if (other >= inputs && place.storage == written.storage) continue;
      if (other >= inputs || storage.next != written.storage || byte_size(place.dtype) != byte_size(written.dtype)) {
        return clash;
      }
      extract.group.outputs[writer - inputs].overlaps.push_back({other, place.layout.offset - written.layout.offset});
    }
  }
  return {};
}

}  // namespace

Extractor::Extractor(const Graph& graph, const BufferAssignment& assignment, const std::vector<bool>& roots)
    : graph_(graph), assignment_(assignment), roots_(roots) {}

BackwardSlice Extractor::backward_slice(std::span<const ValueId> members) const {
  std::set<ValueId> seen(members.begin(), members.end());
  std::vector<ValueId> pending(members.begin(), members.end());
  BackwardSlice slice;
  while (!pending.empty()) {
    const ValueId value = pending.back();
    pending.pop_back();
    const bool is_loaded = assignment_.materialization[value] == Materialization::Given ||
                           (roots_[value] && !std::ranges::binary_search(members, value));
    (is_loaded ? slice.loaded : slice.computed).push_back(value);
    if (is_loaded) continue;
    for (const ValueId operand : graph_[value].operands) {
      if (seen.insert(operand).second) pending.push_back(operand);
    }
  }
  std::ranges::sort(slice.computed);
  std::ranges::sort(slice.loaded);
  return slice;
}

std::variant<Extract, Refusal> Extractor::extract(std::span<const ValueId> members,
                                                  std::span<const ValueId> stored) const {
  const BackwardSlice slice = backward_slice(members);
  std::map<ValueId, int> uses;
  for (const ValueId value : slice.computed) {
    for (const ValueId operand : graph_[value].operands) ++uses[operand];
  }

  Extract extract;
  Graph& graph = extract.group.graph;
  std::map<ValueId, ValueId> renamed;
  const auto load = [&](ValueId value, const Place& place) {
    renamed[value] = graph.size();
    Shape strides = place.layout.strides;
    for (size_t dim = 0; dim < strides.size(); ++dim) strides[dim] = place.sizes[dim] == 1 ? 0 : strides[dim];
    graph.nodes.push_back({op::Input{graph.size(), strides}, place.dtype, graph_[value].device, place.sizes});
    extract.buffers.push_back(place);
  };
  // A tensor that is only seen through one strided view is loaded as that view. Its offset is then part of the
  // pointer, and kernels that differ in nothing else are one kernel.
  std::map<ValueId, std::pair<ValueId, Place>> sole_views;
  for (const ValueId value : slice.computed) {
    const Node& node = graph_[value];
    if (!node.is<op::View>() || uses[node.operands[0]] > 1 ||
        !std::ranges::binary_search(slice.loaded, node.operands[0]))
      continue;
    if (auto place = view_of(assignment_.places[node.operands[0]], node))
      sole_views[node.operands[0]] = {value, *place};
  }
  if (members.size() > 1 && slice.loaded.size() + slice.computed.size() - sole_views.size() > kMaxGroupNodes) {
    return Refusal{"the kernel would be too large"};
  }
  for (const ValueId value : slice.loaded) {
    const auto view = sole_views.find(value);
    view != sole_views.end() ? load(view->second.first, view->second.second) : load(value, assignment_.places[value]);
  }
  for (const ValueId value : slice.computed) {
    if (!renamed.try_emplace(value, graph.size()).second) continue;
    const Node& node = graph_[value];
    graph.nodes.push_back({node.op, node.dtype, node.device, node.sizes, node.operands, {}, -1, node.regions});
    for (ValueId& operand : graph.nodes.back().operands) operand = renamed.at(operand);
  }
  for (const ValueId value : stored) {
    extract.group.outputs.push_back({renamed.at(value), assignment_.places[value].layout.strides});
    extract.buffers.push_back(assignment_.places[value]);
  }

  order_canonically(extract);
  if (auto refusal = find_overlaps(extract, assignment_)) return std::move(*refusal);
  renumber_sizes(extract);
  return extract;
}

}  // namespace fusile
