// In a functional graph, `cache[2, :, 5:7] = key` reads
//
//   layer  = cat(cache[2, :, :5], key, cache[2, :, 7:])     a partial edit, at the place of cache[2]
//   cache' = cat(cache[:2], layer[None], cache[3:])         a whole one, which has nothing left to write
//
// Starting from the input's final value at the input's place, each piece is asked whether it already lies in its slice.
#include "graph/edits.h"

#include <algorithm>
#include <optional>

#include "graph/placer.h"

namespace fusile {
namespace {

/// How deep partial edits may nest within one whole one.
constexpr int kMaxNesting = 64;

bool is_edit(const Node& node) { return node.is<op::Cat>() || node.is<op::Scatter>() || overwritten_operand(node); }

/// Some edits, and the earlier state of the whole input that they start from.
struct Chain {
  ValueId start;
  std::vector<std::pair<ValueId, Edit>> edits = {};
};

class ChainFinder {
 public:
  ChainFinder(const Graph& graph, ValueId input)
      : graph_(graph),
        input_(input),
        whole_{-1, graph[input].dtype, graph[input].sizes, {graph[input].as<op::Input>()->strides, 0}} {}

  /// The edits that lead from the input to `value`, or none.
  std::map<ValueId, Edit> find(ValueId value) const {
    std::map<ValueId, Edit> edits;
    while (value != input_) {
      const std::optional<Chain> chain = is_edit(graph_[value]) ? edit_at(value, whole_, 0) : held_at(value, whole_, 0);
      if (!chain) return {};
      for (const auto& edit : chain->edits) {
        if (!edits.insert(edit).second) return {};
      }
      value = chain->start;
    }
    return edits;
  }

 private:
  std::optional<Chain> held_at(ValueId value, const Place& place, int nesting) const {
    const Node& node = graph_[value];
    const ValueId base = base_of(graph_, value);
    if (nesting > kMaxNesting || (base != input_ && !is_edit(graph_[base]))) return {};
    if (graph_[base].sizes == whole_.sizes) {
      const std::optional<Place> seen = base == value ? whole_ : view_of(whole_, node);
      return seen && same_elements(*seen, place.layout) ? std::optional(Chain{base}) : std::nullopt;
    }
    const std::optional<Place> inner = base == value ? place : operand_place(node, graph_[base], place);
    return inner ? edit_at(base, *inner, nesting + 1) : std::nullopt;
  }

  std::optional<Chain> edit_at(ValueId value, const Place& place, int nesting) const {
    const Node& node = graph_[value];
    if (node.is<op::Result>()) return overwritten_at(value, place, nesting);
    const std::vector<Place> places = node.is<op::Cat>() ? piece_places(graph_, node, place) : std::vector{place};
    Edit edit{input_, place, std::vector<bool>(node.operands.size())};
    std::optional<Chain> result;
    for (size_t k = 0; k < places.size(); ++k) {
      const std::optional<Chain> chain = held_at(node.operands[k], places[k], nesting);
      if (!chain || (result && result->start != chain->start)) continue;
      edit.kept[k] = true;
      if (!result) result = Chain{chain->start};
      result->edits.insert(result->edits.end(), chain->edits.begin(), chain->edits.end());
    }
    if (result) result->edits.emplace_back(value, std::move(edit));
    return result;
  }

  std::optional<Chain> overwritten_at(ValueId value, const Place& place, int nesting) const {
    const Node& node = graph_[value];
    if (!same_strides(place.sizes, place.layout.strides, node.as<op::Result>()->strides)) return {};
    const ValueId old_contents = graph_[node.operands[0]].operands[*overwritten_operand(node)];
    std::optional<Chain> chain = held_at(old_contents, place, nesting);
    if (chain) chain->edits.emplace_back(value, Edit{input_, place, {false}});
    return chain;
  }

  const Graph& graph_;
  ValueId input_;
  Place whole_;
};

struct Use {
  ValueId user;
  int operand;
};

/// By value: its live uses, and those of its views.
std::vector<std::vector<Use>> uses_through_views(const Graph& graph, std::span<const int> uses) {
  std::vector<std::vector<Use>> result(graph.size());
  for (ValueId value = 0; value < graph.size(); ++value) {
    if (uses[value] == 0 || graph[value].is<op::View>()) continue;
    for (int k = 0; k < graph[value].operands.size(); ++k)
      result[base_of(graph, graph[value].operands[k])].push_back({value, k});
  }
  return result;
}

/// The readers of all states of the input, unless one of them comes after its state is gone.
std::optional<std::vector<ValueId>> timely_readers(const Graph& graph, ValueId input,
                                                   const std::map<ValueId, Edit>& edits,
                                                   const std::vector<std::vector<Use>>& uses) {
  const auto outlives_its_step = [&](ValueId user) {
    return graph[user].is<op::Reinterpret>() || std::ranges::any_of(uses[user], [&](const Use& use) {
             const auto* result = graph[use.user].as<op::Result>();
             return result != nullptr && result->may_alias;
           });
  };
  std::vector<ValueId> states{input};
  for (const auto& [value, edit] : edits) states.push_back(value);
  std::vector<ValueId> readers;
  ValueId deadline = graph.size();
  std::ranges::reverse(states);
  for (const ValueId state : states) {
    for (const auto [user, operand] : uses[state]) {
      const auto edit = edits.find(user);
      if (edit != edits.end() && edit->second.kept[operand]) continue;
      if (deadline < graph.size() && (user > deadline || outlives_its_step(user))) return {};
      if (deadline < graph.size()) readers.push_back(user);
    }
    if (state != input && edits.at(state).writes()) deadline = state;
  }
  return readers;
}

}  // namespace

std::optional<int> overwritten_operand(const Node& node) {
  const auto* result = node.as<op::Result>();
  return result != nullptr && result->position < 0 ? std::optional(~result->position) : std::nullopt;
}

Edits find_edits(const Graph& graph, std::span<const int> uses) {
  Edits result;
  if (graph.contract.mutations.empty()) return result;
  const std::vector<std::vector<Use>> users = uses_through_views(graph, uses);
  for (const auto [input, value] : graph.contract.mutations) {
    std::map<ValueId, Edit> edits = ChainFinder(graph, input).find(value);
    const auto is_taken = [&](const auto& edit) { return result.by_value.contains(edit.first); };
    if (edits.empty() || std::ranges::any_of(edits, is_taken)) continue;
    const auto readers = timely_readers(graph, input, edits, users);
    if (!readers) continue;
    result.by_value.merge(edits);
    result.inputs.insert(input);
    result.readers.insert(result.readers.end(), readers->begin(), readers->end());
  }
  return result;
}

}  // namespace fusile
