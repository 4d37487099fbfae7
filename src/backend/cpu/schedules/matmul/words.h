#pragma once

#include "backend/cpu/schedules/matmul/blocking.h"

namespace fusile::cpu {

/// Whether 128 is added to each element of the rows, because the atom wants one factor unsigned and neither is. The
/// micro-kernel takes that out of the sums again.
bool biases_rows(const Gemm& gemm, const Atom& atom);

/// The dtype of the elements in a factor's words, before any bias.
DType element_of(const Gemm& gemm, const Atom& atom, int side);

/// Computes a factor as the atom's words. Steps count from the start of the block's line, and a word is zero past its
/// end.
class WordReader {
 public:
  WordReader(CodeBuilder& code, const Blocking& blocking, const Gemm::Product& product, int side, const Span& line)
      : code_(code), blocking_(blocking), factor_(product.factors[side]), side_(side), line_(line) {}

  const Gemm::Factor& factor() const { return factor_; }

  /// Of one position, `lanes` words from `step` on.
  Reg along(const Emitter& place, const Expr& step, int lanes) const;
  /// One word of each of a vector of positions.
  Reg across(const Emitter& place, const Expr& step) const;
  /// The same where the words lie in memory. `place` has each position once for each element of a word.
  Reg whole(const Emitter& place, const Expr& step) const;
  /// Where a step starts in the factor's buffer.
  Expr offset(const Emitter& place, const Expr& step) const;

 private:
  Expr first_element(const Expr& step) const { return (line_.first + step) * blocking_.atom.elements(); }
  Reg elements(const Emitter& place, const Expr& positions, int64_t words) const;
  Reg biased(Reg words) const;

  CodeBuilder& code_;
  const Blocking& blocking_;
  const Gemm::Factor& factor_;
  int side_;
  const Span& line_;
};

}  // namespace fusile::cpu
