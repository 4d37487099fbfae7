#pragma once

#include "backend/gpu/schedules/attention/attention.h"
#include "kernel/code/number.h"

namespace fusile::gpu {

/// The queries of a block of threads, and which keys they see. All threads take part in what asks about the block.
class QueryBlock {
 public:
  /// So many blocks of keys are looked at together, with a bit for each.
  static constexpr int kRound = 32;
  struct Survey {
    Number all;
    Number are_seen;   ///< by some query
    Number are_edges;  ///< the mask, or the end of the keys, may matter there
  };

  QueryBlock(CodeBuilder& code, const Attention& attention, const FlashAttention& how, const Expr& head,
             const Expr& first_query);

  const Expr& thread() const { return thread_; }
  const Expr& quarter() const { return quarter_; }
  const Emitter& outer() const { return outer_; }
  /// A thread's. Past the last query, that is taken again.
  const std::vector<Emitter>& rows() const { return rows_; }
  /// Within the block.
  Expr query_of(size_t row, bool is_clamped = false) const;
  Reg exists(size_t row) const;
  int64_t most_queries() const;
  Emitter at_query(const Expr& query) const;
  /// A thread's run of keys.
  Emitter at_keys(const Emitter& from, const Expr& block, int unit, bool may_end = true) const;

  /// The bits that are set in any thread.
  Number in_any_thread(Number bits) const;
  /// Whether a block that is no edge has the mask's conditions all choose the score.
  bool has_proof() const;
  /// Whether a survey can find a block that is no edge, and simpler code would serve that.
  bool has_plain_blocks() const;
  Survey survey(const Expr& count, const std::function<Expr(const Expr& turn)>& block_of) const;

 private:
  Number bit(Reg is_set, const Expr& position) const;
  Reg sees(Emitter run) const;
  Reg sees_any(const Expr& block) const;
  Emitter proof_for(const Expr& block, int helpers) const;

  CodeBuilder& code_;
  const Attention& attention_;
  const FlashAttention& how_;
  Expr queries_;
  Expr keys_;
  Expr thread_;
  Expr quarter_;
  Expr first_query_;
  Emitter outer_;
  std::vector<Emitter> rows_;
};

}  // namespace fusile::gpu
