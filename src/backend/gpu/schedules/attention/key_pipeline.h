#pragma once

#include "backend/gpu/schedules/attention/query_block.h"

namespace fusile::gpu {

/// What is staged for each block of keys. The backward multiplies by the same block in two ways, and has it once.
struct StagingPlan {
  StagingPlan(const Attention& attention, const FlashAttention& how);
  int64_t bytes() const;

  struct Factor {
    const Gemm* gemm;
    bool is_of_values;
    SharedFactor::Sizes sizes;
  };
  /// Those of the keys' products come first.
  std::vector<Factor> factors;
  /// The factor of each product with values. A plain sum along the keys has none.
  std::vector<size_t> of_values;
  /// By product with keys, where a warp group reads the queries from shared memory.
  std::vector<std::optional<SharedFactor::Sizes>> queries;
  /// Otherwise the keys are staged for each block of the depth, when that is needed.
  bool has_whole_depth;
};

/// Brings the blocks of keys and values to shared memory ahead of their turn, and multiplies by them.
class KeyPipeline {
 public:
  KeyPipeline(CodeBuilder& code, const Attention& attention, const FlashAttention& how, const QueryBlock& queries,
              const Expr& first_feature);

  /// Calls `take` for each turn whose bit is set, once its block is in that slot.
  void walk(Number turns, Reg is_first_round, const std::function<Expr(const Expr& turn)>& block_of,
            const std::function<void(const Expr& turn, const Expr& slot)>& take) const;

  /// Starts the products with the keys. What it returns waits for them.
  std::function<std::vector<Runs>()> multiply_keys(const Expr& block, const Expr& slot) const;
  const std::vector<WarpProduct>& of_values() const { return of_values_; }

 private:
  void fill(size_t factor, const Expr& block, const Expr& slot, const Expr& first_column) const;
  void fill_queries(const Expr& first_step) const;
  std::function<Runs()> start(size_t product, const Runs& queries, const Expr& slot, const Runs& sums) const;
  Runs load_queries(size_t product, const Expr& first_step) const;
  std::vector<Runs> multiply_in_blocks(const Expr& block) const;
  Emitter within(const Emitter& from, std::span<const int> axes, const Expr& position) const;

  CodeBuilder& code_;
  const Attention& attention_;
  const FlashAttention& how_;
  const QueryBlock& queries_;
  Expr first_feature_;
  StagingPlan plan_;
  std::vector<SharedFactor> shared_;
  std::vector<std::optional<SharedFactor>> shared_queries_;
  std::vector<WarpProduct> of_keys_;
  std::vector<WarpProduct> of_values_;
  std::vector<Runs> held_queries_;  ///< if the depth is whole, and they are not shared
};

}  // namespace fusile::gpu
