#pragma once

#include <map>

#include "backend/gpu/schedules/gemv/layout.h"

namespace fusile::gpu {

/// The rows of one block of a GEMV: their norms, and then their fragments.
class GemvActivations {
 public:
  GemvActivations(const Gemv& gemv, const GemvLayout& layout, CodeBuilder& code, Emitter outer, Expr first_row);

  /// Computes the norms, and stages the activations if the layout says so. All threads of the block must get here.
  void prepare();
  /// At a row of the block, with its norms bound.
  Emitter at_row(const Expr& row) const;
  /// For a thread, of the activations that `prepare` has staged.
  Fragment load(TermId activation, const Expr& unit, const Expr& row, const Expr& quarter) const;
  Fragment compute(TermId activation, const GemvLayout::Piece& piece, const Emitter& of_row) const;

 private:
  void emit_norms(std::span<const TermId> pass);
  void stage();
  int staged_lanes(TermId activation) const;
  Expr staged_at(TermId activation, const Expr& unit, int vector, const Expr& row, const Expr& quarter) const;

  const Gemv& gemv_;
  const GemvLayout& layout_;
  CodeBuilder& code_;
  const Emitter outer_;
  const Expr first_row_;
  /// Shared buffers: each norm by row, and each activation.
  std::map<TermId, int> totals_;
  std::map<TermId, int> staged_;
};

}  // namespace fusile::gpu
