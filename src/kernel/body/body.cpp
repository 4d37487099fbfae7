#include "kernel/body/body.h"

#include <algorithm>

#include <bit>
#include "support/overloaded.h"
#include "support/text.h"

namespace fusile {
namespace {

std::string describe(const Term& term) {
  return std::visit(
      Overloaded{
          [&](const term::Constant& constant) { return to_text(constant.value, term.dtype); },
          [](const term::Index& index) { return text("index ", index.value); },
          [](const term::Bits& bits) { return text("bits ", bits.value); },
          [](const term::NonNegative& test) { return text(test.value, " >= 0"); },
          [](const term::Load& load) { return text('b', load.buffer, '[', load.offset, ']'); },
          [](const term::CheckedIndex& how) { return text(how.wraps ? "wrap" : "check", " below ", how.bound); },
          [](const term::Apply& apply) { return text(info(apply.op).name); },
          [](const term::Scan& scan) { return text("scan ", info(scan.combine).name); },
          [](const term::Softmax& how) {
            return text(op::Attention::kKindNames[static_cast<int>(how.part)],
                        how.zeroes_masked_rows ? " zeroing" : "");
          },
          [](const term::Reduce& reduce) {
            if (reduce.is_nested) return text("nested add");
            return text(reduce.is_gemv  ? "gemv "
                        : reduce.is_dot ? "contract "
                                        : "reduce ",
                        info(reduce.combine).name, reduce.allows_tf32 ? " tf32" : "");
          },
      },
      term.op);
}

}  // namespace

Expr Body::points() const {
  Expr count = 1;
  for (const Axis& axis : axes) count *= axis.extent;
  return count;
}

AxisSet Body::reduced_axes() const {
  AxisSet result = 0;
  for (size_t axis = 0; axis < axes.size(); ++axis) result |= AxisSet{axes[axis].reduced} << axis;
  return result;
}

AxisSet Body::nested_axes() const {
  AxisSet result = 0;
  for (size_t axis = 0; axis < axes.size(); ++axis) result |= AxisSet{axes[axis].nested} << axis;
  return result;
}

bool Body::has_reduction() const {
  return std::ranges::any_of(terms, [](const Term& term) { return term.as<term::Reduce>() != nullptr; });
}

bool Body::totals_columns() const { return std::ranges::any_of(stores, &Store::totals_columns) && !has_dot(*this); }

std::vector<int> Body::ordered_axes() const {
  std::vector<int> result;
  for (int axis = 0; axis < axes.size(); ++axis) {
    if (axes[axis].ordered) result.push_back(axis);
  }
  return result;
}

TermId Body::scan() const {
  const auto found = std::ranges::find_if(terms, [](const Term& term) { return term.as<term::Scan>() != nullptr; });
  return found == terms.end() ? kNoTerm : static_cast<TermId>(found - terms.begin());
}

TermId Body::add(Term term) {
  terms.push_back(std::move(term));
  return static_cast<TermId>(terms.size()) - 1;
}

Expr* expr_of(Term& term) {
  return std::visit(Overloaded{
                        [](term::Index& index) { return &index.value; },
                        [](term::Bits& bits) { return &bits.value; },
                        [](term::NonNegative& test) { return &test.value; },
                        [](term::Load& load) { return &load.offset; },
                        [](term::CheckedIndex& how) { return &how.bound; },
                        [](auto&) -> Expr* { return nullptr; },
                    },
                    term.op);
}

AxisSet axes_in(const Expr& expr) {
  AxisSet result = 0;
  for (const Expr& variable : variables(expr)) {
    if (variable.role() == Role::Axis) result |= AxisSet{1} << variable.id();
  }
  return result;
}

bool has_dot(const Body& body) {
  return std::ranges::any_of(body.terms, [](const Term& term) {
    return term.as<term::Reduce>() != nullptr && term.as<term::Reduce>()->is_dot;
  });
}

std::vector<int> listed(AxisSet set) {
  std::vector<int> axes;
  for (; set != 0; set &= set - 1) axes.push_back(std::countr_zero(set));
  return axes;
}

AxisSet set_of(std::span<const int> axes) {
  AxisSet set = 0;
  for (const int axis : axes) set |= AxisSet{1} << axis;
  return set;
}

void mark_operands(const Body& body, std::vector<bool>& marked) {
  for (auto id = static_cast<TermId>(marked.size()) - 1; id >= 0; --id) {
    if (!marked[id]) continue;
    for (const TermId operand : body.terms[id].operands) marked[operand] = true;
    if (body.terms[id].guard != kNoTerm) marked[body.terms[id].guard] = true;
  }
}

void find_depths(Body& body) {
  const AxisSet all = body.axes.empty() ? 0 : ~AxisSet{0} >> (64 - body.axes.size());
  for (Term& term : body.terms) {
    term.axes = term.stage = 0;
    const auto inherit = [&](TermId used) {
      term.axes |= body.terms[used].axes;
      term.stage = std::max(term.stage, body.terms[used].stage);
    };
    std::ranges::for_each(term.operands, inherit);
    if (term.guard != kNoTerm) inherit(term.guard);
    if (const Expr* expr = expr_of(term)) term.axes |= axes_in(*expr);
    if (const auto* reduce = term.as<term::Reduce>()) {
      term.axes = reduce->is_nested ? term.axes & ~body.nested_axes() : all & ~body.reduced_axes();
      ++term.stage;
    }
    if (const auto* softmax = term.as<term::Softmax>())
      term.axes = softmax->is_statistic() ? term.axes & ~body.key_axes() : term.axes | body.key_axes();
    if (term.as<term::Scan>() != nullptr) term.axes = all;
  }
}

std::string to_text(const Body& body) {
  std::string result;
  for (size_t axis = 0; axis < body.axes.size(); ++axis) {
    result += text('a', axis, " < ", body.axes[axis].extent, body.axes[axis].reduced ? " reduced" : "",
                   body.axes[axis].nested ? " nested" : "", body.axes[axis].ordered ? " ordered\n" : "\n");
  }
  for (size_t id = 0; id < body.terms.size(); ++id) {
    const Term& term = body.terms[id];
    result += text('x', id, " = ", term.dtype, ' ', describe(term));
    for (const TermId operand : term.operands) result += text(" x", operand);
    result += term.guard == kNoTerm ? "\n" : text(" if x", term.guard, '\n');
  }
  for (const Body::Store& store : body.stores) {
    result += text('b', store.buffer, '[', store.offset, "] = ", info(store.combine.value_or(ScalarOp::Copy)).name,
                   " x", store.value, '\n');
  }
  return result;
}

}  // namespace fusile
