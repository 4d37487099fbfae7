#include "graph/graph.h"

#include "support/overloaded.h"
#include "support/text.h"

namespace fusile {
namespace {

std::string list(const auto& items) { return text('[', join(items), ']'); }

std::string describe_indexing(const op::Gather& how) {
  return text(list(how.map), how.wraps ? " wrapping " : " along ", list(how.dims));
}

std::string describe_dot(const op::Dot& dot) {
  std::string result = "dot";
  if (const auto& window = dot.window) {
    result += text(" window ", list(window->strides), " padding ", list(window->padding), " dilation ",
                   list(window->dilation), " groups ", window->groups);
    if (window->output_padding) result += text(" transposed ", list(*window->output_padding));
  }
  if (dot.alpha != 1) result += text(" alpha ", to_text(dot.alpha, DType::Float64));
  if (dot.beta != 1) result += text(" beta ", to_text(dot.beta, DType::Float64));
  return dot.allows_tf32 ? result + " tf32" : result;
}

std::string describe_op(const Node& node) {
  return std::visit(
      Overloaded{
          [](const op::Input& input) {
            return text("input ", input.position, " strides ", list(input.strides),
                        input.is_invariant ? " invariant" : "");
          },
          [&](const op::Constant& constant) { return text("constant ", to_text(constant.value, node.dtype)); },
          [](const op::Iota& iota) { return text("iota ", iota.value); },
          [](const op::Apply& apply) { return text(info(apply.op).name); },
          [](const op::View& view) { return text("view ", list(view.map)); },
          [](const op::Gather& gather) { return text("gather ", describe_indexing(gather)); },
          [](const op::Scan& scan) { return text("scan ", info(scan.combine).name, ' ', scan.dim); },
          [](const op::Scatter&) { return text("scatter"); },
          [](const op::Updates& updates) {
            return text("updates ", info(updates.combine.value_or(ScalarOp::Copy)).name, ' ',
                        list(updates.target_sizes), " at ", describe_indexing(updates.where));
          },
          [](const op::Cat& cat) { return text("cat ", cat.dim); },
          [](const op::Reduce& reduce) {
            return text(reduce.is_gemv  ? "gemv "
                        : reduce.is_dot ? "contract "
                                        : "reduce ",
                        info(reduce.combine).name, ' ', list(reduce.dims), reduce.allows_tf32 ? " tf32" : "");
          },
          [](const op::Reinterpret& how) {
            return text("reinterpret ", list(how.operand_strides), " as ", list(how.layout.strides), " at ",
                        how.layout.offset);
          },
          [](const op::Dot& dot) { return describe_dot(dot); },
          [](const op::Attention& how) {
            return text("attention ", op::Attention::kKindNames[static_cast<int>(how.kind)],
                        how.zeroes_masked_rows ? " zeroing" : "", std::array{"", " twice", " thrice"}[how.pairs - 1]);
          },
          [](const op::Hoisted&) { return text("hoisted"); },
          [](const op::Call& call) { return text("call ", call.name); },
          [](const op::Result& result) { return text("result ", result.position, " strides ", list(result.strides)); },
      },
      node.op);
}

}  // namespace

std::vector<int> count_uses(const Graph& graph) {
  std::vector<int> uses(graph.size());
  for (const GraphSignature::Output& output : graph.signature.outputs) ++uses[output.input.value_or(output.value)];
  for (const GraphSignature::Mutation& mutation : graph.signature.mutations) {
    ++uses[mutation.input];
    ++uses[mutation.value];
  }
  for (ValueId value = graph.size() - 1; value >= 0; --value) {
    const auto* call = graph[value].as<op::Call>();
    if (call != nullptr && (call->has_effects || !call->sizes_bound.empty())) ++uses[value];
    if (uses[value] == 0) continue;
    for (const ValueId operand : graph[value].operands) ++uses[operand];
  }
  return uses;
}

ValueId base_of(const Graph& graph, ValueId value) {
  return graph[value].is<op::View>() ? graph[value].operands[0] : value;
}

Shape score_sizes(const Graph& graph, const Node& attention) {
  Shape sizes = attention.sizes;
  sizes.back() = graph[attention.operands[1]].sizes.end()[-2];
  return sizes;
}

bool is_unstored_scores(const Graph& graph, ValueId value) {
  while (graph[value].applies(ScalarOp::Copy)) value = graph[value].operands[0];
  const auto* attention = graph[value].as<op::Attention>();
  return attention != nullptr && attention->kind == op::Attention::Kind::Scores;
}

void for_each_expr(Node& node, const std::function<void(Expr&)>& visit) {
  const auto visit_all = [&](Shape& shape) {
    for (Expr& expr : shape) visit(expr);
  };
  visit_all(node.sizes);
  std::visit(Overloaded{
                 [&](op::Input& input) { visit_all(input.strides); },
                 [&](op::Iota& iota) { visit(iota.value); },
                 [&](op::View& view) { visit_all(view.map); },
                 [&](op::Gather& gather) { visit_all(gather.map); },
                 [&](op::Updates& updates) {
                   visit_all(updates.where.map);
                   visit_all(updates.target_sizes);
                 },
                 [&](op::Reinterpret& how) {
                   visit_all(how.operand_strides);
                   visit_all(how.layout.strides);
                   visit(how.layout.offset);
                 },
                 [&](op::Dot& dot) {
                   if (!dot.window) return;
                   for (Shape* shape : {&dot.window->strides, &dot.window->padding, &dot.window->dilation})
                     visit_all(*shape);
                   visit(dot.window->groups);
                   if (dot.window->output_padding) visit_all(*dot.window->output_padding);
                 },
                 [&](op::Call& call) {
                   for (Shape& strides : call.operand_strides) visit_all(strides);
                   visit_all(call.sizes_read);
                 },
                 [&](op::Result& result) { visit_all(result.strides); },
                 [](auto&) {},
             },
             node.op);
}

Shape operand_index(const Graph& graph, const Node& node, int operand, const Shape& index) {
  Shape result = index;
  const Shape* map = nullptr;
  if (const auto* view = node.as<op::View>()) map = &view->map;
  if (const auto* gather = node.as<op::Gather>(); gather != nullptr && operand == 0) map = &gather->map;
  if (map != nullptr) {
    result = *map;
    for (Expr& entry : result) entry = substitute(entry, Role::Dim, index);
  } else if (const auto* cat = node.as<op::Cat>()) {
    Expr& position = result[cat->dim];
    for (int piece = 0; piece < operand; ++piece) position = position - graph[node.operands[piece]].sizes[cat->dim];
    if (graph[node.operands[operand]].sizes[cat->dim] == 1) position = 0;
  }
  return result;
}

std::string describe(const Node& node) { return text(node.dtype, list(node.sizes), ' ', describe_op(node)); }

std::string to_text(const Graph& graph) {
  std::string result;
  for (ValueId value = 0; value < graph.size(); ++value) {
    result += text('%', value, " = ", graph[value].device, ' ', describe(graph[value]));
    for (const ValueId operand : graph[value].operands) result += text(" %", operand);
    if (graph[value].is<op::Attention>()) result += text(" {\n", to_text(*graph[value].regions[0]), '}');
    result += '\n';
  }
  return result + to_text(graph.signature);
}

std::string to_text(const GraphSignature& signature) {
  std::string result;
  for (const GraphSignature::Output& output : signature.outputs) {
    const std::string storage = output.input ? text('%', *output.input) : text("storage ", output.storage);
    result += text("output %", output.value, " in ", storage, " strides ", list(output.layout.strides), " at ",
                   output.layout.offset, '\n');
  }
  for (const GraphSignature::Mutation& mutation : signature.mutations) {
    result += text("update %", mutation.input, " with %", mutation.value, '\n');
  }
  return result;
}

}  // namespace fusile
