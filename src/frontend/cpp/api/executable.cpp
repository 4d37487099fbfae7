#include <algorithm>

#include "export.h"
#include "frontend/cpp/standalone.h"
#include "fusile/fusile.h"
#include "graph/text/text_form.h"
#include "support/error.h"

namespace fusile {

struct Executable::Impl : Standalone {
  using Standalone::Standalone;
};

Executable::Executable(const Builder& graph, Device device) : Executable(graph.text(), device) {}

Executable::Executable(std::string_view text, std::optional<Device> device) {
  Graph graph = read_graph(text, "graph");
  impl_ = std::make_shared<const Impl>(device ? moved_to(std::move(graph), *device) : std::move(graph));
}

void Executable::run(const std::vector<const void*>& inputs, const std::vector<void*>& outputs,
                     const std::vector<int64_t>& sizes, const Environment& environment) const {
  const size_t output_count = impl_->arguments().size() - impl_->input_count();
  if (inputs.size() != impl_->input_count() || outputs.size() != output_count) {
    throw Error(text("the graph has ", impl_->input_count(), " inputs and ", output_count, " outputs, but was given ",
                     inputs.size(), " and ", outputs.size()));
  }
  // Only a graph that says "update" writes to an input.
  std::vector<void*> arguments;
  for (const void* input : inputs) arguments.push_back(const_cast<void*>(input));
  arguments.insert(arguments.end(), outputs.begin(), outputs.end());
  StandaloneHost host(environment, impl_->gpu());
  impl_->run(host, arguments, sizes);
}

int Executable::kernel_count() const {
  return static_cast<int>(std::ranges::count_if(
      impl_->program().report, [](const CompiledProgram::Step& step) { return step.image != nullptr; }));
}

}  // namespace fusile
