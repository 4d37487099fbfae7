#include "kernel/patterns/gemv.h"

#include <algorithm>

#include <bit>
#include "graph/gemv.h"
#include "kernel/patterns/small_integers.h"

namespace fusile {
namespace {

/// These bound a kernel's code and registers.
constexpr size_t kMaxGemvProducts = 3;
constexpr int64_t kMaxUnrolled = 16;

bool is_gemv_sum(const Term& term) { return term.as<term::Reduce>() != nullptr && term.as<term::Reduce>()->is_gemv; }

/// A body has each reduction vary along all the kept axes, even a norm that is the same for all features.
/// Likewise a load in a piece of a Cat varies with its guard, of which it has no need if it stays within its buffer.
void narrow_axes(Body& body) {
  for (Term& term : body.terms) {
    if (is_gemv_sum(term)) continue;
    const auto* load = term.as<term::Load>();
    if (load != nullptr && term.operands.empty() && known_at_most(0, load->offset) &&
        known_less(load->offset, body.buffers[load->buffer].span)) {
      term.guard = kNoTerm;
    }
    const Expr* expr = expr_of(term);
    term.axes = (expr != nullptr ? axes_in(*expr) : 0) | (term.guard != kNoTerm ? body.terms[term.guard].axes : 0);
    for (const TermId operand : term.operands) term.axes |= body.terms[operand].axes;
    if (term.as<term::Reduce>() != nullptr) term.axes &= ~body.reduced_axes();
  }
}

std::optional<Gemv::Product> product_at(const Body& body, TermId sum) {
  const Term& multiplication = body.terms[body.terms[sum].operands[0]];
  if (!multiplication.applies(ScalarOp::Mul)) return {};
  Gemv::Product product{sum, {multiplication.operands[0], multiplication.operands[1]}, {}, {.bytes = -1}};
  for (const int side : {0, 1}) {
    std::vector<bool> is_source(body.terms.size());
    is_source[product.factors[side]] = true;
    mark_operands(body, is_source);
    for (TermId id = 0; id < body.terms.size(); ++id) {
      const auto* reduce = body.terms[id].as<term::Reduce>();
      if (is_source[id] && reduce != nullptr && (side == 1 || reduce->is_dot)) return {};
    }
    const Term& factor = body.terms[product.factors[side]];
    product.narrow_factors[side] = factor.applies(ScalarOp::Cast) ? factor.operands[0] : product.factors[side];
    for (const Access& access : side == 1 ? accesses(body) : std::vector<Access>()) {
      if (!access.is_store && is_source[access.id] && access.bytes > product.load.bytes) product.load = access;
    }
  }
  return product.load.bytes >= 0 ? std::optional(product) : std::nullopt;
}

bool find_terms(Gemv& gemv) {
  const Body& body = gemv.body;
  for (TermId id = 0; id < body.terms.size(); ++id) {
    const Term& term = body.terms[id];
    if (is_gemv_sum(term)) {
      const std::optional<Gemv::Product> product = product_at(body, id);
      if (!product || gemv.products.size() == kMaxGemvProducts) return false;
      gemv.products.push_back(*product);
    } else if (term.as<term::Reduce>() != nullptr) {
      if (term.as<term::Reduce>()->is_dot) return false;
      gemv.norms.resize(std::max<size_t>(gemv.norms.size(), term.stage));
      gemv.norms[term.stage - 1].push_back(id);
    }
  }
  return true;
}

bool find_kept_axes(Gemv& gemv) {
  const Body& body = gemv.body;
  const AxisSet kept = body.terms[gemv.products[0].sum].axes;
  AxisSet of_rows = 0;
  AxisSet of_weights = 0;
  for (const Gemv::Product& product : gemv.products) {
    of_rows |= body.terms[product.factors[0]].axes & kept;
    of_weights |= body.terms[product.factors[1]].axes & kept;
    if (body.terms[product.sum].dtype != gemv.dtype()) return false;
  }
  for (const std::vector<TermId>& pass : gemv.norms) {
    for (const TermId norm : pass) of_rows |= body.terms[norm].axes;
  }
  const Access& load = gemv.products[0].load;
  const AxisSet features = of_weights & ~of_rows;
  gemv.rows = listed(of_rows & ~of_weights);
  // A weight that is repeated over a batch, as keys are over heads, adds rows.
  while (!known_at_most(gemv.count(gemv.rows), kMaxGemvRows)) gemv.rows.erase(gemv.rows.begin());
  gemv.outer = listed(kept & ~features & ~set_of(gemv.rows));
  gemv.features = listed(features & ~load.axes);
  std::ranges::copy(by_stride(body, load, features & load.axes), std::back_inserter(gemv.features));
  return (features & load.axes) != 0;
}

bool find_depth_axes(Gemv& gemv) {
  const Body& body = gemv.body;
  const Access& load = gemv.products[0].load;
  const std::vector<int> moving = by_stride(body, load, body.reduced_axes() & load.axes);
  if (moving.empty()) return false;
  gemv.depth = listed(body.reduced_axes());
  gemv.line = {moving.back()};
  for (const int axis : listed(body.reduced_axes() & ~load.axes)) {
    const std::optional<int64_t> codes = (gemv.count(gemv.unrolled) * body.axes[axis].extent).constant();
    (codes && *codes <= kMaxUnrolled ? gemv.unrolled : gemv.groups).push_back(axis);
  }
  gemv.groups.insert(gemv.groups.end(), moving.begin(), moving.end() - 1);
  gemv.across = typical_stride(body, load, gemv.features.back()) < typical_stride(body, load, gemv.line[0]);
  return true;
}

/// The line and then the unrolled axes, if they are the last of the depth.
std::optional<std::vector<int>> tail_of_depth(const Gemv& gemv) {
  std::vector<int> tail = gemv.line;
  tail.insert(tail.end(), gemv.unrolled.begin(), gemv.unrolled.end());
  return std::equal(tail.rbegin(), tail.rend(), gemv.depth.rbegin()) ? std::optional(tail) : std::nullopt;
}

}  // namespace

bool Gemv::has_plain_activations() const {
  const auto is_loaded = [&](const Product& product) {
    return body.terms[product.narrow_factors[0]].as<term::Load>() != nullptr;
  };
  return std::ranges::all_of(products, is_loaded) && tail_of_depth(*this);
}

std::vector<bool> Gemv::weight_terms() const {
  std::vector<bool> marked(body.terms.size());
  for (const Product& product : products) marked[product.factors[1]] = true;
  mark_operands(body, marked);
  return marked;
}

std::vector<Reg> Gemv::by_code(CodeBuilder& code, const Emitter& from, TermId activation, const Expr& first, int lanes,
                               Reg mask) const {
  const auto codes = static_cast<int>(count(unrolled).hint());
  const std::optional<std::vector<int>> tail = tail_of_depth(*this);
  std::vector<Reg> values;
  if (mask != kNoReg || !std::has_single_bit<unsigned>(codes) || !tail) {
    const Emitter points = from.at(line, first + CodeBuilder::lane(lanes), mask);
    for (int i = 0; i < codes; ++i) values.push_back(code.widen(points.at(unrolled, i).value(activation), lanes));
    return values;
  }
  // The codes alternate in the activations, so one consecutive vector is dealt out among them.
  const Reg all =
      code.widen(from.at(*tail, first * codes + CodeBuilder::lane(lanes * codes)).value(activation), lanes * codes);
  for (int i = 0; i < codes; ++i) {
    std::vector<int> chosen(lanes);
    for (int lane = 0; lane < lanes; ++lane) chosen[lane] = lane * codes + i;
    values.push_back(codes == 1 ? all : code.shuffle({all}, chosen));
  }
  return values;
}

std::optional<Gemv> find_gemv(const Body& body) {
  const auto is_beyond_it = [&](const Body::Store& store) {
    return (store.axes & body.reduced_axes()) != 0 || store.combine;
  };
  if (std::ranges::none_of(body.terms, is_gemv_sum) || std::ranges::any_of(body.stores, is_beyond_it)) return {};
  Gemv gemv{body};
  narrow_axes(gemv.body);
  if (!find_terms(gemv) || !find_kept_axes(gemv) || !find_depth_axes(gemv)) return {};
  const DType narrow = body.terms[gemv.products[0].narrow_factors[0]].dtype;
  const auto is_narrow = [&](const Gemv::Product& product) {
    return std::ranges::all_of(product.narrow_factors, [&](TermId id) { return body.terms[id].dtype == narrow; });
  };
  if (is_half(narrow) && std::ranges::all_of(gemv.products, is_narrow)) gemv.narrow_dtype = narrow;
  fold_integers(gemv.body);
  return gemv;
}

bool is_gemv(const Bundle& kernel) {
  return std::ranges::all_of(kernel.families, [](const Bundle::Family& each) { return !!find_gemv(each.body); });
}

void multiply_add(CodeBuilder& code, Reg variable, Reg left, Reg right) {
  const Reg sum = code.read(variable);
  code.write(variable, is_float(code.type(sum).dtype)
                           ? code.apply(ScalarOp::Fma, {left, right, sum})
                           : code.apply(ScalarOp::Add, {code.apply(ScalarOp::Mul, {left, right}), sum}));
}

Reg or_zero(CodeBuilder& code, Reg mask, Reg value) {
  if (mask == kNoReg) return value;
  return code.apply(ScalarOp::Select, {mask, value, code.constant(int64_t{0}, {code.type(value).dtype})});
}

}  // namespace fusile
