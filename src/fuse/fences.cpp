// Fusion computes a value late, inside its user's kernel, or early, beside a sibling. Either keeps memory alive that
// eager would have freed or not yet allocated. In
//
//   a = x @ u, b = x @ v, s = a + b, c = x @ w, t = s + c, | d = x @ y, total = t + d
//
// one kernel for all sums needs every product at once. With a fence at the bar, t is stored, and a, b and c are freed.
#include "fuse/fences.h"

#include <algorithm>
#include <map>
#include <numeric>

namespace fusile {
namespace {

/// A plan may use this much more than eager: a part of eager's peak, and some bytes.
constexpr int64_t kSparePart = 4;
constexpr int64_t kSpareBytes = int64_t{16} << 20;

/// The graph run as the user wrote it: each operator's result is in memory from when it is made until its last use.
class EagerRun {
 public:
  EagerRun(const Graph& graph, const BufferAssignment& assignment)
      : assignment_(assignment), is_result_(assignment.first_appended), last_use_(assignment.first_appended, -1) {
    const ValueId end = assignment.first_appended;
    for (ValueId value = 0; value < end; ++value) {
      const Node& node = graph[value];
      if (node.eager_strides || node.origin < 0 || node.is<op::Result>()) is_result_[base_of(graph, value)] = true;
    }
    find_recomputed(graph);
    for (const GraphSignature::Output& output : graph.signature.outputs) last_use_[output.value] = end;
    for (const GraphSignature::Mutation& mutation : graph.signature.mutations)
      last_use_[mutation.value] = mutation.value;
    for (ValueId value = end - 1; value >= 0; --value) {
      const bool is_call = assignment.calls.contains(value);
      if (last_use_[value] < 0 && !is_call) continue;
      // A call's operands outlast the making of its results.
      const bool ends_use = is_result_[value] && !graph[value].is<op::Call>();
      const ValueId until = ends_use ? value : std::max(last_use_[value], value);
      for (const ValueId operand : graph[value].operands) last_use_[operand] = std::max(last_use_[operand], until);
    }
  }

  bool is_result(ValueId value) const { return is_result_[value]; }
  ValueId last_use(ValueId value) const { return last_use_[value]; }

  /// The memory that the value would take up: none if it is an input's, or has no place.
  StorageId memory_of(ValueId value) const {
    const StorageId storage = assignment_.places[value].storage;
    if (storage < 0 || assignment_.storages[storage].kind == Storage::Kind::Input) return -1;
    return assignment_.storages[storage].memory;
  }

  /// By node: the bytes in use while it is computed.
  std::vector<int64_t> bytes_in_use() const {
    std::map<StorageId, std::pair<ValueId, ValueId>> lifetimes;
    for (ValueId value = 0; value < std::ssize(last_use_); ++value) {
      if (!is_result_[value] || last_use_[value] < 0 || memory_of(value) < 0 || is_recomputed_[value]) continue;
      ValueId& last = lifetimes.try_emplace(memory_of(value), value, value).first->second.second;
      last = std::max(last, last_use_[value]);
    }
    std::vector<int64_t> bytes(last_use_.size() + 2);
    for (const auto& [memory, lifetime] : lifetimes) {
      bytes[lifetime.first] += assignment_.storages[memory].hinted_bytes();
      bytes[lifetime.second + 1] -= assignment_.storages[memory].hinted_bytes();
    }
    std::partial_sum(bytes.begin(), bytes.end(), bytes.begin());
    return bytes;
  }

 private:
  /// A backward computes some of the forward's results again from one saved input. Eager's holds only one of the two.
  /// Other graphs are at worst held to a lower peak than eager's.
  void find_recomputed(const Graph& graph) {
    constexpr ValueId kNone = -1;
    constexpr ValueId kSeveral = -2;
    std::vector<ValueId> sources;
    for (ValueId value = 0; value < std::ssize(last_use_); ++value) {
      const Node& node = graph[value];
      ValueId source = node.is<op::Input>() ? value : node.is<op::Apply>() || is_factory(node) ? kNone : kSeveral;
      for (const ValueId operand : node.operands) {
        if (sources[operand] != kNone)
          source = source == kNone || source == sources[operand] ? sources[operand] : kSeveral;
      }
      sources.push_back(source);
      is_recomputed_.push_back(source >= 0);
    }
    for (const GraphSignature::Output& output : graph.signature.outputs) is_recomputed_[output.value] = false;
  }

  const BufferAssignment& assignment_;
  std::vector<bool> is_result_;
  std::vector<bool> is_recomputed_;
  std::vector<ValueId> last_use_;  ///< -1 for a value that nothing uses
};

/// By node: the bytes of the memory that the fusion first writes for it.
std::vector<int64_t> bytes_allocated(const Graph& graph, const BufferAssignment& assignment, const Fusion& fusion,
                                     const EagerRun& eager) {
  std::vector<bool> is_touched(assignment.storages.size());
  for (const FusedStep& step : fusion.steps) {
    for (const Place& place : step.buffers) is_touched[assignment.storages[place.storage].memory] = true;
  }
  std::map<StorageId, ValueId> first_writers;
  for (ValueId value = 0; value < graph.size(); ++value) {
    const StorageId memory = eager.memory_of(value);
    if (memory < 0 || !(is_touched[memory] || graph[value].is<op::Result>())) continue;
    const ValueId writer = assignment.position_of(graph, value);
    ValueId& first = first_writers.try_emplace(memory, writer).first->second;
    first = std::min(first, writer);
  }
  std::vector<int64_t> bytes(assignment.first_appended);
  for (const auto& [memory, writer] : first_writers) bytes[writer] += assignment.storages[memory].hinted_bytes();
  return bytes;
}

}  // namespace

std::vector<ValueId> place_fences(const Graph& graph, const BufferAssignment& assignment, const Fusion& fusion,
                                  int64_t peak) {
  // What is small at the example's sizes need not stay so.
  const bool is_static = std::ranges::all_of(assignment.storages,
                                             [](const Version& each) { return each.elements.constant().has_value(); });
  const int64_t spare_bytes = is_static ? kSpareBytes : 0;
  if (peak <= spare_bytes) return {};
  const EagerRun eager(graph, assignment);
  const std::vector<int64_t> in_use = eager.bytes_in_use();
  const int64_t eager_peak = std::ranges::max(in_use);
  const int64_t budget = eager_peak + eager_peak / kSparePart + spare_bytes;
  if (peak <= budget) return {};

  // Between two fences, fusion may keep all that is allocated alive at once.
  const std::vector<int64_t> allocated = bytes_allocated(graph, assignment, fusion, eager);
  std::vector<ValueId> fences;
  ValueId operator_start = 0;
  int64_t held = 0;
  int64_t operator_bytes = 0;
  for (ValueId value = 0; value < assignment.first_appended; ++value) {
    const Node& node = graph[value];
    if (value > 0 && !node.is<op::Result>() && !node.is<op::Scatter>() &&
        (node.origin < 0 || node.origin != graph[value - 1].origin)) {
      operator_start = value;
      operator_bytes = 0;
    }
    held += allocated[value];
    operator_bytes += allocated[value];
    if (held <= budget || operator_start == (fences.empty() ? 0 : fences.back())) continue;
    fences.push_back(operator_start);
    held = in_use[operator_start] + operator_bytes;
  }
  return fences;
}

BufferAssignment staged_at_fences(const Graph& graph, BufferAssignment assignment, std::span<const ValueId> fences) {
  const EagerRun eager(graph, assignment);
  // By value: when eager frees the first of the temporaries that computing it would load.
  std::vector<ValueId> first_freed(assignment.first_appended, graph.size());
  for (ValueId value = 0; value < assignment.first_appended; ++value) {
    for (const ValueId operand : graph[value].operands)
      first_freed[value] = std::min(first_freed[value], first_freed[operand]);
    Materialization& materialization = assignment.materialization[value];
    const auto later = std::ranges::upper_bound(fences, eager.last_use(value));
    const ValueId last_fence = later == fences.begin() ? -1 : *std::prev(later);
    const bool holds_memory = value < last_fence && first_freed[value] < last_fence;
    if (holds_memory && materialization == Materialization::Optional && eager.is_result(value) &&
        eager.memory_of(value) >= 0)
      materialization = Materialization::Staged;
    if (materialization != Materialization::Optional || accumulates(graph[value]))
      first_freed[value] = eager.memory_of(value) < 0 ? graph.size() : eager.last_use(value);
  }
  return assignment;
}

}  // namespace fusile
