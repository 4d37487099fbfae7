#include "kernel/patterns/online_softmax.h"

#include <cmath>

namespace fusile {
namespace {

using enum ScalarOp;

const Term* if_applies(const Body& body, TermId id, ScalarOp op) {
  return body.terms[id].applies(op) ? &body.terms[id] : nullptr;
}

}  // namespace

Reg OnlineSum::raise(CodeBuilder& code, Reg largest, Reg total, Reg value) {
  const Type type = code.type(largest);
  const Reg after = code.apply(Max, {code.read(largest), value});
  // Subtracting an infinity from itself would give NaN where the sum of the plain exponentials is right.
  const Reg is_finite = code.apply(Lt, {code.apply(Abs, {after}), code.constant(HUGE_VAL, type)});
  const Reg shift = code.apply(Select, {is_finite, after, code.constant(0.0, type)});
  code.write(total, rescaled(code, largest, total, shift));
  code.write(largest, after);
  return shift;
}

Reg OnlineSum::rescaled(CodeBuilder& code, Reg largest, Reg total, Reg shift) {
  const Reg factor = code.apply(Exp, {code.apply(Sub, {code.read(largest), shift})});
  return code.apply(Mul, {code.read(total), code.cast(factor, code.type(total).dtype)});
}

std::optional<OnlineSum> find_online_sum(const Body& body, const Stage& first, const Stage& second) {
  if (first.reductions.size() != 1 || second.reductions.size() != 1 || !second.stores.empty() ||
      !second.column_totals.empty())
    return {};
  const Term& maximum = body.terms[first.reductions[0]];
  const Term& sum = body.terms[second.reductions[0]];
  if (maximum.as<term::Reduce>()->combine != Max || sum.as<term::Reduce>()->combine != Add) return {};
  const Term* power = if_applies(body, sum.operands[0], Exp);
  if (power == nullptr) power = if_applies(body, sum.operands[0], ApproxExp);
  const Term* difference = power != nullptr ? if_applies(body, power->operands[0], Sub) : nullptr;
  if (difference == nullptr || difference->operands[0] != maximum.operands[0]) return {};
  const TermId shift = difference->operands[1];
  // The shift is the maximum, or a choice that puts something else in place of an infinite one.
  const Term* choice = if_applies(body, shift, Select);
  const bool is_maximum =
      shift == first.reductions[0] || (choice != nullptr && choice->operands[2] == first.reductions[0]);
  if (!is_maximum || (body.terms[shift].axes & body.reduced_axes()) != 0) return {};
  return OnlineSum{maximum.operands[0], first.reductions[0], shift, second.reductions[0]};
}

}  // namespace fusile
