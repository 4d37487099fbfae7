// Lowered are taken in the program's order, with two exceptions. One that frees as much as it allocates runs as soon
// as it can, and one that can free nothing waits until it is needed:
//
//   a = f(x), b = g(x), sum(a), sum(b)   becomes   a = f(x), sum(a), b = g(x), sum(b)
#include "fuse/order.h"

#include <algorithm>
#include <set>
#include <utility>

namespace fusile {
namespace {

struct Launch {
  std::set<StorageId> blocks = {};  ///< the memory that it touches, but for inputs
  std::set<int> before = {};
  std::set<int> after = {};
};

struct Block {
  int64_t bytes = 0;
  bool is_output = false;
  bool is_allocated = false;
  std::set<int> users = {};  ///< the launches that have yet to touch it
};

/// The memory in use, as launches run.
class Ledger {
 public:
  Ledger(const std::vector<Launch>& launches, const BufferAssignment& assignment)
      : launches_(launches), blocks_(assignment.storages.size()) {
    for (int launch = 0; launch < launches.size(); ++launch) {
      for (const StorageId id : launches[launch].blocks) {
        blocks_[id].bytes = assignment.storages[id].hinted_bytes();
        blocks_[id].users.insert(launch);
      }
    }
    for (const Place& place : assignment.outputs) blocks_[assignment.storages[place.storage].memory].is_output = true;
  }

  int64_t peak() const { return peak_; }
  const Block& block(StorageId id) const { return blocks_[id]; }

  /// By how much the memory in use would be higher after the launch than before it.
  int64_t growth(int launch) const {
    int64_t bytes = 0;
    for (const StorageId id : launches_[launch].blocks) {
      const Block& block = blocks_[id];
      bytes += (block.is_allocated ? 0 : block.bytes) - (block.users.size() == 1 && !block.is_output ? block.bytes : 0);
    }
    return bytes;
  }

  void run(int launch) {
    int64_t during = in_use_;
    in_use_ += growth(launch);
    for (const StorageId id : launches_[launch].blocks) {
      if (!std::exchange(blocks_[id].is_allocated, true)) during += blocks_[id].bytes;
      blocks_[id].users.erase(launch);
    }
    peak_ = std::max(peak_, during);
  }

 private:
  const std::vector<Launch>& launches_;
  std::vector<Block> blocks_;
  int64_t in_use_ = 0;
  int64_t peak_ = 0;
};

class Orderer {
 public:
  Orderer(const std::vector<Launch>& launches, const BufferAssignment& assignment)
      : launches_(launches), ledger_(launches, assignment), has_run_(launches.size()) {
    for (const Launch& launch : launches) waiting_for_.push_back(launch.before.size());
    for (int launch = 0; launch < launches.size(); ++launch) {
      if (launches[launch].after.empty() || !launches[launch].before.empty()) demand(launch);
    }
  }

  const std::vector<int>& order() const { return order_; }
  int64_t peak() const { return ledger_.peak(); }

 private:
  /// Only launches that follow none are ever put off, so nothing further back is missing.
  void demand(int launch) {
    for (const int before : launches_[launch].before) run(before);
    run(launch);
  }

  void run(int first) {
    std::set<int> candidates{first};
    while (!candidates.empty()) {
      const int launch = candidates.extract(candidates.begin()).value();
      if (has_run_[launch] || waiting_for_[launch] > 0 || (launch != first && ledger_.growth(launch) > 0)) continue;
      has_run_[launch] = true;
      order_.push_back(launch);
      ledger_.run(launch);
      for (const int after : launches_[launch].after) {
        if (--waiting_for_[after] == 0) candidates.insert(after);
      }
      for (const StorageId id : launches_[launch].blocks) {
        if (const std::set<int>& users = ledger_.block(id).users; users.size() == 1) candidates.insert(*users.begin());
      }
    }
  }

  const std::vector<Launch>& launches_;
  Ledger ledger_;
  std::vector<bool> has_run_;
  std::vector<size_t> waiting_for_;
  std::vector<int> order_;
};

std::vector<Launch> describe(const std::vector<std::vector<int>>& members, const Fusion& fusion, const Graph& graph,
                             const BufferAssignment& assignment) {
  std::vector<Launch> launches(members.size());
  std::vector<int> launch_of(fusion.steps.size());
  std::vector<int> launch_of_call(graph.size());
  const auto touch = [&](int launch, const Place& place) {
    const Version& storage = assignment.storages[place.storage];
    if (storage.kind != Storage::Kind::Input && storage.dtype != DType::Opaque)
      launches[launch].blocks.insert(storage.memory);
  };
  for (int launch = 0; launch < members.size(); ++launch) {
    for (const int position : members[launch]) {
      const FusedStep& step = fusion.steps[position];
      launch_of[position] = launch;
      if (step.source == nullptr) launch_of_call[step.values[0]] = launch;
      for (const Place& place : step.source != nullptr ? step.buffers : assignment.calls.at(step.values[0]))
        touch(launch, place);
      for (const int before : step.predecessors) {
        launches[launch].before.insert(launch_of[before]);
        launches[launch_of[before]].after.insert(launch);
      }
    }
  }
  for (ValueId value = 0; value < graph.size(); ++value) {
    if (graph[value].is<op::Result>() && assignment.places[value].storage >= 0)
      touch(launch_of_call[graph[value].operands[0]], assignment.places[value]);
  }
  return launches;
}

}  // namespace

LaunchOrder order_for_memory(std::vector<std::vector<int>> launches, const Fusion& fusion, const Graph& graph,
                             const BufferAssignment& assignment) {
  const std::vector<Launch> described = describe(launches, fusion, graph, assignment);
  Ledger as_written(described, assignment);
  for (int launch = 0; launch < launches.size(); ++launch) as_written.run(launch);
  // Work that overlaps a collective stays where it is.
  const auto waits = [&](const auto& call) { return graph[call.first].template as<op::Call>()->waits; };
  if (std::ranges::any_of(assignment.calls, waits)) return {std::move(launches), as_written.peak()};
  const Orderer other(described, assignment);
  if (!is_clearly_lower(other.peak(), as_written.peak())) return {std::move(launches), as_written.peak()};

  LaunchOrder reordered{{}, other.peak()};
  for (const int launch : other.order()) reordered.launches.push_back(std::move(launches[launch]));
  return reordered;
}

}  // namespace fusile
