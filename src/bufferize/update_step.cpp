// In a functional graph, `cache[2, :, 5:7] = key` reads
//
//   layer  = cat(cache[2, :, :5], key, cache[2, :, 7:])     a partial edit, at the place of cache[2]
//   cache' = cat(cache[:2], layer[None], cache[3:])         a whole one, which has nothing left to write
//
// Starting from the later state at the whole tensor's place, each piece is asked whether it already lies in its slice.
#include "bufferize/update_step.h"

#include "bufferize/placer.h"

namespace fusile {
namespace {

/// How deep partial edits may nest within one whole one.
constexpr int kMaxNesting = 64;

bool is_edit(const Node& node) { return node.is<op::Cat>() || node.is<op::Scatter>() || overwritten_operand(node); }

class StepFinder {
 public:
  StepFinder(const Graph& graph, const Place& whole)
      : graph_(graph), whole_(whole), elements_(element_count(whole.sizes)) {}

  std::optional<UpdateStep> find(ValueId state) const {
    if (is_edit(graph_[state])) return edit_at(state, whole_, 0);
    return graph_[state].is<op::View>() ? held_at(state, whole_, 0) : std::nullopt;
  }

 private:
  /// The layouts in which a node would fill the whole tensor's memory.
  std::vector<Shape> layouts_for(const Node& node) const {
    std::vector<Shape> layouts;
    if (node.sizes == whole_.sizes) layouts.push_back(whole_.layout.strides);
    if (!is_dense(whole_.sizes, whole_.layout.strides)) return layouts;
    if (node.eager_strides && is_dense(node.sizes, *node.eager_strides)) layouts.push_back(*node.eager_strides);
    layouts.push_back(contiguous_strides(node.sizes));
    return layouts;
  }

  std::optional<UpdateStep> held_at(ValueId value, const Place& place, int nesting) const {
    const ValueId base = base_of(graph_, value);
    const Node& node = graph_[base];
    if (nesting > kMaxNesting) return {};
    if (element_count(node.sizes) == elements_) {
      std::vector<Shape> layouts = layouts_for(node);
      if (const auto viewed = base == value ? std::nullopt : operand_place(graph_[value], node, place))
        layouts.push_back(viewed->layout.strides);
      for (const Shape& strides : layouts) {
        const Place whole{-1, node.dtype, node.sizes, {strides, 0}};
        const std::optional<Place> seen = base == value ? whole : view_of(whole, graph_[value]);
        if (seen && same_elements(*seen, place.layout)) return UpdateStep{base, strides};
      }
      return {};
    }
    if (!is_edit(node)) return {};
    const std::optional<Place> inner = base == value ? place : operand_place(graph_[value], node, place);
    return inner ? edit_at(base, *inner, nesting + 1) : std::nullopt;
  }

  std::optional<UpdateStep> edit_at(ValueId value, const Place& place, int nesting) const {
    const Node& node = graph_[value];
    if (node.is<op::Result>()) return overwritten_at(value, place, nesting);
    const std::vector<Place> places = node.is<op::Cat>() ? piece_places(graph_, node, place) : std::vector{place};
    // In `a[i] = b[i]`, the pieces of both tensors lie in their slices. The one that has more there is edited.
    std::vector<std::optional<UpdateStep>> steps;
    std::map<ValueId, int64_t> kept_elements;
    for (size_t k = 0; k < places.size(); ++k) {
      steps.push_back(held_at(node.operands[k], places[k], nesting));
      if (const auto& step = steps.back()) kept_elements[step->start] += element_count(places[k].sizes).hint();
    }
    if (kept_elements.empty()) return {};
    const ValueId start =
        std::ranges::max_element(kept_elements, {}, [](const auto& entry) { return entry.second; })->first;

    PartialUpdate edit{place, std::vector<bool>(node.operands.size())};
    UpdateStep result{-1, {}};
    for (size_t k = 0; k < steps.size(); ++k) {
      const std::optional<UpdateStep>& step = steps[k];
      if (!step || step->start != start) continue;
      if (result.start < 0) result = {start, step->start_strides};
      // One value cannot be in two layouts, or be edited into two places.
      const auto is_placed = [&](const auto& inner) { return result.edits.contains(inner.first); };
      if (step->start_strides != result.start_strides || std::ranges::any_of(step->edits, is_placed)) return {};
      edit.kept[k] = true;
      result.edits.insert(step->edits.begin(), step->edits.end());
    }
    result.edits.emplace(value, std::move(edit));
    return result;
  }

  std::optional<UpdateStep> overwritten_at(ValueId value, const Place& place, int nesting) const {
    const Node& node = graph_[value];
    if (!same_strides(place.sizes, place.layout.strides, node.as<op::Result>()->strides)) return {};
    const ValueId old_contents = graph_[node.operands[0]].operands[*overwritten_operand(node)];
    std::optional<UpdateStep> step = held_at(old_contents, place, nesting);
    if (step) step->edits.emplace(value, PartialUpdate{place, {false}});
    return step;
  }

  const Graph& graph_;
  Place whole_;
  Expr elements_;
};

}  // namespace

std::optional<UpdateStep> step_before(const Graph& graph, ValueId state, const Shape& strides) {
  return StepFinder(graph, {-1, graph[state].dtype, graph[state].sizes, {strides, 0}}).find(state);
}

}  // namespace fusile
