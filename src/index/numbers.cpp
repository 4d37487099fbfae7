#include "index/numbers.h"

#include "index/node.h"
#include "support/error.h"

namespace fusile {

Numbers::Numbers(const Shape& values) : expressions_(values), constants_(values.size()) {
  std::unordered_map<Expr, int> known;
  for (int position = 0; position < values.size(); ++position) {
    if (const std::optional<int64_t> constant = values[position].constant()) {
      constants_[position] = *constant;
    } else {
      const int source = register_of(values[position], known);
      steps_.push_back({Expr::Kind::Sum, position, position, source});
    }
  }
}

int Numbers::register_of(const Expr& value, std::unordered_map<Expr, int>& known) {
  const auto [entry, is_new] = known.try_emplace(value, static_cast<int>(constants_.size()));
  const int own = entry->second;
  if (!is_new) return own;
  constants_.push_back(value.constant().value_or(0));
  if (value.kind() == Expr::Kind::Variable) {
    FUSILE_CHECK(value.role() == Role::Size, value);
    steps_.push_back({Expr::Kind::Variable, own, value.id(), 0});
  }
  const std::span<const Expr> operands = value.operands();
  for (size_t i = 1; i < operands.size(); ++i) {
    const int left = i == 1 ? register_of(operands[0], known) : own;
    const int right = register_of(operands[i], known);
    steps_.push_back({value.kind(), own, left, right});
  }
  return own;
}

std::span<const int64_t> Numbers::compute(std::span<const int64_t> sizes, std::vector<int64_t>& room) const {
  room = constants_;
  for (const auto& [kind, to, left, right] : steps_) {
    const bool reads_size = kind == Expr::Kind::Variable;
    FUSILE_CHECK(!reads_size || left < sizes.size());
    room[to] = reads_size ? sizes[left] : fold(kind, room[left], room[right]);
  }
  return std::span(room).first(expressions_.size());
}

}  // namespace fusile
