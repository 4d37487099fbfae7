#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include <memory>
#include <span>
#include "kernel/body/group.h"
#include "kernel/target_info.h"

namespace fusile {

using TermId = int;
constexpr TermId kNoTerm = -1;

/// Bit i stands for axis i.
using AxisSet = uint64_t;
std::vector<int> listed(AxisSet set);
AxisSet set_of(std::span<const int> axes);

/// What a term computes. Expressions are in Role::Axis and Role::Size variables, and in Role::Data variables whose id
/// is that of a CheckedIndex among the term's operands.
namespace term {
struct Constant {
  Scalar value;
};
/// The expression as int64 data.
struct Index {
  Expr value;
};
/// The number that has the low bits of the expression.
struct Bits {
  Expr value;
};
/// Whether the expression is zero or more.
struct NonNegative {
  Expr value;
};
struct Load {
  int buffer;
  Expr offset;
};
/// Its int64 operand as an index in [0, bound), or a fault.
struct CheckedIndex {
  Expr bound;
  bool wraps;
  bool faults = true;  ///< otherwise a bad index stands for 0, which lets made-up data be timed
};
/// A Copy may have further operands, which are computed only for their faults.
struct Apply {
  ScalarOp op;
};
/// Its operand, combined over all the reduced axes.
struct Reduce {
  ScalarOp combine;
  bool is_dot = false;  ///< as in the graph
  bool is_gemv = false;
  bool is_nested = false;  ///< it combines over the nested axes alone, and the others skip those
  bool allows_tf32 = false;
};
/// The softmax of its float32 operand along the key axes, or else one of the two statistics of that.
struct Softmax {
  op::Attention::Kind part;
  bool zeroes_masked_rows;

  bool is_statistic() const { return part != op::Attention::Kind::Softmax; }
};
/// Its operand, combined over the points of the ordered axes up to and including this one.
struct Scan {
  ScalarOp combine;
};
}  // namespace term

/// One scalar, at each point of the domain.
struct Term {
  std::variant<term::Constant, term::Index, term::Bits, term::NonNegative, term::Load, term::CheckedIndex, term::Apply,
               term::Reduce, term::Scan, term::Softmax>
      op;
  DType dtype;
  std::vector<TermId> operands = {};
  /// Where this bool term is false, the term neither touches memory nor faults, and its value is not used.
  TermId guard = kNoTerm;
  /// The axes that it varies along.
  AxisSet axes = 0;
  /// How many reductions, one after another, must finish before it can be computed.
  int stage = 0;

  template <class T>
  const T* as() const {
    return std::get_if<T>(&op);
  }
  bool applies(ScalarOp wanted) const { return as<term::Apply>() != nullptr && as<term::Apply>()->op == wanted; }
};

/// A group as scalars over one iteration domain, with no loop order chosen yet.
///
/// Every reduction runs over all the reduced axes. A store covers either the whole domain or just the kept axes, and
/// writes each of its elements once. Points of the kept axes are independent, so any order and any threading of them
/// is legal, provided that each point's loads come before its stores.
///
/// Attention is the exception: its scores are sums over *nested* axes, within the sum over the keys. And a
/// store of its statistics lacks the axes of the features.
///
/// A body with a scan or a scatter has no reduction, but may have ordered axes, which are walked as they are listed.
/// Attention may instead scatter its scores, and then its schedule keeps apart the points that can meet.
struct Body {
  struct Axis {
    Expr extent;  ///< never the constant 1; a symbolic extent may be 0
    bool reduced = false;
    bool ordered = false;
    bool nested = false;  ///< and reduced
  };
  struct Buffer {
    DType dtype;
    Expr span;  ///< elements from the first to the last
    bool written = false;
    bool shares_memory = false;  ///< with another buffer of the kernel; otherwise it is `noalias`
  };
  struct Store {
    int buffer;
    Expr offset;
    TermId value;
    AxisSet axes;
    /// It writes where an index tensor says, so points that differ along the ordered axes alone may meet.
    bool scatters = false;
    std::optional<ScalarOp> combine = {};  ///< with the element that is there

    /// It combines its value over the kept axes, for each position along the reduced ones: see column_totals.h.
    /// After a matrix product, it combines along the axes that its offset lacks: see `Gemm::totalled`.
    bool totals_columns() const { return combine && !scatters; }
  };

  Device device;
  std::shared_ptr<const TargetInfo> target;
  std::vector<Axis> axes;
  std::vector<Buffer> buffers;
  std::vector<Term> terms;  ///< operands and guards first
  std::vector<Store> stores;
  /// The value of each size argument: its Role::Size variable, or what `specialise` made of it.
  std::vector<Expr> sizes;
  /// No index that the kernel computes is larger than the largest of these.
  std::vector<Expr> index_bounds;

  Expr variable(int axis) const { return Expr::variable(Role::Axis, axis, axes[axis].extent); }
  Expr points() const;
  AxisSet reduced_axes() const;
  AxisSet nested_axes() const;
  /// Those that a reduction runs over, unless it is nested.
  AxisSet key_axes() const { return reduced_axes() & ~nested_axes(); }
  bool has_reduction() const;
  std::vector<int> ordered_axes() const;
  /// The Scan term, of which there is at most one.
  TermId scan() const;
  bool scatters() const { return stores[0].scatters; }
  bool totals_columns() const;
  bool is_ordered() const { return scatters() || scan() != kNoTerm; }
  bool is_pointwise() const { return !has_reduction() && !is_ordered(); }
  /// Appends a term, whose axes and stage are yet to be found.
  TermId add(Term term);
};

/// Whether one of the body's reductions is a matrix product.
bool has_dot(const Body& body);

/// The term's expression, if it has one.
Expr* expr_of(Term& term);
AxisSet axes_in(const Expr& expr);
/// By term: marks whatever the marked terms are computed from.
void mark_operands(const Body& body, std::vector<bool>& marked);
/// Sets what each term varies along, and how many reductions it waits for.
void find_depths(Body& body);

/// Why something is not legal, for the report.
struct Refusal {
  std::string reason;
};

/// Finds one domain for all of a group's outputs, or says why there is none. A group with one output, and no reduction
/// or scan but that output, always has one.
std::variant<Body, Refusal> analyse(const Group& group, const std::shared_ptr<const TargetInfo>& target);

/// A body for each of the unequal parts that a Cat cuts the group's domain into, so that none chooses between pieces.
/// Empty if there are no such parts. Equal ones need none of this, as `analyse` lays them side by side in one body.
std::vector<Body> analyse_parts(const Group& group, const std::shared_ptr<const TargetInfo>& target);

std::string to_text(const Body& body);

}  // namespace fusile
