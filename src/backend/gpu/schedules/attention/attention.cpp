#include "backend/gpu/schedules/attention/attention.h"

#include "backend/gpu/schedules/attention/running_sums.h"

namespace fusile::gpu {
namespace {

int threads_of(const FlashAttention& how) { return how.warps * kWarpThreads; }
int queries_of(const FlashAttention& how) { return how.warps * how.tiles * kTileRows; }
/// What a block saves of a part of the keys.
int64_t saved_elements(const Attention& attention, const FlashAttention& how) {
  return int64_t{queries_of(how)} * kUnit * RunningSums::saved_runs(attention, how);
}

class AttentionBlock {
 public:
  /// `place` has the head, the block of features and that of queries.
  AttentionBlock(CodeBuilder& code, const Attention& attention, const FlashAttention& how, const Shape& place)
      : code_(code),
        attention_(attention),
        how_(how),
        queries_(attention.count(attention.queries())),
        keys_(attention.count(attention.keys())),
        key_blocks_(ceil_div(keys_, how.keys)),
        thread_(code.coordinate(ins::Coordinate::Kind::Thread, threads_of(how))),
        quarter_(mod(thread_, kQuarters)),
        // Under a causal mask the last queries take longest, so they start first.
        first_query_(code.name(code.index(ceil_div(queries_, queries_of(how)) - 1 - place[2]),
                               ceil_div(queries_, queries_of(how))) *
                     queries_of(how)),
        first_feature_(place[1] * how.features),
        outer_(Emitter(attention.body(), code).at(attention.outer(), place[0])),
        sums_(code, attention, how),
        votes_(code.allocate(Code::Buffer::Space::Shared, DType::Int32, how.warps)),
        has_skipped_(code.variable(truth(false))) {
    for (const Gemm& gemm : attention.of_keys) of_keys_.emplace_back(code, gemm, how.mma, thread_, how.keys, how.depth);
    for (const Gemm& gemm : attention.of_values)
      of_values_.emplace_back(code, gemm, how.mma, thread_, how.features, how.keys);
    for (int row = 0; row < 2 * how.tiles; ++row)
      rows_.push_back(outer_.clamped(attention.queries(), first_query_ + query_of(row), queries_of(how)));
  }

  void take_all() {
    const Reg is_unsure = code_.variable(truth(true));
    code_.loop(0, may_start_again() ? 2 : 1, [&](const Expr& attempt) {
      code_.when(code_.read(is_unsure), [&] {
        walk_keys(code_.less(0, attempt));
        if (may_start_again())
          code_.write(is_unsure, vote(code_.both(code_.read(has_skipped_), sums_.has_masked_query())));
      });
    });
    finish();
  }

  void take_part(const Expr& part, int scratch, const Expr& start) {
    walk_keys(truth(false), part, how_.parts);
    for (int row = 0; row < std::ssize(rows_); ++row)
      code_.when(exists(row), [&] { sums_.save(row, scratch, start + saved_at(query_of(row)), saved_pitch()); });
  }

  void combine_parts(int scratch, const Expr& start) {
    sums_.clear();
    code_.loop(0, how_.parts, [&](const Expr& part) {
      for (int row = 0; row < std::ssize(rows_); ++row) {
        const Expr query = min(query_of(row), queries_ - first_query_ - 1);
        sums_.merge(row, scratch, start + part * saved_elements(attention_, how_) + saved_at(query), saved_pitch());
      }
    });
    if (may_start_again()) code_.when(vote(sums_.has_masked_query()), [&] { walk_keys(truth(true)); });
    finish();
  }

 private:
  Reg truth(bool value) const { return code_.constant(int64_t{value}, {DType::Bool}); }
  Number number(Reg reg) const { return {&code_, reg}; }
  void barrier() const { code_.append({ins::Barrier{}}); }
  bool may_start_again() const { return attention_.score != kNoTerm && attention_.mask.holds != kNoTerm; }
  Expr depth_blocks() const { return ceil_div(attention_.count(attention_.depth()), how_.depth); }

  /// Within the block.
  Expr query_of(int row) const {
    const Division place = divide(floor_div(thread_, kQuarters), kGroups);
    return place.quotient * how_.tiles * kTileRows + row * kGroups + place.remainder;
  }
  Reg exists(int row) const {
    return exact_div(queries_, queries_of(how_)) ? kNoReg : code_.less(first_query_ + query_of(row), queries_);
  }
  Expr saved_at(const Expr& query) const { return query * kUnit + quarter_ * kRun; }
  int64_t saved_pitch() const { return int64_t{queries_of(how_)} * kUnit; }

  Emitter at_keys(const Emitter& row, const Expr& block, int unit) const {
    const Expr keys = block * how_.keys + unit * kUnit + quarter_ * kRun + CodeBuilder::lane(kRun);
    return row.at(attention_.keys(), keys, exact_div(keys_, how_.keys) ? kNoReg : code_.less(keys, keys_));
  }

  /// Whether the scalar holds in any thread of the block.
  Reg vote(Reg holds) const {
    Number any = number(holds).cast(DType::Int32);
    for (int distance = 1; distance < kWarpThreads; distance *= 2)
      any = any | number(code_.append({ins::WarpExchange{distance}, {DType::Int32}, {any.reg}}));
    barrier();
    code_.store(votes_, floor_div(thread_, kWarpThreads), any.reg, code_.less(mod(thread_, kWarpThreads), 1));
    barrier();
    for (int warp = 0; warp < how_.warps; ++warp) any = any | number(code_.load(votes_, warp));
    return (any > 0).reg;
  }

  Reg sees_any(const Expr& block) const {
    std::vector<Reg> seen;
    for (const Emitter& row : rows_) {
      for (int unit = 0; unit < how_.keys / kUnit; ++unit) {
        Emitter points = at_keys(row, block, unit);
        seen.push_back(
            code_.widen(code_.both(points.mask(), (~number(points.value(attention_.mask.holds))).reg), kRun));
      }
    }
    return vote(code_.combine_lanes(ScalarOp::Or, code_.combine_all(ScalarOp::Or, seen)));
  }

  /// The blocks of keys are taken in rounds, before each of which every thread tries to prove one of them hidden.
  void walk_keys(Reg sees_all, const Expr& part = 0, int parts = 1) {
    sums_.clear();
    std::vector<Runs> queries;
    for (size_t k = 0; depth_blocks() == 1 && k < of_keys_.size(); ++k)
      queries.push_back(of_keys_[k].load_rows(rows_, 0));
    const Expr turns = ceil_div(key_blocks_ - part, parts);
    const auto block_of = [&](const Expr& turn) { return code_.name(code_.index(turn * parts + part), key_blocks_); };
    const auto take_turn = [&](const Expr& turn, const std::function<Reg(const Expr& block)>& is_seen) {
      const Expr block = block_of(turn);
      const Reg takes = is_seen ? (number(sees_all) | number(is_seen(block))).reg : kNoReg;
      if (is_seen) code_.write(has_skipped_, (number(code_.read(has_skipped_)) | ~number(takes)).reg);
      code_.when(takes, [&] { take_block(block, queries); });
    };
    const Mask& mask = attention_.mask;
    if (mask.for_block.holds == kNoTerm || !mask.for_block.is_sharp) {
      std::function<Reg(const Expr&)> is_seen;
      if (mask.holds != kNoTerm) is_seen = [&](const Expr& block) { return sees_any(block); };
      return code_.loop(
          0, turns, [&](const Expr& turn) { take_turn(turn, is_seen); }, 1, key_blocks_);
    }
    const int threads = threads_of(how_);
    const int are_hidden = code_.allocate(Code::Buffer::Space::Shared, DType::Bool, threads);
    const auto take_round = [&](const Expr& round) {
      barrier();
      code_.when(code_.less(round * threads + thread_, turns),
                 [&] { code_.store(are_hidden, thread_, is_proven_hidden(block_of(round * threads + thread_))); });
      barrier();
      const auto take = [&](const Expr& turn) {
        take_turn(round * threads + turn,
                  [&](const Expr& /*block*/) { return (~number(code_.load(are_hidden, turn))).reg; });
      };
      code_.loop(0, min(threads, turns - round * threads), take, 1, threads);
    };
    code_.loop(0, ceil_div(turns, threads), take_round, 1, ceil_div(key_blocks_, threads));
  }

  Reg is_proven_hidden(const Expr& block) const {
    Emitter proof = outer_;
    bind_extremes(code_, attention_, proof, {.first = first_query_, .most = queries_of(how_)});
    bind_extremes(code_, attention_, proof, {.is_of_keys = true, .first = block * how_.keys, .most = how_.keys});
    return proof.value(attention_.mask.for_block.holds);
  }

  void take_block(const Expr& block, const std::vector<Runs>& queries) {
    const std::vector<Runs> products = multiply_keys(block, queries);
    std::vector<Runs> weights(of_values_.size(), Runs(rows_.size()));
    for (size_t row = 0; row < rows_.size(); ++row) {
      std::vector<Reg> scores;
      for (int unit = 0; unit < how_.keys / kUnit; ++unit) {
        Emitter points = at_keys(rows_[row], block, unit);
        for (size_t k = 0; k < products.size(); ++k)
          points.bind(attention_.of_keys[k].products[0].sum, products[k][row][unit]);
        if (attention_.score != kNoTerm)
          scores.push_back(value_or(code_, points, attention_.score, -kInfinity, kRun).reg);
        for (size_t k = 0; attention_.score == kNoTerm && k < weights.size(); ++k)
          weights[k][row].push_back(value_or(code_, points, of_values_[k].factor(0), 0, kRun).reg);
      }
      if (scores.empty()) continue;
      const std::vector<Reg> weighed = sums_.weigh(row, scores);
      for (Runs& each : weights) each[row] = weighed;
    }
    for (size_t k = 0; k < weights.size(); ++k) sums_.add_product(k, of_values_[k], weights[k]);
  }

  /// The values are staged too. Queries that are not given are loaded for each block of the depth.
  std::vector<Runs> multiply_keys(const Expr& block, const std::vector<Runs>& queries) {
    const Reg zero = code_.constant(0.0, {DType::Float32, kRun});
    std::vector<Runs> variables(of_keys_.size(), Runs(rows_.size(), std::vector<Reg>(how_.keys / kUnit)));
    const auto each = [](Runs runs, const auto& change) {
      for (size_t row = 0; row < runs.size(); ++row) {
        for (size_t unit = 0; unit < runs[row].size(); ++unit) change(runs[row][unit], row, unit);
      }
      return runs;
    };
    const auto read = [&](Reg& reg, size_t, size_t) { reg = code_.read(reg); };
    for (Runs& runs : variables) runs = each(runs, [&](Reg& reg, size_t, size_t) { reg = code_.variable(zero); });
    code_.loop(0, depth_blocks(), [&](const Expr& number) {
      barrier();
      for (const StagedProduct& product : of_keys_) product.stage(outer_, block * how_.keys, number * how_.depth);
      code_.when(code_.less(number, 1), [&] {
        for (const StagedProduct& product : of_values_) product.stage(outer_, first_feature_, block * how_.keys);
      });
      barrier();
      for (size_t k = 0; k < of_keys_.size(); ++k) {
        const Runs rows = queries.empty() ? of_keys_[k].load_rows(rows_, number * how_.depth) : queries[k];
        const Runs sums = of_keys_[k].add_product(each(variables[k], read), rows);
        each(variables[k], [&](Reg& variable, size_t row, size_t unit) { code_.write(variable, sums[row][unit]); });
      }
    });
    for (Runs& runs : variables) runs = each(runs, read);
    return variables;
  }

  void finish() {
    const Expr features = attention_.count(attention_.features);
    for (int row = 0; row < std::ssize(rows_); ++row) {
      const std::optional<SoftmaxResults> softmax = sums_.finish_softmax(row);
      code_.when(exists(row), [&] {
        Emitter of_query = rows_[row];
        const std::optional<Number> scale = bind_statistics(attention_, of_query, softmax);
        code_.when(code_.less(first_feature_ + quarter_, 1), [&] { Emitter(of_query).store(attention_.of_queries); });
        for (int unit = 0; unit < how_.features / kUnit && !attention_.of_features.empty(); ++unit) {
          // Without axes of their own, the features are one scalar.
          const bool is_scalar = attention_.features.empty();
          const Expr at = first_feature_ + unit * kUnit + quarter_ * kRun + (is_scalar ? 0 : CodeBuilder::lane(kRun));
          Emitter points = of_query.at(attention_.features, at, code_.less(at, features));
          for (size_t k = 0; k < of_values_.size(); ++k) {
            const Reg sum = (scale ? sums_.sum(k, row, unit) * *scale : sums_.sum(k, row, unit)).reg;
            points.bind(attention_.of_values[k].products[0].sum, is_scalar ? code_.shuffle({sum}, {0}) : sum);
          }
          points.store(attention_.of_features);
        }
      });
    }
  }

  CodeBuilder& code_;
  const Attention& attention_;
  const FlashAttention& how_;
  const Expr queries_;
  const Expr keys_;
  const Expr key_blocks_;
  const Expr thread_;
  const Expr quarter_;
  const Expr first_query_;
  const Expr first_feature_;
  const Emitter outer_;
  const RunningSums sums_;
  const int votes_;  ///< a shared buffer, by warp
  const Reg has_skipped_;
  std::vector<StagedProduct> of_keys_;
  std::vector<StagedProduct> of_values_;
  std::vector<Emitter> rows_;  ///< past the last query, that is taken again
};

}  // namespace

Lowered lower_attention(const Bundle& kernel, const Schedule& schedule, const GpuInfo& /*gpu*/) {
  const Attention attention = find_attention(kernel.body()).value();
  const auto how = decode<FlashAttention>(schedule);
  const Shape grid{attention.count(attention.outer()), ceil_div(attention.count(attention.features), how.features),
                   ceil_div(attention.count(attention.queries()), queries_of(how))};
  const bool has_parts = how.parts > 1 && attention.score != kNoTerm;
  const auto scratch = static_cast<int>(attention.body().buffers.size());
  const int64_t saved = saved_elements(attention, how);

  Lowered lowered;
  const auto launch = [&](const char* name, int parts, const auto& emit) {
    CodeBuilder code(
        signature_of(attention.body(), kernel.assumptions(), std::vector(has_parts ? 1 : 0, DType::Float32)));
    const Expr blocks = element_count(grid) * parts;
    const Division place = divide(code.coordinate(ins::Coordinate::Kind::Block, blocks), parts);
    AttentionBlock block(code, attention, how, unflatten_index(place.quotient, grid));
    emit(block, place.remainder, place.quotient * how.parts * saved);
    lowered.launches.push_back({name, std::move(code).finish(), blocks, threads_of(how), 1, true});
  };
  if (!has_parts) {
    launch("fusile_attention", 1, [](AttentionBlock& block, const Expr&, const Expr&) { block.take_all(); });
    return lowered;
  }
  launch("fusile_attention_part", how.parts, [&](AttentionBlock& block, const Expr& part, const Expr& start) {
    block.take_part(part, scratch, start + part * saved);
  });
  launch("fusile_attention", 1,
         [&](AttentionBlock& block, const Expr&, const Expr& start) { block.combine_parts(scratch, start); });
  lowered.scratch_bytes = {element_count(grid) * how.parts * saved * byte_size(DType::Float32)};
  return lowered;
}

}  // namespace fusile::gpu
