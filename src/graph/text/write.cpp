#include <algorithm>
#include <utility>

#include "graph/gemv.h"
#include "graph/text/text_form.h"
#include "support/text.h"

namespace fusile {
namespace {

std::string in_quotes(std::string_view words) {
  std::string result = "\"";
  for (const char letter : words) {
    if (letter == '"' || letter == '\\') result += '\\';
    result += static_cast<unsigned char>(letter) < ' ' ? ' ' : letter;
  }
  return result + '"';
}

std::string describe_call(const op::Call& call) {
  std::string result = text("opaque[] call ", in_quotes(call.name));
  for (const Shape& strides : call.operand_strides) result += text(" strides [", join(strides), ']');
  if (!call.sizes_read.empty()) result += text(" reads [", join(call.sizes_read), ']');
  if (!call.sizes_bound.empty()) result += text(" binds [", join(call.sizes_bound), ']');
  for (const auto& [holds, word] : {std::pair(call.needs_exact_strides, " exact"),
                                    {call.has_effects, " effects"},
                                    {call.waits, " waits"},
                                    {call.fills_result, " fills"}}) {
    if (holds) result += word;
  }
  return result;
}

std::string write_statements(const Graph& graph) {
  std::string result;
  int origin = -1;
  for (ValueId value = 0; value < graph.size(); ++value) {
    const Node& node = graph[value];
    if (node.origin >= 0 && std::exchange(origin, node.origin) != node.origin)
      result += text("operator ", in_quotes(graph.origins[origin].name), '\n');
    result += text('%', value, " = ", node.device, ' ',
                   node.is<op::Call>() ? describe_call(*node.as<op::Call>()) : describe(node));
    if (node.is<op::Result>() && node.as<op::Result>()->may_alias) result += " aliases";
    for (const ValueId operand : node.operands) result += text(" %", operand);
    if (node.eager_strides) result += text(" prefer [", join(*node.eager_strides), ']');
    if (node.is<op::Hoisted>() || node.is<op::Attention>())
      result += text(" {\n", write_statements(*node.regions[0]), '}');
    result += '\n';
  }
  result += to_text(graph.signature);
  for (const auto& [violation, message] : graph.signature.asserts)
    result += text("require ", violation, " <= 0 ", in_quotes(message), '\n');
  return result;
}

int version_for(const Graph& graph) {
  int version = 1;
  for (const Node& node : graph.nodes) {
    const bool is_invariant = node.is<op::Input>() && node.as<op::Input>()->is_invariant;
    const bool allows_tf32 = (node.is<op::Dot>() && node.as<op::Dot>()->allows_tf32) ||
                             (node.is<op::Reduce>() && node.as<op::Reduce>()->allows_tf32);
    if (node.is<op::Attention>() || allows_tf32 || (node.is<op::Hoisted>() && version_for(*node.regions[0]) == 3))
      return 3;
    if (node.is<op::Dot>() || is_gemv(node) || node.is<op::Hoisted>() || is_invariant) version = 2;
  }
  return version;
}

}  // namespace

std::map<int, Expr> sizes_in(const Graph& graph) {
  std::map<int, Expr> sizes;
  const auto note = [&](const Expr& expr) {
    for (const Expr& variable : variables(expr)) {
      if (variable.role() == Role::Size) sizes.try_emplace(variable.id(), variable);
    }
  };
  for (Node node : graph.nodes) {
    for_each_expr(node, note);
    if (node.eager_strides) std::ranges::for_each(*node.eager_strides, note);
  }
  for (const GraphSignature::Output& output : graph.signature.outputs) {
    std::ranges::for_each(output.layout.strides, note);
    note(output.layout.offset);
  }
  for (const RuntimeAssert& assertion : graph.signature.asserts) note(assertion.violation);
  return sizes;
}

std::string write_graph(const Graph& graph) {
  std::string result = text("fusile-graph ", version_for(graph), '\n');
  for (const auto& [id, size] : sizes_in(graph)) {
    result += text("size ", size, " in [", size.range().min, ", ", size.range().max, "] like ", size.hint(), '\n');
  }
  return result + write_statements(graph);
}

}  // namespace fusile
