#include "frontend/torch/exporting.h"

#include <nanobind/stl/vector.h>

#include "compile.h"
#include "frontend/torch/host/host.h"
#include "graph/text/text_form.h"
#include "passes/leave_to_blas.h"

namespace fusile::torch {

Exported::Exported(ExportTarget target, Graph graph, std::vector<nb::object> constants,
                   std::vector<std::shared_ptr<const LibraryCall>> callees)
    : callees_(std::move(callees)), constants_(std::move(constants)), target_(std::move(target)) {
  const nb::gil_scoped_release without_gil;
  frozen_ = freeze_for(target_, std::move(graph), python_signals());
}

std::vector<std::tuple<std::string, int, std::string>> Exported::obstacles() const {
  std::vector<std::tuple<std::string, int, std::string>> found;
  for (const Node& node : frozen_.graph.nodes) {
    const Origin origin = node.origin < 0 ? Origin() : frozen_.graph.origins[node.origin];
    if (const auto* call = node.as<op::Call>()) found.emplace_back(call->name, origin.number, call->reason);
    if (const auto* dot = node.as<op::Dot>(); dot != nullptr && dot->fallback && !falls_back_to_blas(*dot))
      found.emplace_back(origin.name, origin.number, dot->fallback->reason);
  }
  return found;
}

std::set<int> Exported::inputs_read() const {
  std::set<int> positions;
  for (const Node& node : frozen_.graph.nodes) {
    if (node.is<op::Input>()) positions.insert(node.as<op::Input>()->position);
  }
  return positions;
}

std::vector<int> Exported::inputs_hoisted() const {
  return frozen_.hoisted ? frozen_.hoisted->operands : std::vector<int>();
}

std::vector<nb::object> Exported::hoist(const std::vector<nb::object>& operands) const {
  if (!frozen_.hoisted) return {};
  std::vector<Handle> values = from_python(operands, std::vector(operands.size(), Kind::Tensor));
  {
    const nb::gil_scoped_release without_gil;
    TorchHost host(false);
    values = compile(*frozen_.hoisted->region, {native_target, python_signals()}).run(host, std::move(values), {});
  }
  return to_python(values, std::vector(values.size(), Kind::Tensor));
}

std::string Exported::text() const { return write_graph(frozen_.graph); }

nb::dict Exported::kernels_for(const std::string& target) const {
  model::Kernels kernels;
  {
    const nb::gil_scoped_release without_gil;
    kernels = target == target_.name ? compile_frozen(target_, frozen_.graph, python_signals())
                                     : compile_for({target, target_.cores, target_.device}, text(), python_signals());
  }
  nb::dict fields;
  fields["program"] = nb::bytes(kernels.program.data(), kernels.program.size());
  if (kernels.hoisted.empty()) return fields;
  fields["hoisted"] = nb::bytes(kernels.hoisted.data(), kernels.hoisted.size());
  fields["hoisted_operands"] = kernels.hoisted_operands;
  fields["first_hoisted"] = kernels.first_hoisted;
  return fields;
}

}  // namespace fusile::torch
