#pragma once

#include <optional>
#include <string>
#include <unordered_map>

#include "bufferize/buffer_assignment.h"

namespace fusile {

/// BufferAssignment under construction: the ways of getting a value into memory, which all parts of the layout pass
/// share.
class Placer {
 public:
  explicit Placer(Graph& graph);
  BufferAssignment& assignment() { return assignment_; }
  const Graph& graph() const { return graph_; }

  StorageId add_storage(Storage storage);
  /// A place for all of `node` in a storage of its own.
  Place new_place(const Node& node, const Shape& strides, Storage::Kind kind = Storage::Kind::Allocated,
                  int position = -1);
  /// The same memory after it has been overwritten.
  StorageId next_version(StorageId storage);
  /// Whether the storage is an input's memory, or may be a view of it.
  bool reaches_input(StorageId storage) const;

  void settle(ValueId value, Place place, Materialization materialization);
  Place place_of(ValueId value) const { return assignment_.places[value]; }
  /// Where the value would be found if what it views were stored.
  std::optional<Place> locate(ValueId value) const;
  /// Eager's strides, or else those that follow the operands' order.
  Shape natural_strides(const Node& node) const;

  /// Has the value, or what it views, stored at its place.
  void require(ValueId value);
  /// The value in memory with these strides or, unless `exact`, without their gaps. It is copied only if it must be.
  Place in_memory(ValueId value, const Shape& strides, bool exact);
  Place copy_of(ValueId value, const Shape& strides);
  /// Has a kernel store the value at `place`.
  void write(ValueId value, Place place);
  /// The value, made complete before any input is overwritten. Fusion removes the detour where no race comes of it.
  ValueId staged(ValueId value);
  /// The same through a copy, for a value that lies in the very memory that is overwritten.
  ValueId staged_copy(ValueId value);

 private:
  ValueId append(Op op, Shape sizes, ValueId operand);

  Graph& graph_;
  BufferAssignment assignment_;
  std::unordered_map<std::string, Place> copies_;
};

/// Whether the tensor at `place` would lie in the same elements with `layout`.
bool same_elements(const Place& place, const Strided& layout);

/// The slices of `place` that hold the pieces of a Cat.
std::vector<Place> piece_places(const Graph& graph, const Node& cat, Place place);

/// Where the operand of a view lies if the view lies at `place`, for a view that shows every element once.
std::optional<Place> operand_place(const Node& view, const Node& operand, const Place& place);

/// Finds or makes the storage of each output, and fills in `BufferAssignment::outputs`.
void place_outputs(Placer& placer);

}  // namespace fusile
