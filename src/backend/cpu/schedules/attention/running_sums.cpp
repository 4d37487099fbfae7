#include "backend/cpu/schedules/attention/running_sums.h"

#include <cmath>

#include "backend/cpu/math/elementary.h"

namespace fusile::cpu {
namespace {

/// In what is saved of a query: its largest score, its totals, and then its sums.
int64_t saved_pitch(const Blocks& blocks) { return 2 * blocks.how.lanes + blocks.features.block; }

}  // namespace

void for_each_vector(CodeBuilder& code, int lanes, const Expr& count, int64_t most,
                     const std::function<void(const Expr& positions)>& visit) {
  const auto one = [&](const Expr& vector) { visit(vector * lanes + CodeBuilder::lane(lanes)); };
  code.loop(0, ceil_div(count, lanes), one, 4, most / lanes);
}

RunningSums::RunningSums(CodeBuilder& code, const Blocks& blocks, const Span& queries)
    : code_(code),
      blocks_(blocks),
      attention_(blocks.attention),
      queries_(queries),
      lane_(CodeBuilder::lane(blocks.lanes())),
      maxima_(local(code, DType::Float32, queries.block())),
      totals_(local(code, DType::Float32, queries.block() * blocks.lanes())) {
  while (sums_.size() < blocks.of_values.size())
    sums_.push_back(local(code, DType::Float32, queries.block() * blocks.features.block));
}

void RunningSums::for_each_query(const std::function<void(const Expr&)>& visit) const {
  code_.loop(0, queries_.used, visit, 1, queries_.block());
}

void RunningSums::for_each_sum(const Expr& query,
                               const std::function<void(int buffer, const Expr& offset, const Expr& at)>& visit) {
  const int64_t count = blocks_.features.block;
  for (const int sums : sums_)
    for_each_vector(code_, blocks_.lanes(), count, count, [&](const Expr& at) { visit(sums, query * count + at, at); });
}

void RunningSums::clear() {
  const Reg zero = code_.constant(0.0, {DType::Float32});
  // One block's products overwrite the sums of each strip that sees it. Those of several add to whole strips.
  const bool is_overwritten = blocks_.keys.blocks == 1 && attention_.mask.holds == kNoTerm;
  const auto clear_sums = [&](const Expr& query) {
    for_each_sum(query, [&](int sums, const Expr& offset, const Expr& /*at*/) { code_.store(sums, offset, zero); });
  };
  const Expr rows = ceil_div(queries_.used, blocks_.how.height) * blocks_.how.height;
  code_.loop(0, is_overwritten ? 0 : rows, clear_sums, 1, queries_.block());
  if (attention_.score == kNoTerm) return;
  for_each_query([&](const Expr& query) {
    code_.store(maxima_, query, code_.constant(-kInfinity, {DType::Float32}));
    code_.store(totals_, query * blocks_.lanes() + lane_, zero);
  });
}

/// Scales the query's sums to a new largest score, and gives what is to be taken from each score.
Number RunningSums::shift_to(const Expr& query, Number largest) {
  const Number shift = select(largest.equals(-kInfinity), 0, largest);
  if (blocks_.keys.blocks != 1) {
    const Number scale = exp_of_negative(load(maxima_, query) - shift);
    const auto rescale = [&](int buffer, const Expr& offset, const Expr& /*at*/) {
      code_.store(buffer, offset, (load(buffer, offset) * scale).reg);
    };
    rescale(totals_, query * blocks_.lanes() + lane_, 0);
    for_each_sum(query, rescale);
  }
  code_.store(maxima_, query, largest.reg);
  return shift;
}

void RunningSums::weigh(const Expr& query, const Expr& count, const ScoreReader& score_at, int scratch,
                        const Expr& start, const std::function<void(const Expr& positions, Number weights)>& write) {
  const int lanes = blocks_.lanes();
  const Reg running = code_.variable(code_.widen(code_.load(maxima_, query), lanes));
  for_each_vector(code_, lanes, count, blocks_.keys.block, [&](const Expr& at) {
    const Number score = score_at(at);
    const Number most{&code_, code_.read(running)};
    code_.store(scratch, start + at, score.reg);
    // A NaN shows in the weights, so it may be passed over unless the largest score is wanted.
    code_.write(
        running,
        (attention_.statistics.empty() ? select(score > most, score, most) : most.apply(ScalarOp::Max, score)).reg);
  });
  const Number shift = shift_to(query, {&code_, code_.combine_lanes(ScalarOp::Max, code_.read(running))});
  const Reg total = code_.variable(code_.load(totals_, query * lanes + lane_));
  for_each_vector(code_, lanes, count, blocks_.keys.block, [&](const Expr& at) {
    const Number weight = exp_of_negative(load(scratch, start + at) - shift, attention_.halvings());
    code_.write(total, (weight + Number{&code_, code_.read(total)}).reg);
    write(at, weight);
  });
  code_.store(totals_, query * lanes + lane_, code_.read(total));
}

Reg RunningSums::has_masked_query() {
  const Reg found = code_.variable(code_.constant(int64_t{0}, {DType::Bool}));
  for_each_query([&](const Expr& query) {
    code_.write(found, (Number{&code_, code_.read(found)} | (load(maxima_, query) < Mask::kUnmasked)).reg);
  });
  return code_.read(found);
}

int64_t RunningSums::saved_elements(const Blocks& blocks) { return blocks.queries.block * saved_pitch(blocks); }

void RunningSums::save(int scratch, const Expr& start) {
  const int lanes = blocks_.lanes();
  for_each_query([&](const Expr& query) {
    const Expr own = start + query * saved_pitch(blocks_);
    code_.store(scratch, own, code_.load(maxima_, query));
    code_.store(scratch, own + lanes + lane_, code_.load(totals_, query * lanes + lane_));
    for_each_sum(query, [&](int sums, const Expr& offset, const Expr& at) {
      code_.store(scratch, own + 2 * lanes + at, code_.load(sums, offset));
    });
  });
}

void RunningSums::merge(int scratch, const Expr& start) {
  const int lanes = blocks_.lanes();
  for_each_query([&](const Expr& query) {
    const Expr own = start + query * saved_pitch(blocks_);
    const Number theirs = load(scratch, own);
    const Number scale = exp_of_negative(theirs - shift_to(query, theirs.apply(ScalarOp::Max, load(maxima_, query))));
    const auto add = [&](int buffer, const Expr& offset, const Expr& saved) {
      code_.store(buffer, offset, fma(load(scratch, own + saved), scale, load(buffer, offset)).reg);
    };
    add(totals_, query * lanes + lane_, lanes + lane_);
    for_each_sum(query, [&](int sums, const Expr& offset, const Expr& at) { add(sums, offset, 2 * lanes + at); });
  });
}

void RunningSums::finish(const Emitter& outer, const Span& features) {
  const int lanes = blocks_.lanes();
  for_each_query([&](const Expr& query) {
    Emitter of_query = outer.at(queries_.axes(), queries_.first + query);
    std::optional<SoftmaxResults> softmax;
    if (attention_.score != kNoTerm) {
      const Reg total = code_.combine_lanes(ScalarOp::Add, code_.load(totals_, query * lanes + lane_));
      softmax = {load(maxima_, query), {&code_, total}, std::ldexp(1.0, -attention_.halvings())};
    }
    const std::optional<Number> scale = bind_statistics(attention_, of_query, softmax);
    of_query.hoist();
    code_.when(code_.less(features.number, 1), [&] { Emitter(of_query).store(attention_.of_queries); });
    for_each_vector(
        code_, lanes, attention_.of_features.empty() ? 0 : features.used, features.block(), [&](const Expr& at) {
          // Without axes of their own, the features are one scalar.
          const Expr own = features.axes().empty() ? 0 : at;
          const Reg mask = exact_div(blocks_.features.extent, lanes) ? kNoReg : code_.less(own, features.used);
          Emitter points = of_query.at(features.axes(), features.first + own, mask);
          for (size_t k = 0; k < sums_.size(); ++k) {
            const Number sum = load(sums_[k], query * features.block() + own);
            points.bind(attention_.of_values[k].products[0].sum, (scale ? sum * *scale : sum).reg);
          }
          points.store(attention_.of_features);
        });
  });
}

}  // namespace fusile::cpu
