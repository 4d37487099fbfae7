#include "passes/chunk.h"

#include <algorithm>

#include "support/text.h"

namespace fusile {
namespace {

void require_chunkable(bool holds) {
  if (!holds) throw Unchunkable();
}

Shape sizes_of(const Shape& map) {
  Shape sizes{1, 1};
  for (const Expr& entry : map) {
    for (const Expr& variable : variables(entry)) {
      if (variable.role() == Role::Dim) sizes.at(variable.id()) = variable.extent();
    }
  }
  return sizes;
}

std::string key_of(const Shape& map) { return text(join(map), ';', join(sizes_of(map))); }

}  // namespace

bool is_transposed(const Node& dot, int operand) {
  const auto& fallback = dot.as<op::Dot>()->fallback;
  const Shape strides = fallback ? fallback->operand_strides[operand] : Shape();
  return strides.size() == 2 && strides[0] == 1 && strides[1] != 1;
}

ValueId Chunk::multiply(const Node& dot, const std::vector<ValueId>& operands,
                        const std::vector<bool>& are_transposed) {
  Node node{dot.op, dot.dtype, dot.device, {out_[operands[0]].sizes[0], out_[operands[1]].sizes[1]}, operands};
  node.eager_strides = contiguous_strides(node.sizes);
  if (auto& fallback = std::get<op::Dot>(node.op).fallback) {
    fallback->strides = *node.eager_strides;
    for (size_t k = 0; k < operands.size(); ++k) {
      const Shape& sizes = out_[operands[k]].sizes;
      fallback->operand_strides[k] = k < 2 && are_transposed[k] ? Shape{1, sizes[0]} : contiguous_strides(sizes);
    }
  }
  return out_.add(std::move(node));
}

int64_t Chunk::product_elements(int64_t least_length) const {
  int64_t elements = 0;
  for (const auto& [key, product] : products_) {
    const Shape& sizes = out_[product].sizes;
    elements += std::max(sizes[0].hint(), least_length) * std::max(sizes[1].hint(), least_length);
  }
  return elements;
}

ValueId Chunk::part(ValueId value, const Shape& map) {
  const auto [entry, is_new] = parts_.try_emplace({value, key_of(map)});
  if (is_new) entry->second = out_.broadcast(compute(value, map), sizes_of(map));
  return entry->second;
}

ValueId Chunk::compute(ValueId value, const Shape& map) {
  const Node& node = graph_[value];
  const bool is_large = element_count(node.sizes).hint() >= many_;
  const bool is_elementwise = node.is<op::Apply>() || node.is<op::View>() || node.is<op::Cat>();
  if (!follows_[value] && !(is_large && is_elementwise)) {
    require_chunkable(!is_large || !node.is<op::Dot>());  // that would be held whole all the same
    return out_.view(out_.renamed(value), sizes_of(map), map);
  }
  if (node.is<op::View>()) return part(node.operands[0], operand_index(graph_, node, 0, map));
  if (node.is<op::Dot>()) return of_product(value, map);
  if (node.is<op::Reduce>()) return of_reduction(node, map);
  if (node.is<op::Gather>()) return of_gather(node, map);
  if (node.is<op::Cat>()) return of_cat(node, map);
  require_chunkable(node.is<op::Apply>());

  std::vector<ValueId> operands;
  for (const ValueId operand : node.operands) operands.push_back(part(operand, map));
  out_.credit_to(node.origin);
  if (node.applies(ScalarOp::Cast)) return out_.cast(operands[0], node.dtype);
  if (node.applies(ScalarOp::Bitcast)) return out_.bitcast(operands[0], node.dtype);
  return out_.apply(node.as<op::Apply>()->op, operands);
}

/// Along the other dimension it is computed whole, so that parts which view it differently share it.
ValueId Chunk::of_product(ValueId value, const Shape& map) {
  const Node& dot = graph_[value];
  require_chunkable(map.size() == 2 &&
                    std::ranges::none_of(dot.operands, [&](ValueId each) { return follows_[each]; }));
  const Expr length = sizes_of(map)[axis_];
  const int dim = sizes_of({map[0]})[axis_] != 1 ? 0 : 1;
  require_chunkable(length != 1 && sizes_of({map[dim]})[1 - axis_] == 1 && sizes_of({map[1 - dim]})[axis_] == 1);

  const auto [entry, is_new] = products_.try_emplace({value, text(dim, key_of({map[dim]}))});
  if (is_new) {
    out_.credit_to(dot.origin);
    std::vector<ValueId> operands;
    for (int k = 0; k < std::ssize(dot.operands); ++k) {
      const ValueId whole = operands.emplace_back(out_.renamed(dot.operands[k]));
      Shape sizes = out_[whole].sizes;
      const int own = dim + static_cast<int>(sizes.size()) - 2;  // an addend may lack the rows
      if (k == 1 - dim || own < 0 || sizes[own] == 1) continue;
      sizes[own] = length;
      Shape index = index_variables(Role::Dim, sizes);
      index[own] = substitute(map[dim], Role::Dim, Shape(2, index[own]));
      operands.back() = out_.view(whole, sizes, index);
    }
    entry->second = multiply(dot, operands, {is_transposed(dot, 0), is_transposed(dot, 1)});
  }
  Shape index = map;
  index[dim] = Expr::variable(Role::Dim, axis_, length);
  return out_.view(entry->second, sizes_of(map), index);
}

Shape Chunk::with_whole(ValueId value, Shape map, const std::vector<int>& dims) const {
  require_chunkable(sizes_of(map)[1 - axis_] == 1);
  Shape sizes;
  for (const int dim : dims) sizes.push_back(graph_[value].sizes[dim]);
  const Shape index = unflatten_index(Expr::variable(Role::Dim, 1 - axis_, element_count(sizes)), sizes);
  for (size_t k = 0; k < dims.size(); ++k) map[dims[k]] = index[k];
  return map;
}

ValueId Chunk::of_reduction(const Node& node, const Shape& map) {
  const op::Reduce& reduce = *node.as<op::Reduce>();
  const ValueId terms = part(node.operands[0], with_whole(node.operands[0], map, reduce.dims));
  out_.credit_to(node.origin);
  return out_.reduce(reduce.combine, terms, {1 - axis_});
}

ValueId Chunk::of_gather(const Node& node, const Shape& map) {
  const op::Gather& gather = *node.as<op::Gather>();
  require_chunkable(gather.dims.size() == 1);
  const ValueId source = node.operands[0];
  const ValueId rows = part(source, with_whole(source, operand_index(graph_, node, 0, map), gather.dims));
  const ValueId indices = part(node.operands[1], map);
  Shape index(2);
  index[axis_] = Expr::variable(Role::Dim, axis_, out_[rows].sizes[axis_]);
  out_.credit_to(node.origin);
  return out_.gather(rows, {indices}, {index, {1 - axis_}, gather.wraps});
}

/// Each piece is read at its nearest element, and the right one is chosen.
ValueId Chunk::of_cat(const Node& node, const Shape& map) {
  const int dim = node.as<op::Cat>()->dim;
  const Shape sizes = sizes_of(map);
  std::optional<ValueId> chosen;
  Expr start;
  for (const ValueId piece : node.operands) {
    const Expr& length = graph_[piece].sizes[dim];
    require_chunkable(is_factory(graph_[piece]) || known_less(0, length));
    Shape index = map;
    index[dim] = max(min(map[dim] - start, length - 1), 0);
    const ValueId own = part(piece, index, sizes);
    out_.credit_to(node.origin);
    const ValueId is_earlier =
        out_.apply(ScalarOp::Lt, {out_.iota(map[dim], node.device, sizes), out_.iota(start, node.device, sizes)});
    chosen = chosen ? out_.apply(ScalarOp::Select, {is_earlier, *chosen, own}) : own;
    start += length;
  }
  return chosen.value();
}

}  // namespace fusile
