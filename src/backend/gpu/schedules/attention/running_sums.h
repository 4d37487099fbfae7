#pragma once

#include "backend/gpu/schedules/attention/attention.h"
#include "backend/gpu/schedules/attention/staged_product.h"
#include "kernel/schedule/attention_parts.h"

namespace fusile::gpu {

/// What a thread has summed for its queries so far. Under a softmax, that is relative to the largest score so far.
class RunningSums {
 public:
  RunningSums(CodeBuilder& code, const Attention& attention, const FlashAttention& how);

  void clear() const;
  /// Takes a query's next scores in, and gives their weights. A whole warp takes part.
  std::vector<Reg> weigh(size_t row, std::span<const Reg> scores) const;
  void add_product(size_t number, const StagedProduct& product, const Runs& weights) const;
  /// Whether a largest score is so low that masked keys count for its query.
  Reg has_masked_query() const;

  /// How many runs `save` writes for a row.
  static int saved_runs(const Attention& attention, const FlashAttention& how);
  /// Its runs lie `pitch` apart.
  void save(size_t row, int scratch, const Expr& start, int64_t pitch) const;
  void merge(size_t row, int scratch, const Expr& start, int64_t pitch) const;

  /// Over all of a query's quarters, if there is a softmax. A whole warp takes part.
  std::optional<SoftmaxResults> finish_softmax(size_t row) const;
  Number sum(size_t product, size_t row, size_t unit) const { return read(rows_[row].sums[product][unit]); }

 private:
  Number read(Reg variable) const { return {&code_, code_.read(variable)}; }
  Number exp(Number x) const;
  Number across_quarters(ScalarOp combine, Number x) const;
  Number shift_to(size_t row, Number largest) const;
  double weight_scale() const;

  /// Variables.
  struct Row {
    Reg largest;
    Reg total;  ///< of this quarter's weights
    Runs sums;  ///< as [product][unit]
  };

  CodeBuilder& code_;
  const Attention& attention_;
  DType weight_dtype_;
  std::vector<Row> rows_;
};

}  // namespace fusile::gpu
