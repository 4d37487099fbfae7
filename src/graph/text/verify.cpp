#include "graph/text/verify.h"

#include <algorithm>
#include <utility>

#include "graph/text/text_form.h"
#include "support/error.h"

namespace fusile {
namespace {

using enum ScalarOp;

/// More than any memory holds, and few enough that their bytes can be counted.
constexpr int64_t kMaxElements = int64_t{1} << 56;

/// The checks that depend on what the symbolic sizes are.
class AtSizes {
 public:
  /// `values` are by id. Without any, each size has its example.
  explicit AtSizes(std::span<const int64_t> values = {}) : values_(values) {}

  /// With each symbolic size replaced. Unlike `evaluate`, it throws on overflow.
  Expr fixed(const Expr& value) const {
    return substitute(value, [&](const Expr& variable) -> std::optional<Expr> {
      if (variable.role() != Role::Size) return {};
      return values_.empty() ? variable.hint() : values_[variable.id()];
    });
  }

  Shape fixed(Shape shape) const {
    for (Expr& entry : shape) entry = fixed(entry);
    return shape;
  }

  void verify_sizes(const Shape& sizes) const {
    Shape nonzero = fixed(sizes);
    for (Expr& size : nonzero) {
      require(size.hint() >= 0, "the size ", size, " is negative");
      size = max(size, 1);
    }
    require(element_count(nonzero).hint() <= kMaxElements, "[", join(sizes), "] has too many elements");
  }

  /// Returns the number of elements from the first to the last.
  int64_t verify_strides(const Shape& sizes, const Shape& strides) const {
    require(strides.size() == sizes.size(), "the sizes [", join(sizes), "] need ", sizes.size(), " strides");
    for (const Expr& stride : fixed(strides)) require(stride.hint() >= 0, "the stride ", stride, " is negative");
    const int64_t span = span_of(fixed(sizes), fixed(strides)).hint();
    require(span <= kMaxElements, "the strides [", join(strides), "] reach too far");
    return span;
  }

  void verify_divisors(const Expr& value) const {
    if (value.kind() == Expr::Kind::FloorDiv || value.kind() == Expr::Kind::Mod)
      require(fixed(value.operands()[1]) != 0, "the divisor ", value.operands()[1], " is zero");
    for (const Expr& operand : value.operands()) verify_divisors(operand);
  }

  void verify_index(const Expr& index, const Expr& size) const {
    verify_divisors(index);
    const std::optional<bool> is_inside = stays_within(fixed(index), {0, fixed(size).hint() - 1});
    require(is_inside.has_value(), "the index ", index, " cannot be shown to stay below ", size,
            "; bound it with min and max");
    require(*is_inside, "the index ", index, " leaves a dimension of ", size);
  }

 private:
  std::span<const int64_t> values_;
};

void verify_dims(const std::vector<int>& dims, size_t rank) {
  require(!dims.empty() && std::ranges::adjacent_find(dims, std::greater_equal()) == dims.end() && dims.back() < rank,
          "the dimensions [", join(dims), "] must rise, and lie below ", rank);
}

class NodeVerifier : private AtSizes {
 public:
  NodeVerifier(const Graph& graph, const Node& node, AtSizes sizes) : AtSizes(sizes), graph_(graph), node_(node) {}

  void operator()(const op::Input& input) const {
    takes(0);
    verify_strides(node_.sizes, input.strides);
  }
  void operator()(const op::Constant& /*constant*/) const { takes(0); }
  void operator()(const op::Iota& iota) const {
    if (!is_empty(fixed(node_.sizes))) verify_divisors(iota.value);
    takes(0);
    require(node_.dtype == DType::Int64, "an iota is i64");
  }
  void operator()(const op::Apply& apply) const {
    takes(info(apply.op).arity);
    const DType dtype = graph_[node_.operands.back()].dtype;
    for (int k = 0; k < node_.operands.size(); ++k) {
      require(operand(k).sizes == node_.sizes, "operand ", k, " has the sizes [", join(operand(k).sizes),
              "]; a view can broadcast it");
      const DType expected = apply.op == Select && k == 0 ? DType::Bool : dtype;
      require(operand(k).dtype == expected, "operand ", k, " is ", operand(k).dtype, ", not ", expected);
    }
    require(is_defined_on(apply.op, dtype), info(apply.op).name, " is not defined on ", dtype);
    const bool fits = apply.op == Cast      ? !is_float8(node_.dtype)
                      : apply.op == Bitcast ? byte_size(node_.dtype) == byte_size(dtype) && node_.dtype != DType::Bool
                                            : node_.dtype == (is_comparison(apply.op) ? DType::Bool : dtype);
    require(fits, info(apply.op).name, " of ", dtype, " cannot give ", node_.dtype);
  }
  void operator()(const op::View& view) const {
    keeps_dtype(1);
    verify_map(view.map, operand(0).sizes, {});
  }
  void operator()(const op::Gather& gather) const {
    verify_indexing(gather, node_.operands.empty() ? Shape() : operand(0).sizes);
  }
  void operator()(const op::Cat& cat) const {
    require(cat.dim < node_.sizes.size() && node_.operands.size() >= 2,
            "a cat needs two or more pieces, and a dimension that they have");
    Expr length = 0;
    for (int k = 0; k < node_.operands.size(); ++k) {
      Shape sizes = operand(k).sizes;
      require(sizes.size() == node_.sizes.size() && operand(k).dtype == node_.dtype, "piece ", k,
              " has another rank or type");
      length += fixed(std::exchange(sizes[cat.dim], node_.sizes[cat.dim]));
      require(sizes == node_.sizes, "piece ", k, " differs in another dimension");
    }
    require(length == fixed(node_.sizes[cat.dim]), "the pieces come to ", length, " along dimension ", cat.dim);
  }
  void operator()(const op::Reduce& reduce) const {
    keeps_dtype(1);
    verify_combine(reduce.combine);
    Shape sizes = operand(0).sizes;
    verify_dims(reduce.dims, sizes.size());
    for (const int dim : reduce.dims)
      require(std::exchange(sizes[dim], 1) != 1, "dimension ", dim, " has nothing to reduce");
    require(sizes == node_.sizes, "its sizes must be [", join(sizes), "]");
    if (!reduce.is_dot) return;
    const bool has_dtype = node_.dtype == DType::Float32 || (reduce.is_gemv && node_.dtype == DType::Int32);
    require(reduce.combine == Add && has_dtype && operand(0).applies(Mul), "a contraction adds products of f32");
  }
  void operator()(const op::Scan& scan) const {
    keeps_dtype(1);
    verify_combine(scan.combine);
    verify_dims({scan.dim}, node_.sizes.size());
    require(operand(0).sizes == node_.sizes && node_.sizes[scan.dim] != 1,
            "a scan keeps the sizes, and runs along one that is not 1");
  }
  void operator()(const op::Scatter& /*scatter*/) const {
    keeps_dtype(2);
    const auto* updates = operand(1).as<op::Updates>();
    require(updates != nullptr && operand(1).dtype == node_.dtype, "operand 1 must be updates of ", node_.dtype);
    require(operand(0).sizes == node_.sizes && updates->target_sizes == node_.sizes,
            "a scatter has the sizes of its base and its target");
  }
  void operator()(const op::Updates& updates) const {
    verify_sizes(updates.target_sizes);
    verify_indexing(updates.where, updates.target_sizes);
    require(operand(0).sizes == node_.sizes, "updates have the sizes of their values");
    if (updates.combine) verify_combine(*updates.combine, math_dtype(node_.dtype));
  }
  void operator()(const op::Reinterpret& how) const {
    takes(1);
    const int64_t bytes = verify_strides(operand(0).sizes, how.operand_strides) * byte_size(operand(0).dtype);
    const int64_t span = verify_strides(node_.sizes, how.layout.strides);
    const int64_t offset = fixed(how.layout.offset).hint();
    require(span == 0 || (offset >= 0 && offset <= bytes / byte_size(node_.dtype) - span),
            "it reaches outside its operand's memory");
  }
  void operator()(const op::Dot& dot) const {
    require(node_.operands.size() == 2 || node_.operands.size() == 3, "a dot takes 2 or 3 operands");
    const bool has_dtype = is_float(node_.dtype) || (node_.dtype == DType::Int32 && !dot.window);
    require(has_dtype && node_.sizes.size() >= (dot.window ? 3 : 2), "a dot gives floats or i32, of rank ",
            dot.window ? 3 : 2, " or more");
    // Filters that a library has packed are opaque, and only that library can run the dot.
    if (dot.window && operand(1).dtype == DType::Opaque) return;
    for (int k = 0; k < node_.operands.size(); ++k) {
      require(operand(k).dtype == node_.dtype && (k == 2 || operand(k).sizes.size() == node_.sizes.size()), "operand ",
              k, " has another rank or type");
    }
    dot.window ? verify_window(*dot.window) : verify_matrices();
  }

  void operator()(const op::Attention& how) const {
    const int values = 2 * how.pairs;
    const size_t rank = node_.sizes.size();
    const bool gives_scores = how.kind == op::Attention::Kind::Scores;
    const DType dtype = gives_scores && is_float(node_.dtype) ? node_.dtype : DType::Float32;
    require(node_.dtype == dtype && rank >= 2 && node_.operands.size() >= how.factors() && node_.regions.size() == 1,
            "this attention is ", dtype, ", and has ", how.factors(), " factors and one region");
    require(how.has_values() || gives_scores || node_.sizes.back() == 1,
            "without values, attention has one result for each query");
    for (int k = 0; k < how.factors(); ++k) {
      require(math_dtype(operand(k).dtype) == DType::Float32 && operand(k).sizes.size() == rank, "operand ", k,
              " has another rank or type");
    }
    const Expr keys = operand(1).sizes[rank - 2];
    const Expr depth = operand(1).sizes.back();
    require(!gives_scores || node_.sizes.back() == keys, "there is a score for each key");
    require(has_several(keys) && has_several(depth), "attention needs two keys or more, and as much depth");
    for (int k = 0; k < node_.operands.size(); ++k) {
      const bool is_values = how.has_values() && k == values;
      Shape sizes = node_.sizes;
      if (is_values || (k < values && k % 2 == 1)) sizes[rank - 2] = keys;
      if (!is_values) sizes.back() = k < values ? depth : keys;
      require(operand(k).sizes == sizes, "operand ", k, " must have the sizes [", join(sizes), "]");
    }
    verify_score(how, how.kind == op::Attention::Kind::Plain ? operand(values).dtype : dtype);
  }

  void verify_score(const op::Attention& how, DType dtype) const {
    const Graph& region = *node_.regions[0];
    const GraphSignature& signature = region.signature;
    require(signature.outputs.size() == 1 && region[signature.outputs[0].value].dtype == dtype &&
                signature.mutations.empty() && signature.asserts.empty(),
            "the region's only result must be the ", dtype, " score");
    const std::vector<int> uses = count_uses(region);
    int products = 0;
    for (ValueId value = 0; value < region.size(); ++value) {
      const Node& inner = region[value];
      const auto* input = inner.as<op::Input>();
      require(inner.sizes.empty() && (input != nullptr || inner.is<op::Constant>() || inner.is<op::Apply>()),
              "a score is made of scalar inputs, constants and elementwise operations");
      if (input == nullptr) continue;
      const bool is_product = input->position < how.pairs;
      const int k = input->position - how.pairs + how.factors();
      require(k < node_.operands.size() && inner.dtype == (is_product ? DType::Float32 : operand(k).dtype),
              "the region's input ", input->position, " is not like that operand");
      products += is_product && uses[value] > 0 ? 1 : 0;
    }
    require(products == how.pairs, "the score must use each product");
  }

  void operator()(const op::Hoisted& /*hoisted*/) const {
    require(node_.dtype == DType::Opaque && node_.regions.size() == 1, "hoisted is opaque[], and has one region");
    const Graph& region = *node_.regions[0];
    require(sizes_in(region).empty() && region.signature.mutations.empty(),
            "what is hoisted can have no symbolic size, and no update");
    for (int k = 0; k < node_.operands.size(); ++k)
      require(operand(k).is<op::Input>() && operand(k).as<op::Input>()->is_invariant, "operand ", k,
              " is not an invariant input");
    for (const Node& inner : region.nodes) {
      const auto* input = inner.as<op::Input>();
      if (input == nullptr) continue;
      require(input->position < node_.operands.size() && !input->is_invariant &&
                  is_laid_out(operand(input->position), operand(input->position).as<op::Input>()->strides, inner,
                              input->strides),
              "the region's input ", input->position, " is not like that operand");
    }
  }

  void operator()(const op::Call& call) const {
    require(node_.dtype == DType::Opaque && node_.sizes.empty(), "a call is opaque[]");
    require(call.operand_strides.size() == node_.operands.size(), "a call has strides for each operand");
    for (int k = 0; k < node_.operands.size(); ++k) verify_strides(operand(k).sizes, call.operand_strides[k]);
  }
  void operator()(const op::Result& result) const {
    takes(1);
    if (operand(0).is<op::Hoisted>()) return verify_projection(*operand(0).regions[0], result);
    require(operand(0).is<op::Call>(), "its operand must be a call, or hoisted");
    verify_strides(node_.sizes, result.strides);
    if (result.position >= 0) return;
    const std::vector<ValueId>& given = operand(0).operands;
    require(~result.position < given.size() && graph_[given[~result.position]].dtype == node_.dtype &&
                fixed(graph_[given[~result.position]].sizes) == fixed(node_.sizes),
            "the call has no such operand to overwrite");
  }

 private:
  const Node& operand(int k) const { return graph_[node_.operands[k]]; }
  void takes(size_t count) const {
    require(node_.operands.size() == count, "it takes ", count, count == 1 ? " operand" : " operands", ", not ",
            node_.operands.size());
  }
  void keeps_dtype(size_t count) const {
    takes(count);
    require(operand(0).dtype == node_.dtype, "its type must be ", operand(0).dtype);
  }

  static bool is_laid_out(const Node& node, const Shape& strides, const Node& other, const Shape& other_strides) {
    return node.dtype == other.dtype && node.device == other.device && node.sizes == other.sizes &&
           strides == other_strides;
  }

  void verify_projection(const Graph& region, const op::Result& result) const {
    const std::vector<GraphSignature::Output>& outputs = region.signature.outputs;
    require(result.position >= 0 && result.position < outputs.size(), "the region has no output ", result.position);
    const GraphSignature::Output& output = outputs[result.position];
    require(is_laid_out(node_, result.strides, region[output.value], output.layout.strides),
            "it is not like the region's output");
  }

  void verify_matrices() const {
    Shape left = fixed(node_.sizes);
    Shape right = left;
    left.back() = right.end()[-2] = fixed(operand(0).sizes.back());
    require(fixed(operand(0).sizes) == left && fixed(operand(1).sizes) == right, "its operands must be [", join(left),
            "] and [", join(right), "]");
    if (node_.operands.size() == 2) return;
    const Shape& addend = operand(2).sizes;
    const auto broadcasts = [&](const Expr& own, const Expr& size) { return own == 1 || fixed(own) == fixed(size); };
    require(addend.size() <= node_.sizes.size() &&
                std::equal(addend.rbegin(), addend.rend(), node_.sizes.rbegin(), broadcasts),
            "its addend does not broadcast");
  }

  void verify_window(const op::Dot::Window& window) const {
    const Shape image = fixed(operand(0).sizes);
    const Shape filters = fixed(operand(1).sizes);
    const Expr groups = fixed(window.groups);
    for (const auto& [list, least] : {std::pair(window.strides, 1), {window.padding, 0}, {window.dilation, 1}}) {
      const auto is_valid = [&, least = least](const Expr& entry) { return fixed(entry).hint() >= least; };
      require(list.size() + 2 == image.size() && std::ranges::all_of(list, is_valid), "[", join(list), "] needs ",
              image.size() - 2, " entries of at least ", least);
    }
    require(node_.operands.size() == 2 || fixed(operand(2).sizes) == Shape{fixed(node_.sizes[1])},
            "its addend must have an element for each channel");
    if (window.output_padding) return;  // only a library can run it
    require(groups.hint() >= 1 && image[1] == filters[1] * groups && mod(filters[0], groups) == 0,
            "the channels do not divide into ", groups, " groups");
    Shape sizes{image[0], filters[0]};
    for (size_t dim = 0; dim < window.strides.size(); ++dim) {
      const Expr slack =
          image[dim + 2] + fixed(2 * window.padding[dim] - window.dilation[dim] * (filters[dim + 2] - 1)) - 1;
      require(slack.hint() >= 0, "the filters are larger than the padded image");
      sizes.push_back(floor_div(slack, fixed(window.strides[dim])) + 1);
    }
    require(sizes == fixed(node_.sizes), "its sizes must be [", join(sizes), "]");
  }

  void verify_combine(ScalarOp op) const { verify_combine(op, node_.dtype); }
  static void verify_combine(ScalarOp op, DType dtype) {
    const bool combines =
        dtype == DType::Bool ? op == And || op == Or : op == Add || op == Mul || op == Min || op == Max;
    require(combines && is_defined_on(op, dtype), info(op).name, " cannot combine ", dtype);
  }

  void verify_map(const Shape& map, const Shape& sizes, const std::vector<int>& indexed) const {
    require(map.size() == sizes.size(), "the map needs ", sizes.size(), " indices");
    for (int dim = 0; dim < map.size(); ++dim) {
      if (std::ranges::binary_search(indexed, dim)) {
        require(map[dim] == 0, "the map must hold 0 for dimension ", dim);
      } else if (!is_empty(fixed(node_.sizes))) {
        verify_index(map[dim], sizes[dim]);
      }
    }
  }

  void verify_indexing(const op::Gather& how, const Shape& sizes) const {
    keeps_dtype(1 + how.dims.size());
    verify_dims(how.dims, sizes.size());
    verify_map(how.map, sizes, how.dims);
    for (int k = 1; k < node_.operands.size(); ++k) {
      require(operand(k).dtype == DType::Int64 && operand(k).sizes == node_.sizes, "operand ", k, " must be i64[",
              join(node_.sizes), "]");
    }
  }

  const Graph& graph_;
  const Node& node_;
};

bool is_value(const Node& node) { return !node.is<op::Call>() && !node.is<op::Hoisted>() && !node.is<op::Updates>(); }

bool takes_scores(const Node& node) {
  const auto* how = node.as<op::Updates>();
  if (how == nullptr) return node.applies(ScalarOp::Copy);
  if (how->combine) return how->combine == ScalarOp::Add && node.dtype == DType::Float64;
  return how->where.dims.empty() && how->where.map == index_variables(Role::Dim, node.sizes);
}

}  // namespace

void verify(const Graph& graph, const Node& node) {
  AtSizes().verify_sizes(node.sizes);
  const bool is_outside =
      node.is<op::Input>() || node.is<op::Call>() || node.is<op::Hoisted>() || node.is<op::Result>();
  require(node.is<op::Hoisted>() ? std::ranges::none_of(graph.nodes, &Node::is<op::Hoisted>)
                                 : node.regions.empty() || node.is<op::Attention>(),
          "only hoisted and attention have a region, and a graph has only one hoisted");
  require(node.dtype != DType::Opaque || (is_outside && node.sizes.empty()),
          "only an input, a call or its result can be opaque, and it has no sizes");
  for (int k = 0; k < node.operands.size() && !node.is<op::Result>(); ++k) {
    const Node& operand = graph[node.operands[k]];
    require(is_value(operand) || (node.is<op::Scatter>() && k == 1), "operand ", k, " is not a value");
    require(takes_scores(node) || !is_unstored_scores(graph, node.operands[k]),
            "attention's scores can only be added up by f64 updates, or each stored by updates in its own place");
    const bool is_packed = node.is<op::Dot>() && k == 1 && operand.dtype == DType::Opaque;
    require(is_outside || is_packed || (operand.dtype != DType::Opaque && operand.device == node.device), "operand ", k,
            " is opaque, or on another device");
  }
  if (node.eager_strides) AtSizes().verify_strides(node.sizes, *node.eager_strides);
  std::visit(NodeVerifier(graph, node, AtSizes()), node.op);
}

void verify_at_sizes(const Graph& graph, std::span<const int64_t> sizes) {
  const AtSizes at(sizes);
  for (const auto& [violation, message] : graph.signature.asserts) require(at.fixed(violation).hint() <= 0, message);
  for (const Node& node : graph.nodes) try {
      at.verify_sizes(node.sizes);
      std::visit(NodeVerifier(graph, node, at), node.op);
    } catch (const Error& error) {
      throw Error(text("with the sizes [", join(sizes), "], in ", describe(node), ": ", error.what()));
    }
}

void verify(const Graph& graph, const GraphSignature::Output& output) {
  const Node& node = graph[output.value];
  require(is_value(node) && !is_unstored_scores(graph, output.value), "an output must be a value");
  const int64_t span = AtSizes().verify_strides(node.sizes, output.layout.strides);
  const int64_t offset = AtSizes().fixed(output.layout.offset).hint();
  require(offset <= kMaxElements && offset >= (output.input ? -kMaxElements : 0),
          "its offset lies outside its storage");
  require(!output.input || graph[*output.input].is<op::Input>(), "an output can lie only in an input, or in a storage");
  if (!output.input || span == 0) return;
  const Node& input = graph[*output.input];
  const int64_t room = AtSizes().verify_strides(input.sizes, input.as<op::Input>()->strides);
  require((offset + span) * byte_size(node.dtype) <= room * byte_size(input.dtype),
          "it reaches past the end of its input");
}

void verify(const Graph& graph, const GraphSignature::Mutation& mutation) {
  const Node& input = graph[mutation.input];
  const Node& value = graph[mutation.value];
  require(input.is<op::Input>() && input.dtype != DType::Opaque, "only an input tensor can be updated");
  require(!input.as<op::Input>()->is_invariant, "an invariant input cannot be updated");
  require(is_value(value) && value.dtype == input.dtype && value.device == input.device && value.sizes == input.sizes,
          "the new value must be ", input.device, ' ', input.dtype, '[', join(input.sizes), ']');
}

}  // namespace fusile
