#pragma once

#include <span>
#include <vector>

#include "index/shape.h"

namespace fusile {

/// Expressions of sizes that a program needs on every call. If all are constant, that costs nothing.
class Numbers {
 public:
  Numbers() = default;
  explicit Numbers(const Shape& values) {
    for (const Expr& value : values) {
      if (!value.constant()) symbolic_.emplace_back(constants_.size(), value);
      constants_.push_back(value.constant().value_or(0));
    }
  }

  /// The values, which may lie in `room`.
  std::span<const int64_t> get(std::span<const int64_t> sizes, std::vector<int64_t>& room) const {
    if (symbolic_.empty()) return constants_;
    room = constants_;
    for (const auto& [position, value] : symbolic_) room[position] = evaluate(value, sizes);
    return room;
  }

 private:
  std::vector<int64_t> constants_;
  std::vector<std::pair<size_t, Expr>> symbolic_;
};

}  // namespace fusile
