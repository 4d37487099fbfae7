#pragma once

#include "frontend/aten/call.h"

// Some operators stay calls, so that the library is their fallback, and have a definition in primitives beside that.

namespace fusile::aten {

/// A graph of Dots that computes a call's results, from the call's tensors in their order. The storage of each output
/// is its position among the results.
struct Definition {
  std::shared_ptr<const Graph> graph;
  bool is_faster;  ///< than PyTorch's own kernel, as a GEMV or as attention
  bool attends;
};

/// For a product of quantised matrices, or attention. Nothing for any other call, nor for one that eager may refuse.
std::optional<Definition> definition_of(Operator call);

struct Formula {
  Value result;
  bool is_faster = true;
  bool attends = false;
  /// By their positions among all that the operator returns. It may leave out its last tensors.
  std::map<int, Value> further_results = {};
};
/// By the operator's name.
using Formulas = std::map<std::string, Formula (*)(const Call&)>;

Formulas quantised_formulas();
Formulas attention_formulas();

/// Of matrices, or batches of them.
Value product(Value left, Value right);

}  // namespace fusile::aten
