#include "graph/layouts.h"

#include <algorithm>
#include <map>
#include <set>

#include "support/text.h"

namespace fusile {
namespace {

/// A Cat of this many pieces or fewer is computed where it is read. Every piece then costs work at every element.
constexpr size_t kMaxInlinePieces = 4;

bool is_assembled(const Node& node) { return node.is<op::Cat>() && node.operands.size() > kMaxInlinePieces; }

bool same_place(const Place& place, const Strided& layout) {
  return place.layout.offset == layout.offset && same_strides(place.sizes, place.layout.strides, layout.strides);
}

/// How many live users each value has, the contract and side effects included.
std::vector<int> count_uses(const Graph& graph) {
  std::vector<int> uses(graph.size());
  for (const Contract::Output& output : graph.contract.outputs) ++uses[output.input.value_or(output.value)];
  for (const Contract::Mutation& mutation : graph.contract.mutations) {
    ++uses[mutation.input];
    ++uses[mutation.value];
  }
  for (ValueId value = graph.size() - 1; value >= 0; --value) {
    const auto* call = graph[value].as<op::Call>();
    if (call != nullptr && (call->has_effects || !call->sizes_bound.empty())) ++uses[value];
    if (uses[value] == 0) continue;
    for (const ValueId operand : graph[value].operands) ++uses[operand];
  }
  return uses;
}

/// Strides in the same order that leave no gaps. A dimension that repeats its elements still does.
Shape without_gaps(Shape sizes, const Shape& strides) {
  for (size_t dim = 0; dim < sizes.size(); ++dim) sizes[dim] = strides[dim] == 0 ? 1 : sizes[dim];
  if (is_dense(sizes, strides)) return strides;
  Shape dense = dense_strides(sizes, stride_order(strides));
  for (size_t dim = 0; dim < sizes.size(); ++dim) dense[dim] = strides[dim] == 0 ? 0 : dense[dim];
  return dense;
}

class LayoutPass {
 public:
  explicit LayoutPass(Graph& graph) : graph_(graph), uses_(count_uses(graph)) {
    result_.places.resize(graph.size());
    result_.residence.resize(graph.size());
  }

  Layouts run() && {
    const ValueId count = result_.first_appended = graph_.size();
    for (ValueId value = 0; value < count; ++value) {
      if (uses_[value] > 0) place_value(value);
    }
    place_outputs();
    for (const Contract::Mutation& mutation : graph_.contract.mutations) {
      if (mutation.value != mutation.input) write(staged(mutation.value), place_of(mutation.input));
    }
    for (ValueId value = count - 1; value >= 0; --value) {
      if (uses_[value] > 0 && is_assembled(graph_[value])) write_pieces(value, place_of(value));
    }
    return std::move(result_);
  }

 private:
  Place place_of(ValueId value) const { return result_.places[value]; }

  StorageId add_storage(Storage storage) {
    result_.storages.push_back(std::move(storage));
    result_.viewed.emplace_back();
    return static_cast<StorageId>(result_.storages.size()) - 1;
  }

  Place new_place(const Node& node, const Shape& strides, Storage::Kind kind = Storage::Kind::Allocated,
                  int position = -1) {
    const StorageId storage = add_storage({kind, node.dtype, node.device, span_of(node.sizes, strides), position});
    return {storage, node.dtype, node.sizes, {strides, 0}};
  }

  ValueId append(Op op, Shape sizes, ValueId operand, Place place, Residence residence) {
    const Node& source = graph_[operand];
    graph_.nodes.push_back({std::move(op), source.dtype, source.device, std::move(sizes), {operand}});
    result_.places.push_back(std::move(place));
    result_.residence.push_back(residence);
    return graph_.size() - 1;
  }

  /// The value under any views.
  ValueId base_of(ValueId value) const { return graph_[value].is<op::View>() ? graph_[value].operands[0] : value; }

  /// Where the value would be found if its base were stored.
  std::optional<Place> locate(ValueId value) const {
    const Node& node = graph_[value];
    // Their other users should compute them rather than load them.
    if (node.is<op::Constant>() || node.is<op::Iota>()) return {};
    return node.is<op::View>() ? view_of(place_of(base_of(value)), node) : place_of(value);
  }

  void require(ValueId value) {
    Residence& residence = result_.residence[base_of(value)];
    if (residence != Residence::Given) residence = Residence::Required;
  }

  Shape natural_strides(const Node& node) const {
    if (node.eager_strides && is_dense(node.sizes, *node.eager_strides)) return *node.eager_strides;
    for (const ValueId operand : node.operands) {
      const bool moves =
          node.is<op::Gather>() || node.is<op::View>() || graph_[operand].sizes.size() != node.sizes.size();
      const std::optional<Place> place = moves ? std::nullopt : locate(operand);
      if (place && span_of(place->sizes, place->layout.strides).hint() >= element_count(place->sizes).hint()) {
        return dense_strides(node.sizes, stride_order(place->layout.strides));
      }
    }
    return contiguous_strides(node.sizes);
  }

  void place_value(ValueId value) {
    const Node node = graph_[value];
    if (node.is<op::View>()) return;
    if (const auto* call = node.as<op::Call>()) {
      std::vector<Place>& operands = result_.calls[value];
      for (size_t i = 0; i < node.operands.size(); ++i) {
        operands.push_back(in_memory(node.operands[i], call->operand_strides[i], call->needs_exact_strides));
      }
      return;
    }
    Place place;
    Residence residence = Residence::Given;
    if (const auto* input = node.as<op::Input>()) {
      place = new_place(node, input->strides, Storage::Kind::Input, input->position);
    } else if (const auto* result = node.as<op::Result>()) {
      place = new_place(node, result->strides, Storage::Kind::Result);
      if (result->may_alias) result_.viewed[place.storage] = storages_behind(result_.calls.at(node.operands[0]));
    } else if (const auto* how = node.as<op::Reinterpret>()) {
      place = reinterpreted(node, *how);
    } else {
      place = new_place(node, natural_strides(node));
      if (!is_assembled(node)) residence = Residence::Optional;
    }
    result_.places[value] = std::move(place);
    result_.residence[value] = residence;
  }

  std::vector<StorageId> storages_behind(const std::vector<Place>& places) const {
    std::vector<StorageId> storages;
    for (const Place& place : places) {
      const std::vector<StorageId>& further = result_.viewed[place.storage];
      storages.push_back(place.storage);
      std::ranges::copy_if(further, std::back_inserter(storages), [&](StorageId id) { return is_input(id); });
    }
    std::ranges::sort(storages);
    storages.erase(std::ranges::unique(storages).begin(), storages.end());
    return storages;
  }

  bool is_input(StorageId storage) const { return result_.storages[storage].kind == Storage::Kind::Input; }

  Place reinterpreted(const Node& node, const op::Reinterpret& how) {
    const ValueId operand = node.operands[0];
    Place base = in_memory(operand, how.operand_strides, true);
    std::optional<Expr> start = exact_div(base.layout.offset * byte_size(base.dtype), byte_size(node.dtype));
    if (!start) {
      base = copy_of(operand, how.operand_strides);
      start = 0;
    }
    return {base.storage, node.dtype, node.sizes, {how.layout.strides, *start + how.layout.offset}};
  }

  Place in_memory(ValueId value, const Shape& strides, bool exact) {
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

  Place copy_of(ValueId value, const Shape& strides) {
    const auto [entry, is_new] = copies_.try_emplace(text(value, ':', join(strides)));
    if (is_new) {
      entry->second = new_place(graph_[value], strides);
      write(value, entry->second);
    }
    return entry->second;
  }

  /// Has a kernel store the value at `place`.
  void write(ValueId value, Place place) {
    if (std::ranges::find(place.sizes, Expr(0)) != place.sizes.end()) return;
    // An element that the layout repeats is written once.
    for (size_t dim = 0; dim < place.sizes.size(); ++dim) {
      if (place.layout.strides[dim] == 0) place.sizes[dim] = min(place.sizes[dim], 1);
    }
    if (place.sizes != graph_[value].sizes) {
      value = append(op::View{index_variables(Role::Dim, place.sizes)}, place.sizes, value, {}, Residence::Optional);
    }
    append(op::Apply{ScalarOp::Copy}, place.sizes, value, place, Residence::Required);
  }

  void write_pieces(ValueId cat, Place place) {
    const int dim = graph_[cat].as<op::Cat>()->dim;
    for (const ValueId piece : std::vector(graph_[cat].operands)) {
      place.sizes[dim] = graph_[piece].sizes[dim];
      write(piece, place);
      place.layout.offset += place.sizes[dim] * place.layout.strides[dim];
    }
  }

  /// A mutation goes through a value that is complete before the input is overwritten. Fusion removes the detour
  /// where no race comes of it.
  ValueId staged(ValueId value) {
    const Node& node = graph_[value];
    const std::optional<Place> place = node.is<op::View>() ? std::nullopt : locate(value);
    if (!place || reaches_input(place->storage)) {
      return append(op::Apply{ScalarOp::Copy}, node.sizes, value, new_place(node, natural_strides(node)),
                    Residence::Staged);
    }
    if (result_.residence[value] == Residence::Optional) result_.residence[value] = Residence::Staged;
    return value;
  }

  bool reaches_input(StorageId storage) const {
    return is_input(storage) ||
           std::ranges::any_of(result_.viewed[storage], [&](StorageId id) { return is_input(id); });
  }

  /// The storage, and all that it may be a view of, however indirectly.
  std::set<StorageId> aliases_of(StorageId storage) const {
    // A result is numbered after what it views, so each is visited after all that lead to it.
    std::set<StorageId, std::greater<>> found{storage};
    for (const StorageId id : found) found.insert(result_.viewed[id].begin(), result_.viewed[id].end());
    return {found.begin(), found.end()};
  }

  /// The storage that already holds all these outputs as the contract wants them, if the caller may have it.
  std::optional<StorageId> adoptable(const std::vector<const Contract::Output*>& outputs) const {
    std::optional<StorageId> storage;
    int64_t reach = 0;
    for (const Contract::Output* output : outputs) {
      const std::optional<Place> place = locate(output->value);
      if (!place || !same_place(*place, output->layout) || storage.value_or(place->storage) != place->storage)
        return {};
      storage = place->storage;
      const Expr end = place->layout.offset + span_of(place->sizes, place->layout.strides);
      reach = std::max(reach, end.hint() * byte_size(place->dtype));
    }
    const Storage& found = result_.storages[*storage];
    const auto is_taken = [&](StorageId id) { return is_input(id) || adopted_.contains(id); };
    if (std::ranges::any_of(aliases_of(*storage), is_taken)) return {};
    // A kernel had better compute just the part that is returned.
    if (found.kind == Storage::Kind::Allocated && reach < found.elements.hint() * byte_size(found.dtype)) return {};
    return storage;
  }

  StorageId storage_for(const std::vector<const Contract::Output*>& outputs) {
    if (const auto storage = adoptable(outputs)) {
      for (const Contract::Output* output : outputs) require(output->value);
      adopted_.merge(aliases_of(*storage));
      return *storage;
    }
    Expr bytes = 0;
    for (const Contract::Output* output : outputs) {
      const Node& node = graph_[output->value];
      bytes = max(bytes, (output->layout.offset + span_of(node.sizes, output->layout.strides)) * byte_size(node.dtype));
    }
    const Node& first = graph_[outputs[0]->value];
    const StorageId storage =
        add_storage({Storage::Kind::Allocated, first.dtype, first.device, ceil_div(bytes, byte_size(first.dtype))});
    for (const Contract::Output* output : outputs) write(output->value, promised(*output, storage));
    return storage;
  }

  Place promised(const Contract::Output& output, StorageId storage) const {
    return {storage, graph_[output.value].dtype, graph_[output.value].sizes, output.layout};
  }

  void place_outputs() {
    std::map<int, std::vector<const Contract::Output*>> sharing;
    for (const Contract::Output& output : graph_.contract.outputs) {
      if (!output.input && graph_[output.value].dtype != DType::Opaque) sharing[output.storage].push_back(&output);
    }
    std::map<int, StorageId> storages;
    for (const auto& [number, outputs] : sharing) storages[number] = storage_for(outputs);
    for (const Contract::Output& output : graph_.contract.outputs) {
      if (output.input) {
        result_.outputs.push_back(promised(output, place_of(*output.input).storage));
      } else if (graph_[output.value].dtype == DType::Opaque) {
        result_.outputs.push_back(place_of(output.value));
      } else {
        result_.outputs.push_back(promised(output, storages.at(output.storage)));
      }
    }
  }

  Graph& graph_;
  std::vector<int> uses_;
  Layouts result_;
  std::unordered_map<std::string, Place> copies_;
  std::set<StorageId> adopted_;
};

}  // namespace

std::optional<Place> view_of(const Place& place, const Node& view) {
  const Expr address = place.layout.offset + dot(view.as<op::View>()->map, place.layout.strides);
  const std::optional<Strided> layout = as_strided(address, index_variables(Role::Dim, view.sizes));
  if (!layout || !std::ranges::all_of(layout->strides, [](const Expr& stride) { return known_at_most(0, stride); })) {
    return {};
  }
  return Place{place.storage, place.dtype, view.sizes, *layout};
}

Layouts assign_layouts(Graph& graph) { return LayoutPass(graph).run(); }

}  // namespace fusile
