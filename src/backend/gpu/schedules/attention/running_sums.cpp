#include "backend/gpu/schedules/attention/running_sums.h"

#include <cmath>
#include <numbers>

#include "backend/gpu/schedules/gemv/layout.h"

namespace fusile::gpu {
namespace {

using enum ScalarOp;

/// Up to here, a shift can be scaled to base 2 by itself. That rounds it by far less than a weight is rounded.
constexpr double kMaxScaledShift = 128;

/// The loads of so many parts are under way together.
constexpr int kPartsAtOnce = 8;

Number shift_for(Number largest) { return select(largest.equals(-kInfinity), 0, largest); }

int units_of(const Attention& attention, const FlashAttention& how) {
  return attention.features.empty() ? 1 : how.features / kUnit;
}

}  // namespace

RunningSums::RunningSums(CodeBuilder& code, const Attention& attention, const FlashAttention& how)
    : code_(code),
      attention_(attention),
      weight_dtype_(attention.of_values.empty() ? DType::Float32 : element_of(attention.of_values[0], how.atom)),
      is_rough_(is_half(weight_dtype_) || (attention.score == kNoTerm && attention.features.empty() &&
                                           is_half(element_of(attention.of_keys[0], how.atom)))) {
  const Reg zero = code.constant(0.0, {DType::Float32});
  for (int i = 0; i < rows_of_thread(attention, how); ++i) rows_.push_back({code.variable(zero), code.variable(zero)});
  while (sums_.size() < attention.of_values.size()) sums_.emplace_back(code, rows_.size(), units_of(attention, how));
}

void RunningSums::clear() const {
  const Reg zero = code_.constant(0.0, {DType::Float32});
  for (size_t row = 0; row < rows_.size(); ++row) {
    code_.write(rows_[row].largest, code_.constant(-kInfinity, {DType::Float32}));
    code_.write(rows_[row].total, zero);
    for (const RunVariables& each : sums_) {
      for (const Reg sum : each.of_row(row)) code_.write(sum, zero);
    }
  }
}

Number RunningSums::exp2(Number x) const {
  return {&code_, code_.append({ins::QuickExp2{}, code_.type(x.reg), {x.reg}})};
}
Number RunningSums::exp(Number x) const { return is_rough_ ? exp2(x * std::numbers::log2e) : x.apply(Exp); }

/// Float16 has no room for that, and its values cannot overflow a sum.
int RunningSums::halvings() const { return weight_dtype_ == DType::Float16 ? 0 : attention_.halvings(); }

Number RunningSums::across_quarters(ScalarOp combine, Reg x) const {
  return {&code_, code_.combine_threads(combine, code_.combine_lanes(combine, x), kQuarters)};
}

/// Scales the query's sums to a new largest score, and gives what is to be taken from each score.
Number RunningSums::shift_to(size_t row, Number largest) const {
  const Row& own = rows_[row];
  const Number shift = shift_for(largest);
  const Number scale = exp(read(own.largest) - shift);
  code_.write(own.largest, largest.reg);
  code_.write(own.total, (read(own.total) * scale).reg);
  for (const RunVariables& each : sums_) {
    for (const Reg sum : each.of_row(row)) code_.write(sum, (read(sum) * scale).reg);
  }
  return shift;
}

void RunningSums::take_off_large_shifts(Runs& scores, std::vector<Number>& shifts) const {
  const RunVariables shifted(code_, scores.size(), scores[0].size());
  shifted.write(scores);
  std::vector<Reg> are_large;
  for (const Number shift : shifts) are_large.push_back((abs(shift) > kMaxScaledShift).reg);
  // Each row decides for itself, since another may hold anything.
  const auto large_part = [&](size_t row) {
    return select({&code_, are_large[row]}, shifts[row], shifts[row].like(0));
  };
  code_.when(code_.combine_all(Or, are_large), [&] {
    for (size_t row = 0; row < scores.size(); ++row) {
      for (const Reg score : shifted.of_row(row)) code_.write(score, (read(score) - large_part(row)).reg);
    }
  });
  scores = shifted.read();
  for (size_t row = 0; row < scores.size(); ++row) shifts[row] = select({&code_, are_large[row]}, 0, shifts[row]);
}

Runs RunningSums::weigh(Runs scores) const {
  std::vector<Number> shifts;
  for (size_t row = 0; row < rows_.size(); ++row) {
    const Number most = across_quarters(Max, code_.combine_all(Max, scores[row]));
    shifts.push_back(shift_to(row, most.apply(Max, read(rows_[row].largest))));
  }
  if (is_rough_) take_off_large_shifts(scores, shifts);
  for (size_t row = 0; row < rows_.size(); ++row) {
    for (Reg& run : scores[row]) {
      const Number score{&code_, run};
      run = is_rough_ ? exp2(fma(score, std::numbers::log2e, fma(shifts[row], -std::numbers::log2e, -halvings()))).reg
                      : (exp(score - shifts[row]) * std::ldexp(1.0, -halvings())).reg;
    }
    const Number more{&code_, code_.combine_lanes(Add, code_.combine_all(Add, scores[row]))};
    code_.write(rows_[row].total, (read(rows_[row].total) + more).reg);
    for (Reg& weight : scores[row]) weight = code_.cast(weight, weight_dtype_);
  }
  return scores;
}

Reg RunningSums::is_masked(size_t row) const { return (read(rows_[row].largest) < Mask::kUnmasked).reg; }

int RunningSums::saved_runs(const Attention& attention, const FlashAttention& how) {
  return 1 + static_cast<int>(attention.of_values.size()) * units_of(attention, how);
}

void RunningSums::save(size_t row, int scratch, const Expr& start, int64_t pitch) const {
  code_.store(scratch, start, code_.read(rows_[row].largest));
  code_.store(scratch, start + 1, code_.read(rows_[row].total));
  Expr offset = start + CodeBuilder::lane(kRun);
  for (const RunVariables& each : sums_) {
    for (const Reg sum : each.of_row(row)) code_.store(scratch, offset += pitch, code_.read(sum));
  }
}

void RunningSums::merge(size_t row, int scratch, int parts, const std::function<Expr(const Expr&)>& start_of,
                        int64_t pitch) const {
  const Row& own = rows_[row];
  const auto load = [&](const Expr& offset) { return Number{&code_, code_.load(scratch, offset)}; };
  const auto take_largest = [&](const Expr& part) {
    code_.write(own.largest, load(start_of(part)).apply(Max, read(own.largest)).reg);
  };
  code_.loop(0, parts, take_largest, kPartsAtOnce);
  const Number shift = shift_for(read(own.largest));
  const auto take_sums = [&](const Expr& part) {
    const Number scale = exp(load(start_of(part)) - shift);
    const auto add = [&](Reg variable, const Expr& offset) {
      code_.write(variable, fma(load(offset), scale, read(variable)).reg);
    };
    add(own.total, start_of(part) + 1);
    Expr offset = start_of(part) + CodeBuilder::lane(kRun);
    for (const RunVariables& each : sums_) {
      for (const Reg sum : each.of_row(row)) add(sum, offset += pitch);
    }
  };
  code_.loop(0, parts, take_sums, kPartsAtOnce);
}

std::optional<SoftmaxResults> RunningSums::finish_softmax(size_t row) const {
  if (attention_.score == kNoTerm) return {};
  return SoftmaxResults{read(rows_[row].largest), across_quarters(Add, code_.read(rows_[row].total)),
                        std::ldexp(1.0, -halvings())};
}

}  // namespace fusile::gpu
