#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "index/shape.h"

namespace fusile {

/// Expressions of sizes that a program needs on every call, as straight-line code over registers. What they share is
/// computed once: the offsets of a cat's pieces are sums of much the same terms. If all are constant, it costs nothing.
class Numbers {
 public:
  Numbers() = default;
  explicit Numbers(const Shape& values);

  const Shape& expressions() const { return expressions_; }

  /// The values, which may lie in `room`.
  std::span<const int64_t> get(std::span<const int64_t> sizes, std::vector<int64_t>& room) const {
    return steps_.empty() ? std::span(constants_) : compute(sizes, room);
  }

 private:
  /// Sets a register from two others, or from the size `left` if it is a Variable.
  struct Step {
    Expr::Kind kind;
    int to;
    int left;
    int right;
  };

  int register_of(const Expr& value, std::unordered_map<Expr, int>& known);
  std::span<const int64_t> compute(std::span<const int64_t> sizes, std::vector<int64_t>& room) const;

  Shape expressions_;
  /// The registers before the first step. The values come first.
  std::vector<int64_t> constants_;
  std::vector<Step> steps_;
};

}  // namespace fusile
