#pragma once

#include "backend/cpu/schedules/matmul/blocking.h"

namespace fusile::cpu {

/// The rest of a task's body, in vectors along the dimension that its results are stored along. Each product has a
/// buffer of sums, as [row][column].
class Epilogue {
 public:
  Epilogue(CodeBuilder& code, const Blocking& blocking);

  /// Unless results are transposed. The strip's sums start at `first`.
  void finish_strip(const Block& block, const Expr& strip, std::span<const int> sums, const Expr& first);
  void finish_block(const Block& block, std::vector<int> sums);
  /// After the last block of rows.
  void store_totals(const Block& block);

 private:
  /// Buffers by column. A block has totals of its own, which keeps long sums accurate.
  struct Total {
    int of_block;
    int of_task;
  };

  void finish_line(const Emitter& of_line, const Span& along, std::span<const int> sums, const Expr& first);
  void combine(const Body::Store& store, int buffer, const Expr& columns, Reg value);
  void clear(const Body::Store& store, int buffer);
  void for_each_vector(const std::function<void(const Expr& columns)>& visit);

  CodeBuilder& code_;
  const Blocking& blocking_;
  const Body& body_;
  std::vector<Total> totals_;  ///< by store, if there are totals
};

}  // namespace fusile::cpu
