#pragma once

#include "kernel/code/emitter.h"
#include "kernel/code/number.h"
#include "kernel/patterns/attention.h"

// What the targets' schedules of attention emit alike.

namespace fusile {

/// Up to `most` queries or keys, which are walked so many lanes at a time.
struct Edge {
  bool is_of_keys = false;
  Expr first;
  int64_t most;
  int lanes = 1;
};

/// Supplies those extremes of the mask's proof that lie along the edge.
void bind_extremes(CodeBuilder& code, const Attention& attention, Emitter& proof, const Edge& edge);
/// The same without a loop, by so many neighbouring threads of a warp, of which this is one.
void bind_extremes_together(CodeBuilder& code, const Attention& attention, Emitter& proof, const Edge& edge,
                            int threads, const Expr& thread);

/// Supplies the extremes of the proof's lookups, once it has those along both edges.
void bind_lookups(CodeBuilder& code, const Attention& attention, Emitter& proof);

/// Of one query, once it has seen all keys.
struct SoftmaxResults {
  Number largest;
  Number total;
  double weight_scale;  ///< what each weight was multiplied by
};

/// Supplies the statistics of a softmax, if there is one, and gives what the query's sums are to be multiplied by.
std::optional<Number> bind_statistics(const Attention& attention, Emitter& of_query,
                                      const std::optional<SoftmaxResults>& softmax);

}  // namespace fusile
