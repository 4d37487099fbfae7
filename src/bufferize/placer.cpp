#include "bufferize/placer.h"

#include <algorithm>

#include "support/text.h"

namespace fusile {
namespace {

/// Strides in the same order that leave no gaps. A dimension that repeats its elements still does.
Shape without_gaps(Shape sizes, const Shape& strides) {
  for (size_t dim = 0; dim < sizes.size(); ++dim) sizes[dim] = strides[dim] == 0 ? 1 : sizes[dim];
  if (is_dense(sizes, strides)) return strides;
  Shape dense = dense_strides(sizes, stride_order(strides));
  for (size_t dim = 0; dim < sizes.size(); ++dim) dense[dim] = strides[dim] == 0 ? 0 : dense[dim];
  return dense;
}

}  // namespace

bool same_elements(const Place& place, const Strided& layout) {
  return place.layout.offset == layout.offset && same_strides(place.sizes, place.layout.strides, layout.strides);
}

std::vector<Place> piece_places(const Graph& graph, const Node& cat, Place place) {
  const int dim = cat.as<op::Cat>()->dim;
  std::vector<Place> places;
  for (const ValueId piece : cat.operands) {
    place.sizes[dim] = graph[piece].sizes[dim];
    places.push_back(place);
    place.layout.offset += place.sizes[dim] * place.layout.strides[dim];
  }
  return places;
}

std::optional<Place> operand_place(const Node& view, const Node& operand, const Place& place) {
  if (element_count(view.sizes) != element_count(operand.sizes)) return {};
  Shape permuted;
  for (const Expr& entry : view.as<op::View>()->map) {
    const bool is_dim = entry.kind() == Expr::Kind::Variable && entry.role() == Role::Dim;
    permuted.push_back(is_dim ? place.layout.strides[entry.id()] : 1);
  }
  for (const Shape& strides : {permuted, contiguous_strides(operand.sizes)}) {
    const Place guess{place.storage, place.dtype, operand.sizes, {strides, place.layout.offset}};
    const std::optional<Place> seen = view_of(guess, view);
    if (seen && same_elements(*seen, place.layout)) return guess;
  }
  return {};
}

Placer::Placer(Graph& graph) : graph_(graph) {
  assignment_.places.resize(graph.size());
  assignment_.materialization.resize(graph.size());
  assignment_.first_appended = graph.size();
}

StorageId Placer::add_storage(Storage storage) {
  const auto id = static_cast<StorageId>(assignment_.storages.size());
  assignment_.storages.push_back({std::move(storage), id});
  return id;
}

Place Placer::new_place(const Node& node, const Shape& strides, Storage::Kind kind, int position) {
  const StorageId storage = add_storage({kind, node.dtype, node.device, span_of(node.sizes, strides), position});
  return {storage, node.dtype, node.sizes, {strides, 0}};
}

StorageId Placer::next_version(StorageId storage) {
  const StorageId next = add_storage(assignment_.storages[storage]);
  assignment_.storages[next].memory = assignment_.storages[storage].memory;
  return assignment_.storages[storage].next = next;
}

bool Placer::reaches_input(StorageId storage) const {
  const auto is_input = [&](StorageId id) { return assignment_.storages[id].kind == Storage::Kind::Input; };
  return is_input(storage) || std::ranges::any_of(assignment_.storages[storage].viewed, is_input);
}

void Placer::settle(ValueId value, Place place, Materialization materialization) {
  assignment_.places[value] = std::move(place);
  assignment_.materialization[value] = materialization;
}

std::optional<Place> Placer::locate(ValueId value) const {
  const Node& node = graph_[value];
  // Their other users should compute them rather than load them.
  if (node.is<op::Constant>() || node.is<op::Iota>()) return {};
  return node.is<op::View>() ? view_of(place_of(node.operands[0]), node) : place_of(value);
}

Shape Placer::natural_strides(const Node& node) const {
  if (node.eager_strides && is_dense(node.sizes, *node.eager_strides)) return *node.eager_strides;
  if (node.is<op::Gather>() || node.is<op::View>()) return contiguous_strides(node.sizes);
  for (const ValueId operand : node.operands) {
    const std::optional<Place> place = locate(operand);
    const bool repeats =
        place && span_of(place->sizes, place->layout.strides).hint() < element_count(place->sizes).hint();
    if (place && !repeats && place->sizes.size() == node.sizes.size()) {
      return dense_strides(node.sizes, stride_order(place->layout.strides));
    }
  }
  return contiguous_strides(node.sizes);
}

void Placer::require(ValueId value) {
  Materialization& materialization = assignment_.materialization[base_of(graph_, value)];
  if (materialization != Materialization::Given) materialization = Materialization::Required;
}

Place Placer::in_memory(ValueId value, const Shape& strides, bool exact) {
  if (graph_[value].dtype == DType::Opaque) return place_of(value);
  const Shape wanted = exact ? strides : without_gaps(graph_[value].sizes, strides);
  if (std::optional<Place> place = locate(value)) {
    for (const Shape& accepted : {strides, wanted}) {
      if (!same_strides(place->sizes, place->layout.strides, accepted)) continue;
      require(value);
      place->layout.strides = accepted;
      return *place;
    }
  }
  return copy_of(value, wanted);
}

Place Placer::copy_of(ValueId value, const Shape& strides) {
  const auto [entry, is_new] = copies_.try_emplace(text(value, ':', join(strides)));
  if (is_new) {
    entry->second = new_place(graph_[value], strides);
    write(value, entry->second);
  }
  return entry->second;
}

ValueId Placer::append(Op op, Shape sizes, ValueId operand) {
  const Node& source = graph_[operand];
  graph_.nodes.push_back({std::move(op), source.dtype, source.device, std::move(sizes), {operand}});
  assignment_.places.emplace_back();
  assignment_.materialization.push_back(Materialization::Optional);
  return graph_.size() - 1;
}

void Placer::write(ValueId value, Place place) {
  if (is_empty(place.sizes)) return;
  // An element that the layout repeats is written once.
  for (size_t dim = 0; dim < place.sizes.size(); ++dim) {
    if (place.layout.strides[dim] == 0) place.sizes[dim] = min(place.sizes[dim], 1);
  }
  if (place.sizes != graph_[value].sizes)
    value = append(op::View{index_variables(Role::Dim, place.sizes)}, place.sizes, value);
  const ValueId copy = append(op::Apply{ScalarOp::Copy}, place.sizes, value);
  settle(copy, std::move(place), Materialization::Required);
}

ValueId Placer::staged_copy(ValueId value) {
  const Node node = graph_[value];
  const ValueId copy = append(op::Apply{ScalarOp::Copy}, node.sizes, value);
  settle(copy, new_place(node, natural_strides(node)), Materialization::Staged);
  return copy;
}

ValueId Placer::staged(ValueId value) {
  const Node& node = graph_[value];
  if (node.is<op::Constant>() || node.is<op::Iota>()) return value;
  if (node.is<op::View>() || reaches_input(place_of(value).storage)) return staged_copy(value);
  if (assignment_.materialization[value] == Materialization::Optional)
    assignment_.materialization[value] = Materialization::Staged;
  return value;
}

}  // namespace fusile
