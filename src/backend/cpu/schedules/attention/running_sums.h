#pragma once

#include "backend/cpu/schedules/attention/blocks.h"
#include "kernel/schedule/attention_parts.h"

namespace fusile::cpu {

/// Computes a vector of a query's scores, given their positions among those that are being weighed.
using ScoreReader = std::function<Number(const Expr& positions)>;

/// What a task has summed for its queries so far. Under a softmax, that is relative to the largest score so far.
class RunningSums {
 public:
  RunningSums(CodeBuilder& code, const Blocks& blocks, const Span& queries);

  /// For each product with values, a local buffer as [query][feature].
  int buffer(size_t product) const { return sums_[product]; }

  void clear();
  /// Takes `count` more scores of a query in, and writes their weights. Scores pass through the buffer `scratch`.
  void weigh(const Expr& query, const Expr& count, const ScoreReader& score_at, int scratch, const Expr& start,
             const std::function<void(const Expr& positions, Number weights)>& write);
  /// Whether some query's largest score is so low that masked keys count for it.
  Reg has_masked_query();

  /// How many numbers `save` writes.
  static int64_t saved_elements(const Blocks& blocks);
  void save(int scratch, const Expr& start);
  /// Takes in what another task saved.
  void merge(int scratch, const Expr& start);

  /// Computes the rest of the body, and stores it.
  void finish(const Emitter& outer, const Span& features);

 private:
  Number load(int buffer, const Expr& offset) const { return {&code_, code_.load(buffer, offset)}; }
  void for_each_query(const std::function<void(const Expr&)>& visit) const;
  void for_each_sum(const Expr& query,
                    const std::function<void(int buffer, const Expr& offset, const Expr& at)>& visit);
  Number shift_to(const Expr& query, Number largest);

  CodeBuilder& code_;
  const Blocks& blocks_;
  const Attention& attention_;
  const Span& queries_;
  const Expr lane_;
  // Local buffers, by query.
  const int maxima_;
  const int totals_;  ///< of the weights, a vector each
  std::vector<int> sums_;
};

/// A loop over the first `count` of at most `most` positions, a vector at a time.
void for_each_vector(CodeBuilder& code, int lanes, const Expr& count, int64_t most,
                     const std::function<void(const Expr& positions)>& visit);

}  // namespace fusile::cpu
