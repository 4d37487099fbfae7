#pragma once

#include <array>
#include "kernel/body/bundle.h"
#include "kernel/code/emitter.h"
#include "kernel/patterns/accesses.h"

namespace fusile {

/// A body of products of a few rows with weights, and then anything on their results. With two 4-bit codes in a byte
/// and a scale for every 128, the depth of x[8, 4096] times 1024 features is k = 128*g + 2*j + b:
///
///     sum of x[m, k] * (code(packed[n, g, j], b) * scale[n, g])
///
///     rows {m},  features {n},  groups {g},  line {j},  unrolled {b}
///
/// Vectors run along the line, where the weight is consecutive. Each value of the unrolled axes gets code of its own,
/// in which the choice of a nibble is a constant, and all share one load.
struct Gemv {
  struct Product {
    TermId sum;
    /// The activation and the weight, in the sum's dtype.
    std::array<TermId, 2> factors;
    /// The 16-bit floats that those are widened from, if `narrow_dtype` is set.
    std::array<TermId, 2> narrow_factors;
    Access load;  ///< the largest that the weight is made from
  };

  /// The same as was given, but with only such axes and guards as make a difference.
  Body body;
  std::vector<Product> products = {};
  std::optional<DType> narrow_dtype = {};
  /// The other reductions, a pass at a time. None varies along the features, so each is done once for a row.
  std::vector<std::vector<TermId>> norms = {};

  std::vector<int> outer = {};
  std::vector<int> rows = {};
  std::vector<int> features = {};
  std::vector<int> depth = {};  ///< in the activations' order; the next three divide it
  std::vector<int> groups = {};
  std::vector<int> line = {};  ///< one axis
  std::vector<int> unrolled = {};
  /// The weight is consecutive along the features instead, so vectors run along those.
  bool across = false;

  Expr count(std::span<const int> axes) const { return element_count(extents(body, axes)); }
  DType dtype() const { return body.terms[products[0].sum].dtype; }
  int weight_bytes() const { return byte_size(body.buffers[products[0].load.buffer].dtype); }
  /// Whether the activations are loaded as they lie, in vectors, with no work but dealing them out among the codes.
  bool has_plain_activations() const;
  /// By term: whether one of the weights is made from it.
  std::vector<bool> weight_terms() const;

  /// An activation at so many positions of the line from `first` on: a vector for each point of the unrolled axes.
  std::vector<Reg> by_code(CodeBuilder& code, const Emitter& from, TermId activation, const Expr& first, int lanes,
                           Reg mask) const;
};

std::optional<Gemv> find_gemv(const Body& body);

/// Whether all of the kernel's members are GEMVs.
bool is_gemv(const Bundle& kernel);

/// Adds the product to a variable. A float is rounded once.
void multiply_add(CodeBuilder& code, Reg variable, Reg left, Reg right);
/// Zero where the mask excludes a lane.
Reg or_zero(CodeBuilder& code, Reg mask, Reg value);

}  // namespace fusile
