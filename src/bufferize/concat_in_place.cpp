#include "bufferize/concat_in_place.h"

#include <algorithm>
#include "graph/prologues.h"

namespace fusile {
namespace {

/// A Cat of this many pieces or fewer is computed where it is read, unless it must be stored anyway.
constexpr size_t kMaxInlinePieces = 4;
/// Pieces that are narrower than this are cheaper to choose between than to store one by one.
constexpr int64_t kMinPieceWidth = 16;
/// So many codes of a quantised weight may share a word.
constexpr size_t kMaxStreamedPieces = 16;
/// Matmul libraries pick slower kernels for an output that is not aligned to this many bytes.
constexpr int64_t kLibraryAlignment = 16;

/// By value: whether a library call or the caller is handed it as it is.
std::vector<bool> find_handed_over(const Graph& graph, std::span<const int> uses) {
  std::vector<bool> handed_over(graph.size());
  for (const GraphSignature::Output& output : graph.signature.outputs) handed_over[output.value] = !output.input;
  for (ValueId value = 0; value < graph.size(); ++value) {
    if (uses[value] == 0 || !graph[value].is<op::Call>()) continue;
    for (const ValueId operand : graph[value].operands) handed_over[operand] = true;
  }
  return handed_over;
}

}  // namespace

Assembler::Assembler(Placer& placer, std::span<const int> uses, const PartialUpdates& edits)
    : placer_(placer),
      graph_(placer.graph()),
      uses_(uses),
      is_plain_cat_(uses.size()),
      is_assembled_(uses.size()),
      is_nested_(uses.size()) {
  const std::vector<bool> handed_over = find_handed_over(graph_, uses);
  const std::vector<ValueId> streamed = find_streamed(graph_);
  std::vector<size_t> pieces(uses.size());
  for (ValueId value = 0; value < uses.size(); ++value) {
    const Node& node = graph_[value];
    if (uses[value] == 0 || !node.is<op::Cat>() || edits.by_value.contains(value)) continue;
    const auto is_constant = [&](ValueId piece) { return graph_[piece].is<op::Constant>(); };
    if (node.operands.size() <= kMaxInlinePieces && std::ranges::any_of(node.operands, is_constant)) continue;
    if (node.operands.size() <= kMaxStreamedPieces && streamed[value] >= 0) continue;
    is_plain_cat_[value] = true;
    for (const ValueId piece : node.operands) pieces[value] += nests(piece) ? pieces[base_of(graph_, piece)] : 1;
    is_assembled_[value] = pieces[value] > kMaxInlinePieces || (handed_over[value] && has_wide_pieces(node));
  }
  for (auto value = static_cast<ValueId>(uses.size()) - 1; value >= 0; --value) {
    if (!is_assembled_[value] && !is_nested_[value]) continue;
    for (const ValueId piece : graph_[value].operands) {
      if (nests(piece)) is_nested_[base_of(graph_, piece)] = true;
    }
  }
}

std::optional<ValueId> Assembler::sole_source(ValueId piece) const {
  const ValueId source = base_of(graph_, piece);
  return uses_[piece] == 1 && uses_[source] == 1 ? std::optional(source) : std::nullopt;
}

bool Assembler::nests(ValueId piece) const {
  const std::optional<ValueId> source = sole_source(piece);
  if (!source || !is_plain_cat_[*source]) return false;
  if (*source == piece) return true;
  // A view that can be undone in a place with gaps in every dimension can be undone in any slice.
  Shape padded = graph_[piece].sizes;
  for (Expr& size : padded) size += 1;
  const Place slice{-1, graph_[piece].dtype, graph_[piece].sizes, {contiguous_strides(padded), 0}};
  return operand_place(graph_[piece], graph_[*source], slice).has_value();
}

bool Assembler::has_wide_pieces(const Node& cat) const {
  if (!cat.eager_strides || !is_dense(cat.sizes, *cat.eager_strides)) return false;
  const int dim = cat.as<op::Cat>()->dim;
  return (cat.sizes[dim] * (*cat.eager_strides)[dim]).hint() >= kMinPieceWidth * std::ssize(cat.operands);
}

/// Has a library call write its result straight into the slice, if it can.
bool Assembler::redirect_result(ValueId piece, const Place& slice) {
  const std::optional<ValueId> source = sole_source(piece);
  const auto* result = source ? graph_[*source].as<op::Result>() : nullptr;
  if (result == nullptr || !graph_[graph_[*source].operands[0]].as<op::Call>()->fills_result) return false;
  if (element_count(graph_[*source].sizes) != element_count(slice.sizes)) return false;
  const auto is_aligned = [&](const Expr& elements) {
    return known_divisor(elements * byte_size(slice.dtype)) % kLibraryAlignment == 0;
  };
  if (!is_aligned(slice.layout.offset)) return false;

  std::vector<Shape> assignment{result->strides};
  // A matrix may have gaps between its rows.
  if (result->strides.size() == 2) {
    for (const Expr& pitch : slice.layout.strides) {
      if (is_aligned(pitch) && known_at_most(graph_[*source].sizes[1], pitch)) assignment.push_back({pitch, 1});
    }
  }
  for (const Shape& strides : assignment) {
    const Place place{slice.storage, slice.dtype, graph_[*source].sizes, {strides, slice.layout.offset}};
    const std::optional<Place> seen = *source == piece ? place : view_of(place, graph_[piece]);
    if (!seen || !same_elements(*seen, slice.layout)) continue;
    placer_.settle(*source, place, Materialization::Given);
    return true;
  }
  return false;
}

Place Assembler::assemble(ValueId cat) {
  Place whole = placer_.new_place(graph_[cat], placer_.natural_strides(graph_[cat]));
  // Cats can nest too deep for recursion.
  std::vector<std::pair<ValueId, Place>> pending{{cat, whole}};
  while (!pending.empty()) {
    const auto [value, place] = std::move(pending.back());
    pending.pop_back();
    const ValueId source = base_of(graph_, value);
    if (value == cat || is_nested_[source]) {
      const Node& node = graph_[source];
      const Place inner = source == value ? place : operand_place(graph_[value], node, place).value();
      const std::vector<Place> slices = piece_places(graph_, node, inner);
      for (size_t k = slices.size(); k-- > 0;) pending.emplace_back(node.operands[k], slices[k]);
    } else if (!redirect_result(value, place)) {
      placer_.write(value, place);
    }
  }
  return whole;
}

}  // namespace fusile
