#include "backend/gpu/schedules/attention/running_sums.h"

#include <cmath>

namespace fusile::gpu {

using enum ScalarOp;

RunningSums::RunningSums(CodeBuilder& code, const Attention& attention, const FlashAttention& how)
    : code_(code),
      attention_(attention),
      weight_dtype_(attention.of_values.empty() ? DType::Float32 : element_of(attention.of_values[0], how.mma)) {
  const auto variable = [&](int lanes) { return code.variable(code.constant(0.0, {DType::Float32, lanes})); };
  for (int i = 0; i < 2 * how.tiles; ++i) {
    Row& row = rows_.emplace_back(Row{variable(1), variable(1), Runs(attention.of_values.size())});
    for (std::vector<Reg>& units : row.sums) {
      while (std::ssize(units) < how.features / kUnit) units.push_back(variable(kRun));
    }
  }
}

void RunningSums::clear() const {
  const Reg zero = code_.constant(0.0, {DType::Float32});
  for (const Row& row : rows_) {
    code_.write(row.largest, code_.constant(-kInfinity, {DType::Float32}));
    code_.write(row.total, zero);
    for (const std::vector<Reg>& units : row.sums) {
      for (const Reg sum : units) code_.write(sum, zero);
    }
  }
}

/// Rounding to 16 bits drops the digits that the precise function adds.
Number RunningSums::exp(Number x) const { return x.apply(is_half(weight_dtype_) ? ApproxExp : Exp); }

/// Float16 has no room for that, and its values cannot overflow a sum.
double RunningSums::weight_scale() const {
  return weight_dtype_ == DType::Float16 ? 1 : std::ldexp(1.0, -attention_.halvings());
}

Number RunningSums::across_quarters(ScalarOp combine, Number x) const {
  for (const int distance : {1, 2})
    x = x.apply(combine, Number{&code_, code_.append({ins::WarpExchange{distance}, code_.type(x.reg), {x.reg}})});
  return x;
}

/// Scales the query's sums to a new largest score, and gives what is to be taken from each score.
Number RunningSums::shift_to(size_t row, Number largest) const {
  const Row& own = rows_[row];
  const Number shift = select(largest.equals(-kInfinity), 0, largest);
  const Number scale = exp(read(own.largest) - shift);
  code_.write(own.largest, largest.reg);
  code_.write(own.total, (read(own.total) * scale).reg);
  for (const std::vector<Reg>& units : own.sums) {
    for (const Reg sum : units) code_.write(sum, (read(sum) * scale).reg);
  }
  return shift;
}

std::vector<Reg> RunningSums::weigh(size_t row, std::span<const Reg> scores) const {
  const Number most = across_quarters(Max, {&code_, code_.combine_lanes(Max, code_.combine_all(Max, scores))});
  const Number shift = shift_to(row, most.apply(Max, read(rows_[row].largest)));
  std::vector<Reg> weights;
  for (const Reg score : scores) weights.push_back((exp(Number{&code_, score} - shift) * weight_scale()).reg);
  const Number more{&code_, code_.combine_lanes(Add, code_.combine_all(Add, weights))};
  code_.write(rows_[row].total, (read(rows_[row].total) + more).reg);
  for (Reg& weight : weights) weight = code_.cast(weight, weight_dtype_);
  return weights;
}

void RunningSums::add_product(size_t number, const StagedProduct& product, const Runs& weights) const {
  Runs sums(rows_.size());
  for (size_t row = 0; row < rows_.size(); ++row) {
    for (const Reg sum : rows_[row].sums[number]) sums[row].push_back(code_.read(sum));
  }
  sums = product.add_product(std::move(sums), weights);
  for (size_t row = 0; row < rows_.size(); ++row) {
    for (size_t unit = 0; unit < sums[row].size(); ++unit) code_.write(rows_[row].sums[number][unit], sums[row][unit]);
  }
}

Reg RunningSums::has_masked_query() const {
  std::vector<Reg> are_masked;
  for (const Row& row : rows_) are_masked.push_back((read(row.largest) < Mask::kUnmasked).reg);
  return code_.combine_all(Or, are_masked);
}

int RunningSums::saved_runs(const Attention& attention, const FlashAttention& how) {
  return 1 + static_cast<int>(attention.of_values.size()) * how.features / kUnit;
}

void RunningSums::save(size_t row, int scratch, const Expr& start, int64_t pitch) const {
  code_.store(scratch, start, code_.read(rows_[row].largest));
  code_.store(scratch, start + 1, code_.read(rows_[row].total));
  Expr offset = start + CodeBuilder::lane(kRun);
  for (const std::vector<Reg>& units : rows_[row].sums) {
    for (const Reg sum : units) code_.store(scratch, offset += pitch, code_.read(sum));
  }
}

void RunningSums::merge(size_t row, int scratch, const Expr& start, int64_t pitch) const {
  const Number theirs{&code_, code_.load(scratch, start)};
  const Number scale = exp(theirs - shift_to(row, theirs.apply(Max, read(rows_[row].largest))));
  const auto add = [&](Reg variable, const Expr& offset) {
    code_.write(variable, fma({&code_, code_.load(scratch, offset)}, scale, read(variable)).reg);
  };
  add(rows_[row].total, start + 1);
  Expr offset = start + CodeBuilder::lane(kRun);
  for (const std::vector<Reg>& units : rows_[row].sums) {
    for (const Reg sum : units) add(sum, offset += pitch);
  }
}

std::optional<SoftmaxResults> RunningSums::finish_softmax(size_t row) const {
  if (attention_.score == kNoTerm) return {};
  return SoftmaxResults{read(rows_[row].largest), across_quarters(Add, read(rows_[row].total)), weight_scale()};
}

}  // namespace fusile::gpu
