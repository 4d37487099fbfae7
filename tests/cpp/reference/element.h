#pragma once

#include <limits>
#include <span>

#include "graph/scalar.h"

// Scalar arithmetic that carries, with each result, how far a correct kernel may be from it. So a comparison needs no
// tolerance of its own, and stays sharp after cancellation, or after a step such as `floor(exp(x))`.
namespace fusile::reference {

struct Element {
  Scalar value;
  /// Zero if only exact operations led here: a kernel must then give the same bits, or any NaN for a NaN.
  double error = 0;

  bool is_unspecified() const { return error == std::numeric_limits<double>::infinity(); }
  bool admits(const Scalar& actual) const;
};

/// An element for which any value is right, such as a float cast to an integer that cannot hold it.
Element unspecified(DType dtype);

/// `from` is the dtype of the last operand. Throws Error if an integer is divided by zero.
Element apply(ScalarOp op, std::span<const Element> operands, DType from, DType to);
/// `chained` allows for the rounding of one running total, as scans and scatters have.
Element reduce(ScalarOp combine, std::span<const Element> elements, DType dtype, bool chained = false);

/// Whether every correct kernel holds these very bits in memory.
bool has_exact_bits(const Element& element);

}  // namespace fusile::reference
