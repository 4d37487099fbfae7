#pragma once

#include "backend/gpu/schedules/attention/attention.h"
#include "kernel/schedule/attention_parts.h"

namespace fusile::gpu {

/// What a thread has summed for its queries so far. Under a softmax, that is relative to the largest score so far.
class RunningSums {
 public:
  RunningSums(CodeBuilder& code, const Attention& attention, const FlashAttention& how);

  void clear() const;
  /// Takes the next scores in, and gives their weights. A whole warp takes part.
  Runs weigh(Runs scores) const;
  /// By product with values. Without features, a row has one run, whose lanes and quarters are yet to be added up.
  const std::vector<RunVariables>& sums() const { return sums_; }
  /// Whether the query's largest score is so low that masked keys count for it.
  Reg is_masked(size_t row) const;
  /// Rounding to 16 bits drops the digits that the precise function adds.
  Number exp(Number x) const;

  /// How many runs `save` writes for a row.
  static int saved_runs(const Attention& attention, const FlashAttention& how);
  /// Its runs lie `pitch` apart.
  void save(size_t row, int scratch, const Expr& start, int64_t pitch) const;
  /// The row must be clear.
  void merge(size_t row, int scratch, int parts, const std::function<Expr(const Expr& part)>& start_of,
             int64_t pitch) const;

  /// Over all of a query's quarters, if there is a softmax. A whole warp takes part.
  std::optional<SoftmaxResults> finish_softmax(size_t row) const;
  Number across_quarters(ScalarOp combine, Reg x) const;

 private:
  Number read(Reg variable) const { return {&code_, code_.read(variable)}; }
  Number exp2(Number x) const;
  Number shift_to(size_t row, Number largest) const;
  void take_off_large_shifts(Runs& scores, std::vector<Number>& shifts) const;
  int halvings() const;

  /// Variables.
  struct Row {
    Reg largest;
    Reg total;  ///< of this quarter's weights
  };

  CodeBuilder& code_;
  const Attention& attention_;
  DType weight_dtype_;
  bool is_rough_;
  std::vector<Row> rows_;
  std::vector<RunVariables> sums_;
};

}  // namespace fusile::gpu
