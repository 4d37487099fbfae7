#pragma once

#include <span>
#include <vector>

#include "kernel/body/body.h"
#include "kernel/code/builder.h"
#include "kernel/target.h"

namespace fusile {

/// The signature of a body's code: its buffers, then one argument for each scratch dtype.
Code signature_of(const Body& body, const Assumptions& assumptions, std::span<const DType> scratch = {});

/// Emits a body's terms at one point of its domain, or at one vector of points. A schedule writes the loops, and
/// makes an emitter for each depth with `at`:
///
///     code.loop(0, rows, [&](const Expr& row) {
///       Emitter outer = Emitter(body, code).at(row_axes, row);
///       outer.hoist();
///       code.loop(0, ceil_div(columns, 8), [&](const Expr& step) {
///         const Expr column = step * 8 + CodeBuilder::lane(8);
///         outer.at(column_axes, column, code.less(column, columns)).store_all();
///       });
///     });
///
/// A term that is the same in all lanes is a scalar.
class Emitter {
 public:
  Emitter(const Body& body, CodeBuilder& code);

  /// An emitter further in, where `axes` (outermost first) stand at the flattened `position`. It reuses what this one
  /// has computed so far. Points that `mask` excludes touch no memory and never fault. Masks add up.
  Emitter at(std::span<const int> axes, const Expr& position, Reg mask = kNoReg) const;
  /// The same, but past the end the last position is taken again. `step` divides the number of those that are visited.
  Emitter clamped(std::span<const int> axes, const Expr& position, const Expr& step) const;

  /// Computes every term that needs no further axis and no unbound reduction, so that inner loops need not.
  void hoist();

  /// Computes a term and whatever it needs. A Reduce or a Scan must have been bound.
  Reg value(TermId term);
  /// The same in so many lanes, with `absent` at the points that are masked.
  Reg value_or(TermId term, double absent, int lanes);
  /// Supplies a term: a finished reduction, or a value that was kept from an earlier pass.
  void bind(TermId term, Reg value);

  /// Computes the values of all the given stores, and then writes them. `streaming` asks to bypass the caches.
  void store(std::span<const int> stores, bool streaming = false);
  void store_all(bool streaming = false);

  /// One of the body's expressions, at this point.
  Expr locate(const Expr& expr);
  /// The mask of a term that varies along `axes`, or kNoReg.
  Reg mask(AxisSet axes = ~AxisSet{0}) const;

 private:
  Reg compute(const Term& term);
  Reg checked_index(Reg index, const term::CheckedIndex& how, Reg mask);
  Reg integer_division(ScalarOp op, Reg dividend, Reg divisor, Reg mask);
  void combine_in_memory(const Body::Store& store, ScalarOp combine);
  void check(Reg holds, Reg mask, Fault fault, std::vector<Reg> details = {});

  const Body* body_;
  CodeBuilder* code_;
  Shape position_;
  AxisSet placed_ = 0;
  struct Mask {
    AxisSet axes;
    Reg reg;
  };
  std::vector<Mask> masks_;
  std::vector<Reg> values_;
};

}  // namespace fusile
