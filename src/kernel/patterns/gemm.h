#pragma once

#include <array>

#include "kernel/patterns/accesses.h"

namespace fusile {

/// A body of matrix products or convolutions over the same axes, and then anything on each of their results.
///
///                            outer    the factors' own axes    groups      line
///     bmm                    {b}      {m}, {n}                 {}          {k}
///     a 3x3 convolution      {}       {oc}, {n, y, x}          {ky, kx}    {ic}
///     a depthwise one        {c}      {}, {n, y, x}            {ky}        {kx}
///
/// The groups and the line together are the *depth*, along which the sums run.
struct Gemm {
  struct Factor {
    TermId value;
    TermId narrow;                 ///< what the value is a cast of, or else the value
    Access load;                   ///< the largest that it is made from
    bool runs_along_line = false;  ///< in memory
    /// So many steps of the line lie side by side, and then come those of the next position, as in frozen weights.
    int64_t word = 1;
  };
  struct Product {
    TermId sum;
    std::array<Factor, 2> factors;
  };

  /// The same as was given, but that a padded factor is one choice between its load and zero.
  Body body;
  std::vector<Product> products = {};
  std::vector<int> outer = {};
  /// By factor: the axes that only it varies along, as far as they act as one. There are none in a single row.
  std::array<std::vector<int>, 2> own = {};
  std::vector<int> groups = {};
  std::vector<int> line = {};  ///< they act as one
  /// The factor along whose own axes all the stores combine their values, so that the product is never stored.
  std::optional<int> totalled = {};

  Expr count(std::span<const int> axes) const { return element_count(extents(body, axes)); }
  /// A kernel outlives its example. One for a middling size does well at all sizes, and one for a small size does not.
  int64_t typical_count(std::span<const int> axes) const;
  const Factor& factor(int side) const { return products[0].factors[side]; }
  /// Whether each element of both factors is used more than once.
  bool reuses_both() const { return !own[0].empty() && !own[1].empty(); }
  /// The factor along whose axes the first store is consecutive, or else the second.
  int inner_factor() const;
  /// Whether the totals are too few to be shared out.
  bool starves_cores() const;
  /// Whether the factor is a window that slides over its tensor, so that its elements recur along the depth.
  bool slides(int side) const;
  /// The factor that slides, if the other has no axes of its own.
  std::optional<int> stencil_image() const;
  bool allows_tf32() const;
  /// The dtype of the sums.
  DType dtype() const { return body.terms[products[0].sum].dtype; }
  /// What the factor of every product has been widened from, or else the dtype of the sums.
  DType narrow_dtype(int side) const;
  /// Whether the factor of each product lies in memory, with this dtype.
  bool is_plain(int side, DType dtype) const;
};

/// Its load has a negative number of bytes if there is none.
Gemm::Factor factor_at(const Body& body, TermId value);

/// Nothing if the body has no matrix product, or does anything else along its depth.
std::optional<Gemm> find_gemm(const Body& body);

/// Whether it is a product that reuses both factors, and so gains by tiles.
bool is_tiled_gemm(const Body& body);

}  // namespace fusile
