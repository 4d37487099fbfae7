#include "compile.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "backend/cpu/target.h"
#include "backend/gpu/nvidia/module.h"
#include "backend/gpu/nvidia/target.h"
#include "fuse/plan/describe.h"
#include "graph/text/text_form.h"
#include "runtime/buffer_reuse.h"
#include "support/dump.h"
#include "support/error.h"
#include "support/floating_point.h"
#include "support/fork.h"

namespace fusile {
namespace {

/// Unloading waits for the GPU, so it is done for many modules at once.
constexpr size_t kDeadModulesKept = 64;

}  // namespace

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
  const auto no_fork = delay_fork();
  const std::lock_guard lock(mutex);
  std::shared_ptr<const Target>& target = (*targets)[{device.kind, device.index}];
  if (!target) target = device.kind == Device::Kind::Cpu ? cpu::make_target() : gpu::make_target(device.index);
  return target;
}

void release_unused_memory() {
  empty_pool();
  gpu::unload_dead_modules(0);
}

Program compile(const Graph& graph, const Targets& targets, const Interruption& interruption,
                const Planner& planner) try {
  const DefaultFloatingPoint mode;
  dump("lowered.graph", [&] { return write_graph(graph); });
  std::vector<Node> inputs;
  std::ranges::copy_if(graph.nodes, std::back_inserter(inputs), &Node::is<op::Input>);
  // Planning asks for a target at each of its decisions.
  const auto interruptible = [&](Device device) {
    interruption();
    return targets(device);
  };

  // BufferAssignment, then fusion, then an order for the steps, then which buffers are overwritten.
  Plan plan;
  with_large_stack([&] { plan = reuse_dead_buffers(planner(graph, interruptible)); });
  dump("plan.txt", [&] { return to_text(plan); });
  gpu::unload_dead_modules(kDeadModulesKept);
  // Liveness, and a schedule and machine code for each distinct kernel.
  return {plan, inputs, targets, interruption};
} catch (const InternalError& error) {
  throw with_reproduction(error, graph, "compile");
}

}  // namespace fusile
