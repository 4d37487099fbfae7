#include "kernel/code/emitter.h"

#include <algorithm>
#include <numeric>

#include "kernel/code/strided_load.h"
#include "kernel/code/threefry.h"
#include "kernel/patterns/accesses.h"
#include "support/error.h"
#include "support/overloaded.h"

namespace fusile {
namespace {

Reg from_bits(CodeBuilder& code, Reg bits, DType dtype) {
  return code.bitcast(code.cast(bits, integer_as_wide_as(dtype)), dtype);
}

/// Whether the body loads the element at that distance from the one that `term` loads, under the same guard.
bool has_neighbour(const Body& body, const Term& term, int distance) {
  const term::Load& load = *term.as<term::Load>();
  const Expr wanted = load.offset + distance;
  return std::ranges::any_of(body.terms, [&](const Term& other) {
    const auto* neighbour = other.as<term::Load>();
    return neighbour != nullptr && neighbour->buffer == load.buffer && neighbour->offset == wanted &&
           other.guard == term.guard && other.operands == term.operands;
  });
}

}  // namespace

Code signature_of(const Body& body, const Assumptions& assumptions, std::span<const DType> scratch) {
  Code code{.size_count = static_cast<int>(body.sizes.size()),
            .index_dtype = assumptions.narrow_indices ? DType::Int32 : DType::Int64};
  for (size_t i = 0; i < body.buffers.size(); ++i) {
    const Body::Buffer& buffer = body.buffers[i];
    code.buffers.push_back({.space = Code::Buffer::Space::Argument,
                            .dtype = buffer.dtype,
                            .alignment = assumptions.alignments[i],
                            .written = buffer.written,
                            .shares_memory = buffer.shares_memory});
  }
  for (const DType dtype : scratch) code.buffers.push_back({Code::Buffer::Space::Argument, dtype, 64});
  return code;
}

Emitter::Emitter(const Body& body, CodeBuilder& code)
    : body_(&body), code_(&code), position_(body.axes.size()), values_(body.terms.size(), kNoReg) {}

Emitter Emitter::at(std::span<const int> axes, const Expr& position, Reg mask) const {
  Emitter inner = *this;
  const Shape index = unflatten_index(position, extents(*body_, axes));
  AxisSet moved = 0;
  for (size_t i = 0; i < axes.size(); ++i) {
    inner.position_[axes[i]] = index[i];
    moved |= AxisSet{1} << axes[i];
    // A division by a size could trap, so compilers leave it in whichever loop first needs it.
    if (i > 0 && !body_->axes[axes[i]].extent.constant() && !position.mentions(Role::Lane)) {
      for (const size_t part : {i - 1, i}) code_->index(index[part]);
    }
  }
  for (size_t term = 0; term < values_.size(); ++term) {
    if ((body_->terms[term].axes & moved) != 0) inner.values_[term] = kNoReg;
  }
  inner.placed_ |= moved;
  if (mask != kNoReg) inner.masks_.push_back({moved, mask});
  return inner;
}

Emitter Emitter::clamped(std::span<const int> axes, const Expr& position, const Expr& step) const {
  if (axes.empty()) return *this;
  Expr extent = 1;
  for (const int axis : axes) extent = extent * body_->axes[axis].extent;
  return at(axes, exact_div(extent, step) ? position : code_->name(code_->index(min(position, extent - 1)), extent));
}

void Emitter::hoist() {
  std::vector<bool> ready(values_.size());
  for (TermId id = 0; id < values_.size(); ++id) {
    const Term& term = body_->terms[id];
    ready[id] =
        values_[id] != kNoReg || ((term.axes & ~placed_) == 0 && term.as<term::Reduce>() == nullptr &&
                                  term.as<term::Scan>() == nullptr && (term.guard == kNoTerm || ready[term.guard]) &&
                                  std::ranges::all_of(term.operands, [&](TermId used) { return ready[used]; }));
    if (ready[id]) value(id);
  }
}

Reg Emitter::value(TermId term) {
  if (values_[term] == kNoReg) values_[term] = compute(body_->terms[term]);
  return values_[term];
}

Reg Emitter::value_or(TermId term, double absent, int lanes) {
  const Reg all = code_->widen(value(term), lanes);
  const Reg exists = mask();
  return exists == kNoReg ? all
                          : code_->apply(ScalarOp::Select, {exists, all, code_->constant(absent, code_->type(all))});
}

void Emitter::bind(TermId term, Reg value) { values_[term] = value; }

Expr Emitter::locate(const Expr& expr) {
  return substitute(expr, [&](const Expr& variable) -> std::optional<Expr> {
    if (variable.role() == Role::Data) return code_->name(value(variable.id()), variable.extent());
    if (variable.role() != Role::Axis) return {};
    FUSILE_CHECK((placed_ >> variable.id() & 1) != 0, "no loop stands for ", variable);
    return position_[variable.id()];
  });
}

Reg Emitter::mask(AxisSet axes) const {
  Reg result = kNoReg;
  for (const Mask& mask : masks_) {
    if (mask.axes == 0 || (mask.axes & axes) != 0) result = code_->both(result, mask.reg);
  }
  return result;
}

Reg Emitter::compute(const Term& term) {
  std::vector<Reg> operands;
  for (const TermId operand : term.operands) operands.push_back(value(operand));
  const auto active = [&] { return code_->both(mask(term.axes), term.guard == kNoTerm ? kNoReg : value(term.guard)); };
  return std::visit(Overloaded{
                        [&](const term::Constant& constant) { return code_->constant(constant.value, {term.dtype}); },
                        [&](const term::Index& index) {
                          const Expr value = locate(index.value);
                          return index.value.kind() == Expr::Kind::Variable && index.value.role() == Role::Axis
                                     ? code_->index_as_data(value)
                                     : code_->data(value);
                        },
                        [&](const term::Bits& bits) { return from_bits(*code_, code_->data(bits.value), term.dtype); },
                        [&](const term::NonNegative& test) {
                          const Reg holds = code_->less(-1, locate(test.value));
                          return holds == kNoReg ? code_->constant(int64_t{1}, {DType::Bool}) : holds;
                        },
                        [&](const term::Load& load) {
                          const Expr offset = locate(load.offset);
                          const auto is_also_read = [&](int distance) { return has_neighbour(*body_, term, distance); };
                          const Reg strided = body_->target->shuffles_lanes
                                                  ? load_strided(*code_, load.buffer, offset, active(),
                                                                 body_->target->least_masked_bytes, is_also_read)
                                                  : kNoReg;
                          return strided != kNoReg ? strided : code_->load(load.buffer, offset, active());
                        },
                        [&](const term::CheckedIndex& how) { return checked_index(operands[0], how, active()); },
                        [&](const term::Apply& apply) {
                          if (apply.op == ScalarOp::Threefry) return threefry(*code_, operands);
                          if (apply.op == ScalarOp::Cast) return code_->cast(operands[0], term.dtype);
                          if (apply.op == ScalarOp::Bitcast) return code_->bitcast(operands[0], term.dtype);
                          if (is_integer_division(apply.op, term.dtype)) {
                            return integer_division(apply.op, operands[0], operands[1], active());
                          }
                          return code_->apply(apply.op, operands);
                        },
                        [](const auto&) -> Reg { FUSILE_FAIL("a reduction or a scan is read before it is bound"); },
                    },
                    term.op);
}

void Emitter::check(Reg holds, Reg mask, Fault fault, std::vector<Reg> details) {
  if (holds == code_->constant(int64_t{1}, code_->type(holds))) return;
  if (mask != kNoReg) holds = code_->apply(ScalarOp::Or, {holds, code_->apply(ScalarOp::Not, {mask})});
  details.insert(details.begin(), holds);
  code_->append({ins::Check{fault}, {}, std::move(details)});
}

Reg Emitter::checked_index(Reg index, const term::CheckedIndex& how, Reg mask) {
  CodeBuilder& code = *code_;
  const Reg given = index;
  const Reg zero = code.data(0);
  const Reg bound = code.data(how.bound);
  if (how.wraps) {
    const Reg from_end = code.apply(ScalarOp::Add, {index, bound});
    index = code.apply(ScalarOp::Select, {code.apply(ScalarOp::Lt, {index, zero}), from_end, index});
  }
  const Reg valid = code.both(code.apply(ScalarOp::Le, {zero, index}), code.apply(ScalarOp::Lt, {index, bound}));
  if (how.faults) check(valid, mask, Fault::IndexOutOfRange, {given, bound});
  // Index arithmetic must not overflow in the lanes that are masked off either.
  return code.apply(ScalarOp::Select, {valid, index, zero});
}

Reg Emitter::integer_division(ScalarOp op, Reg dividend, Reg divisor, Reg mask) {
  CodeBuilder& code = *code_;
  const DType dtype = code.type(divisor).dtype;
  const auto number = [&](int64_t value) { return code.constant(value, {dtype}); };
  Reg safe = code.apply(ScalarOp::Ne, {divisor, number(0)});
  if (body_->target->faults_on_division_by_zero) check(safe, mask, Fault::DivisionByZero);
  if (dtype != DType::UInt8) {
    // The minimum over -1 traps in hardware. Wrapped, its quotient and remainder are those of the minimum over 1.
    const Reg lowest = code.constant(identity_of(ScalarOp::Max, dtype), {dtype});
    safe = code.both(safe, code.apply(ScalarOp::Or, {code.apply(ScalarOp::Ne, {divisor, number(-1)}),
                                                     code.apply(ScalarOp::Ne, {dividend, lowest})}));
  }
  return code.apply(op, {dividend, code.apply(ScalarOp::Select, {safe, divisor, number(1)})});
}

void Emitter::store(std::span<const int> stores, bool streaming) {
  for (const int id : stores) value(body_->stores[id].value);
  for (const int id : stores) {
    const Body::Store& store = body_->stores[id];
    if (store.combine) {
      combine_in_memory(store, *store.combine);
    } else {
      code_->store(store.buffer, locate(store.offset), value(store.value), mask(), streaming && !store.scatters);
    }
  }
}

void Emitter::combine_in_memory(const Body::Store& store, ScalarOp combine) {
  CodeBuilder& code = *code_;
  const Expr offset = locate(store.offset);
  if (body_->target->scatters_atomically)
    return code.combine_atomically(store.buffer, offset, value(store.value), mask(), combine);
  const DType dtype = body_->buffers[store.buffer].dtype;
  const DType wide = math_dtype(dtype);
  const Reg old = code.cast(code.load(store.buffer, offset, mask()), wide);
  code.store(store.buffer, offset, code.cast(code.apply(combine, {old, code.cast(value(store.value), wide)}), dtype),
             mask());
}

void Emitter::store_all(bool streaming) {
  std::vector<int> stores(body_->stores.size());
  std::iota(stores.begin(), stores.end(), 0);
  store(stores, streaming);
}

}  // namespace fusile
