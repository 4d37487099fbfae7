#include "compile.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "cpu/target.h"
#include "cuda/target.h"
#include "fuse/describe.h"
#include "runtime/reuse.h"
#include "support/dump.h"
#include "support/error.h"
#include "text/text_form.h"

namespace fusile {

InternalError with_reproduction(const InternalError& error, const Graph& graph, std::string_view command) try {
  const std::string path = write_temporary(".graph", write_graph(graph)).string();
  return InternalError(text(error.what(), "\nThis reproduces it: fusile ", command, ' ', path));
} catch (const Error& failure) {
  return InternalError(text(error.what(), "\nNo reproduction was saved: ", failure.what()));
}

std::shared_ptr<const Target> native_target(Device device) {
  static std::mutex mutex;
  // Never destroyed: at exit, the driver may have shut down first.
  static auto* const targets = new std::map<std::pair<Device::Kind, int>, std::shared_ptr<const Target>>;
  const std::lock_guard lock(mutex);
  std::shared_ptr<const Target>& target = (*targets)[{device.kind, device.index}];
  if (!target) target = device.kind == Device::Kind::Cpu ? cpu::make_target() : cuda::make_target(device.index);
  return target;
}

Program compile(const Graph& graph, const Targets& targets, const Interruption& interruption,
                const Planner& planner) try {
  dump("lowered.graph", [&] { return write_graph(graph); });
  std::vector<Node> inputs;
  std::ranges::copy_if(graph.nodes, std::back_inserter(inputs), &Node::is<op::Input>);
  // Planning asks for a target at each of its decisions.
  const auto interruptible = [&](Device device) {
    interruption();
    return targets(device);
  };

  // Layouts, then fusion, then an order for the steps, then which buffers are overwritten.
  const Plan plan = reuse_dead_buffers(planner(graph, interruptible));
  dump("plan.txt", [&] { return to_text(plan); });
  // Liveness, and a schedule and machine code for each distinct kernel.
  return {plan, inputs, targets, interruption};
} catch (const InternalError& error) {
  throw with_reproduction(error, graph, "compile");
}

}  // namespace fusile
