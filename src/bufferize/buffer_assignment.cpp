#include "bufferize/buffer_assignment.h"

#include <algorithm>
#include <map>

#include "bufferize/concat_in_place.h"
#include "graph/prologues.h"

namespace fusile {
namespace {

class BufferAssigner {
 public:
  explicit BufferAssigner(Graph& graph)
      : graph_(graph),
        uses_(count_uses(graph)),
        edits_(find_partial_updates(graph, uses_)),
        placer_(graph),
        assembler_(placer_, uses_, edits_) {}

  BufferAssignment run() && {
    for (ValueId value = 0; value < uses_.size(); ++value) {
      if (const auto operand = overwritten_operand(graph_[value])) {
        overwritten_[graph_[value].operands[0]][*operand] = value;
      }
    }
    for (ValueId value = 0; value < uses_.size(); ++value) {
      if (uses_[value] > 0) place_value(value);
      placer_.assignment().appended_for.resize(graph_.size() - uses_.size(), value);
    }
    for (const ValueId reader : edits_.readers) {
      Materialization& materialization = placer_.assignment().materialization[reader];
      if (materialization == Materialization::Optional && !graph_[reader].is<op::Call>())
        materialization = Materialization::Staged;
    }
    place_outputs(placer_);
    for (const auto [input, value] : graph_.signature.mutations) {
      if (value == input || edits_.inputs.contains(input)) continue;
      Place place = placer_.place_of(input);
      place.storage = placer_.next_version(place.storage);
      placer_.write(placer_.staged(value), place);
    }
    return std::move(placer_.assignment());
  }

 private:
  void place_value(ValueId value) {
    const Node node = graph_[value];
    if (node.is<op::View>() || node.is<op::Updates>() || overwritten_operand(node)) return;
    if (node.is<op::Call>()) {
      place_operands(value, node);
    } else if (const std::optional<Place> given = given_place(value, node)) {
      placer_.settle(value, *given, Materialization::Given);
    } else {
      placer_.settle(value, placer_.new_place(node, placer_.natural_strides(node)), Materialization::Optional);
    }
    if (is_blocked_sum(node)) require_sources(graph_[node.operands[0]].operands);
    if (const auto* how = node.as<op::Attention>())
      require_sources(
          {node.operands.begin() + (has_few_queries(node) ? 1 : 0), node.operands.begin() + how->factors()});
  }

  /// What a blocked product's prologues read, it reads many times.
  void require_sources(std::vector<ValueId> factors) {
    std::set<ValueId> seen;
    while (!factors.empty()) {
      const ValueId value = base_of(graph_, factors.back());
      factors.pop_back();
      if (!seen.insert(value).second || is_factory(graph_[value])) continue;
      // Matrix instructions take the 16-bit float itself, whoever else reads it widened.
      const Node& node = graph_[value];
      if (streamed_[value] >= 0 ||
          (node.applies(ScalarOp::Cast) && node.dtype == DType::Float32 && is_half(graph_[node.operands[0]].dtype))) {
        std::ranges::copy(node.operands, std::back_inserter(factors));
      } else {
        placer_.require(value);
      }
    }
  }

  void place_operands(ValueId value, const Node& node) {
    const op::Call& call = *node.as<op::Call>();
    const std::vector<Version>& storages = placer_.assignment().storages;
    std::vector<Place> operands(node.operands.size());
    std::set<StorageId> written;
    for (const auto& [k, result] : overwritten_[value]) {
      operands[k] = overwrite(node.operands[k], call.operand_strides[k], result);
      written.insert(storages[operands[k].storage].memory);
    }
    const auto is_written = [&](StorageId id) { return written.contains(storages[id].memory); };
    for (size_t k = 0; k < operands.size(); ++k) {
      if (operands[k].storage >= 0) continue;
      operands[k] = placer_.in_memory(node.operands[k], call.operand_strides[k], call.needs_exact_strides);
      // The user may have passed a clone, which the call must not see change.
      if (is_written(operands[k].storage)) operands[k] = placer_.copy_of(node.operands[k], operands[k].layout.strides);
    }
    placer_.assignment().calls[value] = std::move(operands);
  }

  /// Where a call finds `operand`, and leaves `result` in its stead.
  Place overwrite(ValueId operand, const Shape& strides, ValueId result) {
    const auto edit = edits_.by_value.find(result);
    const bool is_edit = edit != edits_.by_value.end();
    Place before = is_edit ? edit->second.place : to_overwrite(operand, strides, uses_[operand] == 1);
    before.layout.strides = strides;
    if (is_edit) before.storage = latest_version(edit->second);
    Place after = before;
    after.storage = placer_.next_version(before.storage);
    if (is_edit) latest_version(edit->second) = after.storage;
    placer_.settle(result, after, Materialization::Given);
    return before;
  }

  /// Of the tensor that the edit changes.
  StorageId& latest_version(const PartialUpdate& edit) {
    const auto [latest, is_new] = latest_versions_.try_emplace(edit.target);
    if (!is_new) return latest->second;
    const auto& [first, strides, owns_first] = edits_.targets[edit.target];
    const bool is_mutated_input = owns_first && edits_.inputs.contains(first);
    return latest->second =
               (is_mutated_input ? placer_.place_of(first) : to_overwrite(first, strides, owns_first)).storage;
  }

  /// The place of a value that no one kernel computes.
  std::optional<Place> given_place(ValueId value, const Node& node) {
    if (const auto* input = node.as<op::Input>())
      return placer_.new_place(node, input->strides, Storage::Kind::Input, input->position);
    if (const auto* result = node.as<op::Result>()) return returned(node, *result);
    if (const auto* how = node.as<op::Reinterpret>()) return reinterpreted(node, *how);
    if (const auto edit = edits_.by_value.find(value); edit != edits_.by_value.end()) return edited(node, edit->second);
    if (node.is<op::Scatter>())
      return scattered(node,
                       to_overwrite(node.operands[0], placer_.natural_strides(node), uses_[node.operands[0]] == 1));
    if (assembler_.assembles(value)) return assembler_.assemble(value);
    return {};
  }

  Place returned(const Node& node, const op::Result& result) {
    Place place = placer_.new_place(node, result.strides, Storage::Kind::Result);
    if (!result.may_alias) return place;
    BufferAssignment& assignment = placer_.assignment();
    std::set<StorageId>& viewed = assignment.storages[place.storage].viewed;
    for (const Place& operand : assignment.calls.at(node.operands[0])) {
      viewed.insert(operand.storage);
      // Of what lies further back, only inputs are ever overwritten.
      for (const StorageId further : assignment.storages[operand.storage].viewed) {
        if (assignment.storages[further].kind == Storage::Kind::Input) viewed.insert(further);
      }
    }
    return place;
  }

  Place reinterpreted(const Node& node, const op::Reinterpret& how) {
    const ValueId operand = node.operands[0];
    Place base = placer_.in_memory(operand, how.operand_strides, true);
    const std::optional<Expr> start = exact_div(base.layout.offset * byte_size(base.dtype), byte_size(node.dtype));
    if (!start) base = placer_.copy_of(operand, how.operand_strides);
    return {base.storage, node.dtype, node.sizes, {how.layout.strides, start.value_or(0) + how.layout.offset}};
  }

  Place edited(const Node& node, const PartialUpdate& edit) {
    StorageId& latest = latest_version(edit);
    Place place = edit.place;
    place.storage = latest;
    if (node.is<op::Scatter>()) {
      place = scattered(node, place);
    } else if (edit.writes()) {
      if (!edit.joins_previous) place.storage = placer_.next_version(latest);
      const std::vector<Place> slices = piece_places(graph_, node, place);
      for (size_t k = 0; k < slices.size(); ++k) {
        if (!edit.kept[k]) placer_.write(piece_to_write(node.operands[k], place.storage), slices[k]);
      }
    }
    latest = place.storage;
    return place;
  }

  /// A piece that reads the memory which it is written into must be complete beforehand. Whatever computes from a state
  /// is one of the edits' readers, which are.
  ValueId piece_to_write(ValueId piece, StorageId storage) {
    if (placer_.reaches_input(storage)) return placer_.staged(piece);
    const std::vector<Version>& storages = placer_.assignment().storages;
    const bool is_state = storages[placer_.place_of(base_of(graph_, piece)).storage].memory == storages[storage].memory;
    return is_state ? placer_.staged_copy(piece) : piece;
  }

  /// Memory that holds the value, and that nothing else needs: its own if it is dead from here on, else a copy.
  Place to_overwrite(ValueId value, const Shape& strides, bool is_dead) {
    const Node& node = graph_[value];
    const std::optional<Place> own =
        node.is<op::View>() || node.is<op::Reinterpret>() ? std::nullopt : placer_.locate(value);
    // A custom operator may return a tensor that it keeps.
    const bool may_be_kept =
        node.is<op::Result>() && !overwritten_operand(node) && graph_[node.operands[0]].as<op::Call>()->has_effects;
    if (own && is_dead && !may_be_kept && same_elements(*own, {strides, 0}) && !placer_.reaches_input(own->storage) &&
        placer_.assignment().storages[own->storage].viewed.empty()) {
      placer_.require(value);
      return *own;
    }
    Place place = placer_.new_place(node, strides);
    placer_.write(value, place);
    return place;
  }

  Place scattered(const Node& scatter, Place place) {
    place.storage = placer_.next_version(place.storage);
    placer_.settle(scatter.operands[1], place, Materialization::Required);
    return place;
  }

  Graph& graph_;
  std::vector<int> uses_;
  std::vector<ValueId> streamed_ = find_streamed(graph_);
  PartialUpdates edits_;
  Placer placer_;
  Assembler assembler_;
  std::map<size_t, StorageId> latest_versions_;  ///< by the edits' target
  /// By call and operand: the Result that the call leaves there.
  std::map<ValueId, std::map<int, ValueId>> overwritten_;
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

ValueId BufferAssignment::original_of(const Graph& graph, ValueId value) const {
  while (value >= first_appended) value = graph[value].operands[0];
  return value;
}

ValueId BufferAssignment::position_of(const Graph& graph, ValueId value) const {
  const ValueId original = original_of(graph, value);
  const bool has_user = value >= first_appended && value - first_appended < std::ssize(appended_for);
  return has_user && graph[original].is<op::Constant>() ? appended_for[value - first_appended] : original;
}

Origin BufferAssignment::origin_of(const Graph& graph, ValueId value) const {
  const int origin = graph[original_of(graph, value)].origin;
  return origin >= 0 ? graph.origins[origin] : Origin{"a copy"};
}

BufferAssignment assign_buffers(Graph& graph) { return BufferAssigner(graph).run(); }

}  // namespace fusile
