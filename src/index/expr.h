#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace fusile {

/// A closed interval. Its arithmetic saturates: an end at the limit of int64_t means "unbounded".
struct Range {
  int64_t min = std::numeric_limits<int64_t>::min();
  int64_t max = std::numeric_limits<int64_t>::max();
  bool operator==(const Range&) const = default;
};

/// What a variable stands for. Each role numbers its variables from zero.
enum class Role : uint8_t {
  Size,      ///< a symbolic size, known when a program runs
  Dim,       ///< the position along one dimension of a graph node
  Axis,      ///< the position along one axis of a kernel's domain
  Data,      ///< an index that was read from a tensor and checked
  Register,  ///< a scalar of the loop IR, such as a loop counter
  Lane,      ///< the position within a vector
};

struct ExprNode;

/// Products of sums are multiplied out, so a few operations could make an expression that no pass gets through.
constexpr int kMaxExprParts = 1 << 14;

/// A symbolic integer: a size, a stride or an index.
///
/// Expressions are immutable, interned and always simplified, so `==` is a pointer comparison that holds when two
/// expressions have the same normal form: a polynomial over atoms (variables, floor divisions, remainders, minima and
/// maxima). The order of its terms depends on their structure alone, never on addresses or on what was built first.
/// A constant allocates nothing. Expressions may be built and dropped on any thread.
class Expr {
 public:
  enum class Kind : uint8_t { Constant, Variable, Sum, Product, FloorDiv, Mod, Min, Max };

  Expr(int64_t value = 0) : constant_(value) {}  // NOLINT(google-explicit-constructor)

  /// A symbolic size. `hint` is a typical value: it chooses schedules and never justifies correctness.
  static Expr size(int id, Range range, int64_t hint);
  /// A variable in [0, extent), or the constant 0 if the extent is 1. The extent is part of its identity.
  static Expr variable(Role role, int id, const Expr& extent);

  Kind kind() const;
  /// Sum and Product: two or more, a constant (if any) last. FloorDiv, Mod, Min and Max: two. Otherwise none.
  std::span<const Expr> operands() const;
  /// These three are for variables only, and a Size has no extent.
  Role role() const;
  int id() const;
  const Expr& extent() const;

  std::optional<int64_t> constant() const { return node_ ? std::nullopt : std::optional(constant_); }
  Range range() const;
  /// The value when every size has its hint. Only for expressions of sizes.
  int64_t hint() const;
  /// How many variables and constants it has when it is written out. Most work on it takes time in proportion.
  int parts() const;
  /// Structural, and the same in every process.
  uint64_t hash() const;
  bool mentions(Role role) const;

  bool operator==(const Expr&) const = default;

 private:
  friend struct ExprNode;
  std::shared_ptr<const ExprNode> node_;
  int64_t constant_ = 0;
};

/// Arithmetic throws an Error if a constant overflows, or if the result would have more than kMaxExprParts.
Expr operator+(const Expr& left, const Expr& right);
Expr operator-(const Expr& left, const Expr& right);
Expr operator-(const Expr& value);
Expr operator*(const Expr& left, const Expr& right);
inline Expr& operator+=(Expr& left, const Expr& right) { return left = left + right; }
inline Expr& operator*=(Expr& left, const Expr& right) { return left = left * right; }

/// Division and remainder as in Python. A divisor is never negative. It may be zero only where the result is not used
/// (an index into an empty tensor); it is then unspecified, but `evaluate` does not trap.
Expr floor_div(const Expr& dividend, const Expr& divisor);
Expr mod(const Expr& dividend, const Expr& divisor);
Expr ceil_div(const Expr& dividend, const Expr& divisor);
/// The same for plain counts.
constexpr int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }
constexpr int64_t round_up(int64_t count, int64_t multiple) { return divide_up(count, multiple) * multiple; }
/// The size of the fewest equal parts of at most `most`.
constexpr int64_t even_part(int64_t count, int64_t most) { return divide_up(count, divide_up(count, most)); }
/// Both at once.
struct Division {
  Expr quotient;
  Expr remainder;
};
Division divide(const Expr& dividend, const Expr& divisor);

Expr min(const Expr& left, const Expr& right);
Expr max(const Expr& left, const Expr& right);

/// Whether `left <= right` is proven for all values of the variables, using their symbolic extents too.
bool known_at_most(const Expr& left, const Expr& right);
bool known_less(const Expr& left, const Expr& right);
/// Whether an expression without sizes lies in `bounds` for all values of its variables. Where no proof is found, it
/// searches them. Nothing if that would take too long.
std::optional<bool> stays_within(const Expr& value, Range bounds);
/// The quotient, if `dividend` is proven to be a multiple of `divisor`.
std::optional<Expr> exact_div(const Expr& dividend, const Expr& divisor);
/// The largest constant proven to divide `value`; 0 for the constant 0.
int64_t known_divisor(const Expr& value);

/// Gives the replacement for a variable, or nothing to keep it.
using Replacer = std::function<std::optional<Expr>(const Expr& variable)>;
/// Replaces all variables at once, and simplifies. The extents of the variables that stay are rewritten too.
Expr substitute(const Expr& value, const Replacer& replacer);
/// Replaces each variable of `role` by `replacements[id]`.
Expr substitute(const Expr& value, Role role, std::span<const Expr> replacements);

/// The distinct variables in `value`, in structural order. Extents are not searched.
std::vector<Expr> variables(const Expr& value);

/// `value == rest + coefficient * variable`, where neither part holds the variable.
struct Linear {
  Expr coefficient;
  Expr rest;
};
/// Nothing if `value` is not linear in `variable`.
std::optional<Linear> linear_in(const Expr& value, const Expr& variable);

/// The value of an expression of sizes, given `sizes[id]`. It allocates nothing: programs call it on every run.
int64_t evaluate(const Expr& value, std::span<const int64_t> sizes);

/// For instance "4*a0 + (a1 // s0)", where the letters s, d, a, x, r and l are the roles in order.
std::string to_text(const Expr& value);

}  // namespace fusile

template <>
struct std::hash<fusile::Expr> {
  size_t operator()(const fusile::Expr& value) const { return value.hash(); }
};
