#pragma once

#include <unordered_map>
#include <vector>

#include "kernel/body/body.h"

namespace fusile {

/// Turns "this node, at this index" into scalar terms, by following operands back to the group's inputs and
/// reductions. Views vanish into offsets, a Cat becomes a choice between guarded pieces, and equal terms are shared.
class Scalarizer {
 public:
  /// A read of an Input, at its offset in memory, or of a Reduce or Scan, at its row-major position.
  struct Read {
    ValueId source;
    Expr position;
  };

  explicit Scalarizer(const Graph& graph) : graph_(graph) {}

  TermId scalarize(ValueId value, const Shape& index, TermId guard = kNoTerm);
  /// Makes the term for a Reduce, a Scan or an Attention, whose index is its own followed by a key and a step of the
  /// depth. One that is read before this is done stands as a constant.
  TermId accumulate(ValueId value, const Shape& operand_index);
  /// Which element of their target the Updates write at `index`, and the term for what they write.
  std::pair<Shape, TermId> update(const Node& updates, const Shape& index);

  const std::vector<Read>& reads() const { return reads_; }
  std::vector<Term> finish() && { return std::move(terms_); }

 private:
  TermId compute(ValueId value, const Shape& index, TermId guard);
  TermId attend(const Node& node, const Shape& index);
  TermId gather(const Node& node, const Shape& index, TermId guard);
  /// Puts the node's index operands, checked against `bounds`, into `target`. Returns a Copy that keeps the checks
  /// alive even if nothing reads the indices, with its first operand left to be set.
  Term check_indices(const Node& node, const op::Gather& how, const Shape& bounds, const Shape& index, TermId guard,
                     Shape& target);
  TermId cat(const Node& node, const Shape& index, TermId guard);
  TermId non_negative(const Expr& value);
  TermId both(TermId left, TermId right);
  TermId add(Term term);

  struct ShapeHash {
    size_t operator()(const Shape& shape) const;
  };

  const Graph& graph_;
  std::vector<Term> terms_;
  bool is_in_attention_ = false;
  std::vector<Read> reads_;
  std::unordered_map<ValueId, TermId> accumulated_;
  std::unordered_map<Shape, TermId, ShapeHash> scalarized_;
  std::unordered_map<Shape, TermId, ShapeHash> shared_;
};

}  // namespace fusile
