// A chain is followed from its last state backwards, a step at a time. That of a mutated input must reach the input.
// Any other ends at the first state that something still needs after the next write, and starts from a copy of that:
//
//   a = zeros, b = a with row 0, c = b with row 1, d = c with row 2, return b, d      c and d edit a copy of b
#include "bufferize/partial_updates.h"

#include "bufferize/placer.h"
#include "bufferize/update_step.h"
#include "graph/prologues.h"

namespace fusile {
namespace {

/// Up to this many writes of slices cost less as choices inside the kernels that read the result.
constexpr int kMaxFusedWrites = 4;
/// Each slice that joins others is compared with them all.
constexpr size_t kMaxJoinedSlices = 128;

/// The elements from the first of a place to its last, leaving out the strides that are multiples of `period`.
Expr reach_within(const Place& place, const Expr& period) {
  Shape sizes = place.sizes;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (exact_div(place.layout.strides[dim], period)) sizes[dim] = 1;
  }
  return span_of(sizes, place.layout.strides);
}

/// Whether `left` is proven to end before `right` begins: in all, or within every step along some dimension.
bool precedes(const Place& left, const Place& right) {
  const Expr distance = right.layout.offset - left.layout.offset;
  if (known_at_most(span_of(left.sizes, left.layout.strides), distance)) return true;
  return std::ranges::any_of(left.layout.strides, [&](const Expr& period) {
    if (period.range().min <= 1) return false;
    const Expr shift = mod(distance, period);
    return known_at_most(reach_within(left, period), shift) &&
           known_at_most(shift + reach_within(right, period), period);
  });
}

struct Use {
  ValueId user;
  int operand;
};

/// PartialUpdates of one tensor, as far back as they have been followed.
struct Chain {
  PartialUpdates::Target target;
  std::map<ValueId, PartialUpdate> edits = {};
  std::vector<ValueId> readers = {};
  /// The first of the edits that write.
  std::optional<ValueId> deadline = {};
};

class UpdateFinder {
 public:
  UpdateFinder(const Graph& graph, std::span<const int> uses)
      : graph_(graph), is_live_(uses), uses_(graph.size()), is_visible_(graph.size()) {
    for (ValueId value = 0; value < graph.size(); ++value) {
      if (uses[value] == 0 || graph[value].is<op::View>()) continue;
      for (int k = 0; k < graph[value].operands.size(); ++k)
        uses_[base_of(graph, graph[value].operands[k])].push_back({value, k});
    }
    for (const GraphSignature::Output& output : graph.signature.outputs)
      is_visible_[base_of(graph, output.value)] |= !output.input;
    for (const GraphSignature::Mutation& mutation : graph.signature.mutations)
      is_visible_[base_of(graph, mutation.value)] = true;
  }

  PartialUpdates run() && {
    for (const auto [input, value] : graph_.signature.mutations) {
      const Shape& strides = graph_[input].as<op::Input>()->strides;
      Chain chain = follow(value, strides, input);
      const auto& [first, first_strides, owns_first] = chain.target;
      if (first != input || !owns_first || chain.edits.empty()) continue;
      if (!same_strides(graph_[input].sizes, first_strides, strides)) continue;
      result_.inputs.insert(input);
      adopt(std::move(chain));
    }
    std::vector<bool> is_followed(graph_.size());
    for (ValueId value = graph_.size() - 1; value >= 0; --value) {
      const Node& node = graph_[value];
      const bool ends_a_chain = node.is<op::Cat>() || node.is<op::Scatter>() || overwritten_operand(node);
      if (is_live_[value] == 0 || !ends_a_chain || is_followed[value] || result_.by_value.contains(value)) continue;
      const Shape strides =
          node.is<op::Result>() ? node.as<op::Result>()->strides : node.eager_strides.value_or(Shape());
      const bool is_usable = strides.size() == node.sizes.size() && is_dense(node.sizes, strides);
      Chain chain = follow(value, is_usable ? strides : contiguous_strides(node.sizes), {});
      for (const auto& [edited, edit] : chain.edits) is_followed[edited] = true;
      if (pays(chain)) adopt(std::move(chain));
    }
    return std::move(result_);
  }

 private:
  /// `input` is set if the chain is to accomplish its mutation.
  Chain follow(ValueId last, const Shape& strides, std::optional<ValueId> input) const {
    Chain chain{{last, strides}};
    while (chain.target.owns_first_state) {
      const ValueId state = chain.target.first_state;
      std::optional<UpdateStep> step = step_before(graph_, state, chain.target.strides);
      if (!step) break;
      // What the step would add to the chain.
      Chain part{{step->start, step->start_strides}, std::move(step->edits), {}, chain.deadline};
      for (auto entry = part.edits.rbegin(); entry != part.edits.rend(); ++entry) {
        const auto& [value, edit] = *entry;
        const bool is_taken = result_.by_value.contains(value) || chain.edits.contains(value);
        if (is_taken || (value != state && !dies_in_time(value, part, input.has_value()))) return chain;
        if (edit.writes()) part.deadline = value;
      }
      const bool is_foreign =
          graph_[step->start].is<op::Input>() ? step->start != input : result_.by_value.contains(step->start);
      part.target.owns_first_state = !is_foreign && dies_in_time(step->start, part, input.has_value());
      chain.target = part.target;
      chain.edits.merge(part.edits);
      chain.readers.insert(chain.readers.end(), part.readers.begin(), part.readers.end());
      chain.deadline = part.deadline;
    }
    return chain;
  }

  /// The users of a state, but for the edits that leave it where it is.
  std::vector<ValueId> readers_of(ValueId state, const std::map<ValueId, PartialUpdate>& edits) const {
    std::vector<ValueId> readers;
    for (const auto [user, operand] : uses_[state]) {
      const auto edit = edits.find(user);
      if (edit == edits.end() || !edit->second.kept[operand]) readers.push_back(user);
    }
    return readers;
  }

  /// Whether nothing needs the state after the chain's deadline. If so, its readers are added to the chain's. The
  /// caller may see any state of an input, since it gets a copy.
  bool dies_in_time(ValueId state, Chain& chain, bool is_of_input) const {
    if (!chain.deadline) return true;
    const std::vector<ValueId> readers = readers_of(state, chain.edits);
    const auto is_late = [&](ValueId reader) {
      return std::max(reader, streamed_[reader]) > *chain.deadline || outlives_its_step(reader);
    };
    if ((is_visible_[state] && !is_of_input) || std::ranges::any_of(readers, is_late)) return false;
    for (const ValueId reader : readers) chain.readers.push_back(computed_with(reader));
    return true;
  }

  bool outlives_its_step(ValueId user) const {
    return graph_[user].is<op::Reinterpret>() || std::ranges::any_of(uses_[user], [&](const Use& use) {
             const auto* result = graph_[use.user].as<op::Result>();
             return result != nullptr && result->may_alias;
           });
  }

  /// The products of a matrix product exist only inside its sum, and so do its prologues.
  ValueId computed_with(ValueId reader) const { return streamed_[reader] >= 0 ? streamed_[reader] : reader; }

  /// The slices that an edit writes, if it is a Cat.
  std::vector<Place> written_slices(ValueId value, const PartialUpdate& edit) const {
    if (!graph_[value].is<op::Cat>()) return {};
    std::vector<Place> slices = piece_places(graph_, graph_[value], edit.place);
    for (size_t k = slices.size(); k-- > 0;) {
      if (edit.kept[k]) slices.erase(slices.begin() + static_cast<ptrdiff_t>(k));
    }
    return slices;
  }

  /// Whether a tensor that is no input is better edited in memory than computed anew.
  bool pays(const Chain& chain) const {
    const auto is_call = [&](const Use& use) { return graph_[use.user].is<op::Call>(); };
    int cats = 0;
    int writes = 0;
    int states_in_memory = 0;
    int64_t written_elements = 0;
    for (const auto& [value, edit] : chain.edits) {
      cats += graph_[value].is<op::Cat>() ? 1 : 0;
      writes += edit.writes() ? 1 : 0;
      states_in_memory += is_visible_[value] || std::ranges::any_of(uses_[value], is_call) ? 1 : 0;
      for (const Place& slice : written_slices(value, edit)) written_elements += element_count(slice.sizes).hint();
    }
    // A scatter or a call overwrites an operand that nothing else uses in any case.
    if (cats == 0) return !chain.readers.empty();
    const Node& first = graph_[chain.target.first_state];
    const bool changes_little = 2 * written_elements < element_count(first.sizes).hint();
    const bool saves_a_copy = first.is<op::Result>() && chain.target.owns_first_state && states_in_memory > 0;
    return cats < std::ssize(chain.edits) || writes > kMaxFusedWrites ||
           (changes_little && (saves_a_copy || states_in_memory > 1));
  }

  void adopt(Chain chain) {
    std::vector<Place> joined;  // the slices since the last reader
    for (auto& [value, edit] : chain.edits) {
      edit.target = result_.targets.size();
      const std::vector<Place> slices = written_slices(value, edit);
      const auto is_apart = [&](const Place& slice) {
        return std::ranges::all_of(
            joined, [&](const Place& other) { return precedes(other, slice) || precedes(slice, other); });
      };
      edit.joins_previous = !slices.empty() && !joined.empty() && joined.size() < kMaxJoinedSlices &&
                            std::ranges::all_of(slices, is_apart);
      if (edit.writes() && !edit.joins_previous) joined.clear();
      joined.insert(joined.end(), slices.begin(), slices.end());
      if (is_visible_[value] || !readers_of(value, chain.edits).empty()) joined.clear();
    }
    result_.targets.push_back(std::move(chain.target));
    result_.by_value.merge(chain.edits);
    result_.readers.insert(result_.readers.end(), chain.readers.begin(), chain.readers.end());
  }

  const Graph& graph_;
  const std::vector<ValueId> streamed_ = find_streamed(graph_);
  std::span<const int> is_live_;
  /// By value: its live uses, and those of its views.
  std::vector<std::vector<Use>> uses_;
  /// By value: whether the caller gets it, or a view of it.
  std::vector<char> is_visible_;
  PartialUpdates result_;
};

}  // namespace

std::optional<int> overwritten_operand(const Node& node) {
  const auto* result = node.as<op::Result>();
  return result != nullptr && result->position < 0 ? std::optional(~result->position) : std::nullopt;
}

PartialUpdates find_partial_updates(const Graph& graph, std::span<const int> uses) {
  return UpdateFinder(graph, uses).run();
}

}  // namespace fusile
