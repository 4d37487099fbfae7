#include "kernel/body/scalarize.h"

#include <algorithm>
#include <array>

#include "support/error.h"
#include "support/hash.h"
#include "support/overloaded.h"

namespace fusile {
namespace {

/// The CheckedIndex terms that an expression reads.
std::vector<TermId> indices_in(const Expr& expr) {
  std::vector<TermId> terms;
  if (!expr.mentions(Role::Data)) return terms;
  for (const Expr& variable : variables(expr)) {
    if (variable.role() == Role::Data) terms.push_back(variable.id());
  }
  return terms;
}

Shape key_of(Term& term) {
  Shape key{static_cast<int64_t>(term.op.index()), static_cast<int64_t>(term.dtype), term.guard};
  key.insert(key.end(), term.operands.begin(), term.operands.end());
  if (const Expr* expr = expr_of(term)) key.push_back(*expr);
  key.emplace_back(std::visit(
      Overloaded{
          [&](const term::Constant& constant) { return static_cast<int64_t>(to_bits(constant.value, term.dtype)); },
          [](const term::Load& load) { return int64_t{load.buffer}; },
          [](const term::CheckedIndex& how) { return int64_t{how.wraps}; },
          [](const term::Apply& apply) { return static_cast<int64_t>(apply.op); },
          [](const term::Scan& scan) { return static_cast<int64_t>(scan.combine); },
          [](const term::Reduce& reduce) { return static_cast<int64_t>(reduce.combine); },
          [](const term::Softmax& how) { return 2 * static_cast<int64_t>(how.part) + how.zeroes_masked_rows; },
          [](const auto&) { return int64_t{0}; },
      },
      term.op));
  return key;
}

}  // namespace

size_t Scalarizer::ShapeHash::operator()(const Shape& shape) const {
  uint64_t hash = 0;
  for (const Expr& entry : shape) hash = mix(hash, entry.hash());
  return hash;
}

TermId Scalarizer::add(Term term) {
  const auto [entry, is_new] = shared_.try_emplace(key_of(term), static_cast<TermId>(terms_.size()));
  if (is_new) terms_.push_back(std::move(term));
  return entry->second;
}

TermId Scalarizer::scalarize(ValueId value, const Shape& index, TermId guard) {
  Shape key = index;
  key.insert(key.end(), {value, guard});
  if (const auto found = scalarized_.find(key); found != scalarized_.end()) return found->second;
  const TermId term = compute(value, index, guard);
  scalarized_.emplace(std::move(key), term);
  return term;
}

TermId Scalarizer::accumulate(ValueId value, const Shape& operand_index) {
  const Node& node = graph_[value];
  if (node.is<op::Attention>()) return accumulated_[value] = attend(node, operand_index);
  const TermId operand = scalarize(node.operands[0], operand_index);
  if (const auto* scan = node.as<op::Scan>())
    return accumulated_[value] = add({term::Scan{scan->combine}, node.dtype, {operand}});
  const op::Reduce& how = *node.as<op::Reduce>();
  return accumulated_[value] =
             add({term::Reduce{how.combine, how.is_dot, how.is_gemv, false, how.allows_tf32}, node.dtype, {operand}});
}

TermId Scalarizer::attend(const Node& node, const Shape& index) {
  const Shape batch(index.begin(), index.end() - 4);
  const auto [query, feature, key, step] = std::tuple(index.end()[-4], index.end()[-3], index.end()[-2], index.back());
  const auto operand = [&](int position, const Expr& row, const Expr& column) {
    Shape place = batch;
    place.insert(place.end(), {row, column});
    return scalarize(node.operands[position], place);
  };
  const auto widened = [&](TermId factor) {
    return is_half(terms_[factor].dtype) ? add({term::Apply{ScalarOp::Cast}, DType::Float32, {factor}}) : factor;
  };
  const auto dot = [&](std::array<TermId, 2> factors, bool is_nested) {
    const TermId product =
        add({term::Apply{ScalarOp::Mul}, DType::Float32, {widened(factors[0]), widened(factors[1])}});
    return add({term::Reduce{ScalarOp::Add, true, false, is_nested}, DType::Float32, {product}});
  };
  const op::Attention& how = *node.as<op::Attention>();
  const int values = 2 * how.pairs;
  std::vector<TermId> inputs;
  for (int k = 0; k < values; k += 2) inputs.push_back(dot({operand(k, query, step), operand(k + 1, key, step)}, true));
  is_in_attention_ = true;
  for (int k = how.factors(); k < node.operands.size(); ++k) inputs.push_back(operand(k, query, key));
  is_in_attention_ = false;

  const Graph& region = *node.regions[0];
  std::vector<TermId> inner;
  for (const Node& each : region.nodes) {
    if (const auto* input = each.as<op::Input>()) {
      inner.push_back(inputs[input->position]);
    } else if (const auto* constant = each.as<op::Constant>()) {
      inner.push_back(add({term::Constant{constant->value}, each.dtype}));
    } else {
      Term term{term::Apply{each.as<op::Apply>()->op}, each.dtype};
      for (const ValueId used : each.operands) term.operands.push_back(inner[used]);
      inner.push_back(add(std::move(term)));
    }
  }
  TermId weight = inner[region.signature.outputs[0].value];
  if (how.kind == op::Attention::Kind::Scores) return weight;
  const DType dtype = how.has_values() ? graph_[node.operands[values]].dtype : DType::Float32;
  if (how.kind != op::Attention::Kind::Plain)
    weight = add({term::Softmax{how.kind, how.zeroes_masked_rows}, dtype, {weight}});
  return how.has_values() ? dot({weight, operand(values, key, feature)}, false) : weight;
}

std::pair<Shape, TermId> Scalarizer::update(const Node& updates, const Shape& index) {
  const op::Updates& how = *updates.as<op::Updates>();
  Shape target = how.where.map;
  for (Expr& entry : target) entry = substitute(entry, Role::Dim, index);
  Term checked = check_indices(updates, how.where, how.target_sizes, index, kNoTerm, target);
  checked.operands[0] = scalarize(updates.operands[0], index);
  return {target, add(std::move(checked))};
}

TermId Scalarizer::compute(ValueId value, const Shape& index, TermId guard) {
  const Node& node = graph_[value];
  return std::visit(
      Overloaded{
          [&](const op::Input& input) {
            const Expr offset = dot(index, input.strides);
            reads_.push_back({value, offset});
            return add({term::Load{input.position, offset}, node.dtype, indices_in(offset), guard});
          },
          [&](const op::Constant& constant) {
            return add({term::Constant{constant.value}, node.dtype});
          },
          [&](const op::Iota& iota) {
            const Expr number = substitute(iota.value, Role::Dim, index);
            return add({term::Index{number}, node.dtype, indices_in(number)});
          },
          [&](const op::Apply& apply) {
            Term term{term::Apply{apply.op}, node.dtype};
            for (const ValueId operand : node.operands) term.operands.push_back(scalarize(operand, index, guard));
            if (is_integer_division(apply.op, node.dtype)) term.guard = guard;
            return apply.op == ScalarOp::Copy ? term.operands[0] : add(std::move(term));
          },
          [&](const op::View&) { return scalarize(node.operands[0], operand_index(graph_, node, 0, index), guard); },
          [&](const op::Gather&) { return gather(node, index, guard); },
          [&](const op::Cat&) { return cat(node, index, guard); },
          [&](const op::Updates&) { return update(node, index).second; },
          [&](const auto&) {
            FUSILE_CHECK(accumulates(node), "no kernel computes ", describe(node));
            reads_.push_back({value, flatten_index(index, node.sizes)});
            const auto found = accumulated_.find(value);
            if (found != accumulated_.end()) return found->second;
            return add({term::Constant{convert(int64_t{0}, node.dtype)}, node.dtype});
          },
      },
      node.op);
}

Term Scalarizer::check_indices(const Node& node, const op::Gather& how, const Shape& bounds, const Shape& index,
                               TermId guard, Shape& target) {
  Term checked{term::Apply{ScalarOp::Copy}, node.dtype, {kNoTerm}};
  for (size_t k = 0; k < how.dims.size(); ++k) {
    const Expr& bound = bounds[how.dims[k]];
    const TermId raw = scalarize(node.operands[k + 1], index, guard);
    // Masks look positions up, as in `document[key]`. That is a plain load, which attention repeats for each query.
    const auto* position = terms_[raw].as<term::Index>();
    if (is_in_attention_ && position != nullptr && terms_[raw].operands.empty() && known_at_most(0, position->value) &&
        known_less(position->value, bound)) {
      target[how.dims[k]] = position->value;
      continue;
    }
    checked.operands.push_back(add({term::CheckedIndex{bound, how.wraps}, DType::Int64, {raw}, guard}));
    target[how.dims[k]] = Expr::variable(Role::Data, checked.operands.back(), bound);
  }
  return checked;
}

TermId Scalarizer::gather(const Node& node, const Shape& index, TermId guard) {
  const ValueId source = node.operands[0];
  Shape source_index = operand_index(graph_, node, 0, index);
  Term checked = check_indices(node, *node.as<op::Gather>(), graph_[source].sizes, index, guard, source_index);
  checked.operands[0] = scalarize(source, source_index, guard);
  return checked.operands.size() == 1 ? checked.operands[0] : add(std::move(checked));
}

TermId Scalarizer::non_negative(const Expr& value) {
  return known_at_most(0, value) ? kNoTerm : add({term::NonNegative{value}, DType::Bool, indices_in(value)});
}

TermId Scalarizer::both(TermId left, TermId right) {
  if (left == kNoTerm || right == kNoTerm) return std::max(left, right);
  return add({term::Apply{ScalarOp::And}, DType::Bool, {left, right}});
}

TermId Scalarizer::cat(const Node& node, const Shape& index, TermId guard) {
  const int dim = node.as<op::Cat>()->dim;
  const Expr& position = index[dim];
  TermId result = kNoTerm;
  Expr end = 0;
  for (int piece = 0; piece < node.operands.size(); ++piece) {
    const Expr start = end;
    end += graph_[node.operands[piece]].sizes[dim];
    if (known_at_most(end, position) || known_at_most(position + 1, start)) continue;
    // Under a guard, the position is within the whole, so the outer ends need no test.
    const TermId from_start = piece == 0 ? kNoTerm : non_negative(position - start);
    const TermId before_end = piece + 1 == node.operands.size() ? kNoTerm : non_negative(end - 1 - position);
    const TermId inside = both(guard, both(from_start, before_end));
    const TermId value = scalarize(node.operands[piece], operand_index(graph_, node, piece, index), inside);
    const bool is_first = result == kNoTerm || from_start == kNoTerm;
    result = is_first ? value : add({term::Apply{ScalarOp::Select}, node.dtype, {from_start, value, result}});
  }
  return result != kNoTerm ? result : add({term::Constant{convert(int64_t{0}, node.dtype)}, node.dtype});
}

}  // namespace fusile
