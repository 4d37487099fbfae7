#pragma once

#include <map>
#include <set>

#include "frontend/torch/import/traced.h"
#include "graph/builder.h"

namespace fusile::torch {

/// The graph shares equal values and drops clones, so a tensor may lie in memory that eager keeps apart from it. An
/// operator that looks at its operand's storage, or returns a view of it, would show that. It gets a real one.
class OwnStorages {
 public:
  /// The tensor where eager has it: at its traced offset, in memory that only its own views share.
  ValueId place(GraphBuilder& graph, const Value::Tensor& tensor);
  /// Whether some view of the tensor's storage has been placed. An output must then be too, to alias it.
  bool holds(const Value::Tensor& tensor) const { return copies_.contains(tensor.storage); }

 private:
  std::map<int, ValueId> copies_;  ///< by storage
  std::set<ValueId> taken_;
};

/// Whether the operator addresses an input from the start of its storage. Nothing guards how far in that input starts.
bool needs_storage_offset(const aten::Operator& op, const Value::Tensor& self);

/// Whether it reads memory as wider elements. A dropped clone would leave that to an input's alignment.
bool needs_aligned_storage(const aten::Operator& op, const Value::Tensor& self);

/// Where the tensor starts in its storage in eager.
Expr real_offset(const Value::Tensor& tensor);
/// Has an explicit offset of `as_strided` count from where tracing takes the storage to start. False if it does
/// already.
bool subtract_untraced_offset(aten::Operator& op, const Value::Tensor& self);

}  // namespace fusile::torch
