#include "backend/gpu/schedules/reduction/paired_passes.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "kernel/patterns/online_softmax.h"

namespace fusile::gpu {
namespace {

using enum ScalarOp;

bool combines_by(const Term& reduction, ScalarOp op) { return reduction.as<term::Reduce>()->combine == op; }

bool is_operation(const Term& term, ScalarOp op, const std::vector<TermId>& operands) {
  return term.applies(op) && term.operands == operands;
}

/// `min(x == best or x is NaN ? position : nowhere)`
bool finds_position(const Body& body, TermId best, TermId second) {
  const Term& extreme = body.terms[best];
  const Term& least = body.terms[second];
  const Term& choice = body.terms[least.operands[0]];
  if (!(combines_by(extreme, Min) || combines_by(extreme, Max)) || !combines_by(least, Min) || !choice.applies(Select))
    return false;
  const TermId x = extreme.operands[0];
  const Term& test = body.terms[choice.operands[0]];
  const bool matches = is_float(extreme.dtype)
                           ? test.applies(Or) && is_operation(body.terms[test.operands[0]], Eq, {x, best}) &&
                                 is_operation(body.terms[test.operands[1]], Ne, {x, x})
                           : is_operation(test, Eq, {x, best});
  const auto* nowhere = body.terms[choice.operands[2]].as<term::Constant>();
  return matches && body.terms[choice.operands[1]].stage < extreme.stage && nowhere != nullptr &&
         nowhere->value == identity_of(Min, least.dtype);
}

/// The mean, if the reductions are the sums of the distances from it and of their squares.
std::optional<TermId> mean_of_spread(const Body& body, TermId total, std::span<const TermId> seconds) {
  const Term& sum = body.terms[total];
  const auto adds = [&](TermId reduction) { return combines_by(body.terms[reduction], Add); };
  if (seconds.size() != 2 || sum.dtype != DType::Float32 || !adds(total) || !std::ranges::all_of(seconds, adds))
    return {};
  const TermId distance = body.terms[seconds[0]].operands[0];
  const Term& difference = body.terms[distance];
  if (!difference.applies(Sub) || difference.operands[0] != sum.operands[0] ||
      !is_operation(body.terms[body.terms[seconds[1]].operands[0]], Mul, {distance, distance}))
    return {};
  const Term& mean = body.terms[difference.operands[1]];
  const bool is_mean = mean.applies(Div) && mean.operands[0] == total && (mean.axes & body.reduced_axes()) == 0;
  return is_mean ? std::optional(difference.operands[1]) : std::nullopt;
}

/// Subtracting an infinity from itself would give NaN, where the plain passes may not.
Reg finite_or_zero(CodeBuilder& code, Reg value) {
  const Type type = code.type(value);
  const Reg is_finite = code.apply(Lt, {code.apply(Abs, {value}), code.constant(HUGE_VAL, type)});
  return code.apply(Select, {is_finite, value, code.constant(0.0, type)});
}

Reg quick_exp(CodeBuilder& code, Reg x) {
  const Type type = code.type(x);
  return code.append({ins::QuickExp2{}, type, {code.apply(Mul, {x, code.constant(std::numbers::log2e, type)})}});
}

}  // namespace

void PairedPasses::refer(const Body& body, CodeBuilder& code, Emitter& point, Reg to) const {
  point.bind(reference, to);
  if (rough_power != kNoTerm)
    point.bind(rough_power, quick_exp(code, point.value(body.terms[rough_power].operands[0])));
}

Reg PairedPasses::reference_of(CodeBuilder& code, const Part& part) const {
  if (kind == Kind::Position) return part.first;
  if (kind == Kind::Exponentials) return finite_or_zero(code, part.first);
  const Reg one = code.constant(1.0, code.type(part.count));
  return finite_or_zero(code,
                        code.apply(Mul, {part.first, code.apply(Div, {one, code.apply(Max, {part.count, one})})}));
}

std::vector<Reg> PairedPasses::converted(CodeBuilder& code, const Part& part, Reg to) const {
  const Reg total = part.seconds[0];
  const Type type = code.type(total);
  if (kind == Kind::Exponentials) {
    const Reg drop = code.apply(Sub, {part.first, to});
    return {code.apply(Mul, {total, rough_power != kNoTerm ? quick_exp(code, drop) : code.apply(Exp, {drop})})};
  }
  if (kind == Kind::Position) {
    const Reg holds = code.apply(Or, {code.apply(Eq, {part.first, to}), code.apply(Ne, {part.first, part.first})});
    return {code.apply(Select, {holds, total, code.constant(identity_of(Min, type.dtype), type)})};
  }
  const Reg shift = code.apply(Sub, {reference_of(code, part), to});
  const Reg excess = code.apply(Fma, {part.count, shift, total});
  // Squares that have overflowed stay infinite.
  const Reg lowest = code.constant(double{std::numeric_limits<float>::lowest()}, type);
  const Reg growth = code.apply(Max, {code.apply(Mul, {shift, code.apply(Add, {total, excess})}), lowest});
  return {excess, code.apply(Add, {part.seconds[1], growth})};
}

std::optional<PairedPasses> find_paired_passes(const Body& body, const Stage& first, const Stage& second) {
  using enum PairedPasses::Kind;
  if (const std::optional<OnlineSum> online = find_online_sum(body, first, second)) {
    const TermId power = body.terms[online->sum].operands[0];
    const bool is_rough = body.terms[power].applies(ApproxExp) && body.terms[power].dtype == DType::Float32;
    return PairedPasses{Exponentials, online->maximum, online->shift, {online->sum}, is_rough ? power : kNoTerm};
  }
  if (first.reductions.size() != 1 || !second.stores.empty() || !second.column_totals.empty()) return {};
  const TermId result = first.reductions[0];
  if (second.reductions.size() == 1 && finds_position(body, result, second.reductions[0]))
    return PairedPasses{Position, result, result, second.reductions};
  for (const auto& seconds : {second.reductions, std::vector(second.reductions.rbegin(), second.reductions.rend())}) {
    if (const std::optional<TermId> mean = mean_of_spread(body, result, seconds))
      return PairedPasses{Spread, result, *mean, seconds};
  }
  return {};
}

}  // namespace fusile::gpu
