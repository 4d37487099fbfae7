#include "reference/evaluator.h"

#include <algorithm>
#include <map>
#include <utility>

#include <cmath>
#include <numeric>
#include <tuple>
#include "support/error.h"

namespace fusile::reference {
namespace {

/// An index expression at `index`. It does its own arithmetic, so as to check the simplifier's.
int64_t locate(const Expr& expr, const Numbers& index, std::span<const int64_t> symbols) {
  if (const auto constant = expr.constant()) return *constant;
  const Expr::Kind kind = expr.kind();
  if (kind == Expr::Kind::Variable) return expr.role() == Role::Size ? symbols[expr.id()] : index.at(expr.id());
  int64_t x = locate(expr.operands()[0], index, symbols);
  for (const Expr& operand : expr.operands().subspan(1)) {
    const int64_t y = locate(operand, index, symbols);
    // clang-format off
    switch (kind) {
      case Expr::Kind::Sum: x += y; break;
      case Expr::Kind::Product: x *= y; break;
      case Expr::Kind::FloorDiv: x = (x - (x % y + y) % y) / y; break;
      case Expr::Kind::Mod: x = (x % y + y) % y; break;
      case Expr::Kind::Min: x = std::min(x, y); break;
      default: x = std::max(x, y);
    }
    // clang-format on
  }
  return x;
}

/// The element of `dtype` at `offset` in memory that holds elements of dtype `stored`, by their offsets.
Element read_as(DType dtype, int64_t offset, const std::map<int64_t, Element>& memory, DType stored) {
  if (dtype == stored) return memory.contains(offset) ? memory.at(offset) : unspecified(dtype);
  uint64_t bits = 0;
  for (int byte = 0; byte < byte_size(dtype); ++byte) {
    const int64_t address = offset * byte_size(dtype) + byte;
    const auto holder = memory.find(address / byte_size(stored));
    if (holder == memory.end() || !has_exact_bits(holder->second)) return unspecified(dtype);
    bits |= (to_bits(holder->second.value, stored) >> (8 * (address % byte_size(stored))) & 0xff) << (8 * byte);
  }
  return {from_bits(bits, dtype)};
}

/// Computes one node from the values of its operands.
struct NodeEvaluator {
  const Graph& graph;
  const Node& node;
  const std::vector<Values>& values;
  std::span<const Tensor> inputs;
  std::span<const int64_t> symbols;

  const Values& operand(size_t position) const { return values[node.operands[position]]; }

  Values tabulate(const std::function<Element(const Numbers&)>& element_at) const {
    Values result{node.dtype, evaluate(node.sizes, symbols)};
    for_each_index(result.sizes, [&](const Numbers& index) { result.elements.push_back(element_at(index)); });
    return result;
  }

  Numbers mapped(const Shape& map, const Numbers& index) const {
    Numbers result(map.size());
    for (size_t d = 0; d < map.size(); ++d) result[d] = locate(map[d], index, symbols);
    return result;
  }

  Values operator()(const op::Input& input) const {
    return tabulate([&](const Numbers& index) { return Element{inputs[input.position].get(index)}; });
  }

  Values operator()(const op::Constant& constant) const {
    return tabulate([&](const Numbers&) { return Element{constant.value}; });
  }

  Values operator()(const op::Iota& iota) const {
    return tabulate([&](const Numbers& index) { return Element{locate(iota.value, index, symbols)}; });
  }

  Values operator()(const op::Apply& how) const {
    std::vector<Element> elements(node.operands.size());
    return tabulate([&](const Numbers& index) {
      for (size_t i = 0; i < elements.size(); ++i) elements[i] = operand(i).at(index);
      return apply(how.op, elements, values[node.operands.back()].dtype, node.dtype);
    });
  }

  Values operator()(const op::View& view) const {
    return tabulate([&](const Numbers& index) { return operand(0).at(mapped(view.map, index)); });
  }

  /// The element of a tensor of `sizes` that the index operands of `indexer` choose. Nothing if that is unspecified.
  std::optional<Numbers> chosen(const Node& indexer, const op::Gather& how, const Numbers& sizes,
                                const Numbers& index) const {
    Numbers result = mapped(how.map, index);
    for (size_t k = 0; k < how.dims.size(); ++k) {
      const Element& choice = values[indexer.operands[k + 1]].at(index);
      if (choice.is_unspecified()) return {};
      const int64_t size = sizes[how.dims[k]];
      const int64_t position = std::get<int64_t>(choice.value);
      if (position >= size || position < (how.wraps ? -size : 0)) {
        throw IndexError(text("index ", position, " is out of range for size ", size));
      }
      result[how.dims[k]] = position < 0 ? position + size : position;
    }
    return result;
  }

  Values operator()(const op::Gather& gather) const {
    return tabulate([&](const Numbers& index) {
      const std::optional<Numbers> source = chosen(node, gather, operand(0).sizes, index);
      return source ? operand(0).at(*source) : unspecified(node.dtype);
    });
  }

  Values operator()(const op::Updates&) const { return operand(0); }

  Values operator()(const op::Scatter&) const {
    const Node& updates = graph[node.operands[1]];
    const op::Updates& how = *updates.as<op::Updates>();
    std::map<std::optional<Numbers>, std::vector<Element>> arrivals;
    for_each_index(operand(1).sizes, [&](const Numbers& index) {
      arrivals[chosen(updates, how.where, operand(0).sizes, index)].push_back(operand(1).at(index));
    });
    return tabulate([&](const Numbers& index) {
      if (arrivals.contains(std::nullopt)) return unspecified(node.dtype);
      std::vector<Element>& elements = arrivals[index];
      elements.insert(elements.begin(), operand(0).at(index));
      return how.combine && elements.size() > 1 ? reduce(*how.combine, elements, node.dtype, /*chained=*/true)
                                                : elements.back();
    });
  }

  Values operator()(const op::Scan& how) const {
    return tabulate([&](Numbers index) {
      std::vector<Element> elements;
      for (; index[how.dim] >= 0; --index[how.dim]) elements.push_back(operand(0).at(index));
      return reduce(how.combine, elements, node.dtype, /*chained=*/true);
    });
  }

  Values operator()(const op::Cat& cat) const {
    return tabulate([&](Numbers index) {
      size_t piece = 0;
      while (index[cat.dim] >= operand(piece).sizes[cat.dim]) index[cat.dim] -= operand(piece++).sizes[cat.dim];
      return operand(piece).at(index);
    });
  }

  Values operator()(const op::Reduce& how) const {
    Numbers reduced;
    for (const int dim : how.dims) reduced.push_back(operand(0).sizes[dim]);
    return tabulate([&](Numbers index) {
      std::vector<Element> elements;
      for_each_index(reduced, [&](const Numbers& inner) {
        for (size_t k = 0; k < inner.size(); ++k) index[how.dims[k]] = inner[k];
        elements.push_back(operand(0).at(index));
      });
      return reduce(how.combine, elements, node.dtype);
    });
  }

  Values operator()(const op::Reinterpret& how) const {
    const Numbers written = evaluate(how.operand_strides, symbols);
    std::map<int64_t, Element> memory;
    for_each_index(operand(0).sizes, [&](const Numbers& index) { memory[dot(index, written)] = operand(0).at(index); });
    const Numbers strides = evaluate(how.layout.strides, symbols);
    const int64_t offset = fusile::evaluate(how.layout.offset, symbols);
    return tabulate([&](const Numbers& index) {
      return read_as(node.dtype, offset + dot(index, strides), memory, operand(0).dtype);
    });
  }

  Values operator()(const op::Call& call) const {
    FUSILE_CHECK(call.name == kIdentityCall, call.name);
    return operand(0);
  }

  using Factors = std::vector<std::array<Element, 2>>;

  Factors of_matrices(const Numbers& index) const {
    Numbers left = index;
    Numbers right = index;
    Factors factors;
    for (int64_t k = 0; k < operand(0).sizes.back(); ++k) {
      left.back() = right[right.size() - 2] = k;
      factors.push_back({operand(0).at(left), operand(1).at(right)});
    }
    return factors;
  }

  /// The window's numbers are constants.
  Factors of_window(const op::Dot::Window& window, const Numbers& index) const {
    const Numbers& filters = operand(1).sizes;
    const int64_t group = index[1] / (filters[0] / window.groups.hint());
    Factors factors;
    for (int64_t depth = 0; depth < std::reduce(filters.begin() + 1, filters.end(), int64_t{1}, std::multiplies());
         ++depth) {
      Numbers tap = index;
      Numbers pixel = index;
      bool is_inside = true;
      int64_t rest = depth;
      for (size_t dim = 2; dim < index.size(); rest /= filters[dim++]) {
        tap[dim] = rest % filters[dim];
        pixel[dim] = index[dim] * window.strides[dim - 2].hint() + tap[dim] * window.dilation[dim - 2].hint() -
                     window.padding[dim - 2].hint();
        is_inside &= pixel[dim] >= 0 && pixel[dim] < operand(0).sizes[dim];
      }
      std::tie(tap[0], tap[1], pixel[1]) = std::tuple(index[1], rest, group * filters[1] + rest);
      factors.push_back({is_inside ? operand(0).at(pixel) : Element{0.0}, operand(1).at(tap)});
    }
    return factors;
  }

  Values operator()(const op::Dot& how) const {
    FUSILE_CHECK(how.alpha == 1 && node.operands.size() == 2, "the oracle takes plain products");
    const DType wide = is_half(node.dtype) ? DType::Float32 : node.dtype;
    const auto cast = [](const Element& x, DType from, DType to) {
      return from == to ? x : apply(ScalarOp::Cast, std::array{x}, from, to);
    };
    const auto is_finite = [](const Element& x) {
      return !std::holds_alternative<double>(x.value) || std::isfinite(std::get<double>(x.value));
    };
    // The instructions for bfloat16 take subnormal factors and sums for zero, in eager too.
    const auto may_be_flushed = [&](const Element& x) {
      return node.dtype == DType::BFloat16 && std::get<double>(x.value) != 0 &&
             std::abs(std::get<double>(x.value)) < 0x1p-100;
    };
    return tabulate([&](const Numbers& index) {
      std::vector<Element> products;
      for (auto factors : how.window ? of_window(*how.window, index) : of_matrices(index)) {
        for (Element& factor : factors) factor = cast(factor, node.dtype, wide);
        products.push_back(apply(ScalarOp::Mul, factors, wide, wide));
        // FMA does not round a product, which so need not overflow.
        if (!is_finite(products.back()) && std::ranges::all_of(factors, is_finite)) return unspecified(node.dtype);
        if (may_be_flushed(products.back()) || std::ranges::any_of(factors, may_be_flushed))
          return unspecified(node.dtype);
      }
      return cast(reduce(ScalarOp::Add, products, wide), wide, node.dtype);
    });
  }

  Values operator()(const op::Attention&) const { throw Error("the oracle takes attention spelled out"); }
  Values operator()(const op::Hoisted&) const { throw Error("the oracle takes graphs before hoisting"); }
  Values operator()(const op::Result&) const { return operand(0); }
};

}  // namespace

std::vector<Values> evaluate(const Graph& graph, std::span<const ValueId> wanted, std::span<const Tensor> inputs,
                             std::span<const int64_t> symbols) {
  std::vector<bool> live(graph.size());
  for (const ValueId value : wanted) live[value] = true;
  for (ValueId value = graph.size(); value-- > 0;) {
    if (!live[value]) continue;
    for (const ValueId operand : graph[value].operands) live[operand] = true;
  }
  std::vector<Values> values(graph.size());
  for (ValueId value = 0; value < graph.size(); ++value) {
    if (live[value])
      values[value] = std::visit(NodeEvaluator{graph, graph[value], values, inputs, symbols}, graph[value].op);
  }
  std::vector<Values> results;
  for (const ValueId value : wanted) results.push_back(values[value]);
  return results;
}

Outcome run(const Graph& graph, std::span<const Tensor> inputs, std::span<const int64_t> symbols) {
  std::vector<ValueId> wanted;
  for (const GraphSignature::Output& output : graph.signature.outputs) wanted.push_back(output.value);
  for (const GraphSignature::Mutation& mutation : graph.signature.mutations) wanted.push_back(mutation.value);

  Outcome outcome{evaluate(graph, wanted, inputs, symbols)};
  for (const Tensor& input : inputs) outcome.inputs.push_back(values_of(input));
  size_t next = graph.signature.outputs.size();
  for (const GraphSignature::Mutation& mutation : graph.signature.mutations) {
    outcome.inputs[graph[mutation.input].as<op::Input>()->position] = std::move(outcome.outputs[next++]);
  }
  outcome.outputs.resize(graph.signature.outputs.size());
  return outcome;
}

}  // namespace fusile::reference
