#include "compile.h"

#include <map>
#include <mutex>

#include "backend/cpu/target.h"
#include "backend/gpu/nvidia/target.h"
#include "runtime/gpu/module.h"
#include "support/floating_point.h"
#include "support/fork.h"

namespace fusile {
namespace {

/// Unloading waits for the GPU, so it is done for many modules at once.
constexpr size_t kDeadModulesKept = 64;

}  // namespace

std::shared_ptr<const Target> native_target(Device device) {
  static std::mutex mutex;
  // Never destroyed: at exit, the driver may have shut down first.
  static auto* const targets = new std::map<Device, std::shared_ptr<const Target>>;
  const auto no_fork = delay_fork();
  const std::lock_guard lock(mutex);
  std::shared_ptr<const Target>& target = (*targets)[device];
  if (!target) target = device.kind == Device::Kind::Cpu ? cpu::make_target() : gpu::make_target(device.index);
  return target;
}

void release_unused_memory() {
  empty_pool();
  gpu::unload_dead_modules(0);
}

CompiledProgram compile(Graph graph, const CompileOptions& options, const Planner& planner) {
  const DefaultFloatingPoint mode;
  // Planning asks for a target at each of its decisions.
  CompileOptions interruptible = options;
  interruptible.targets = [&](Device device) {
    options.interruption();
    return options.targets(device);
  };
  Plan plan;
  with_large_stack([&] { plan = planner(std::move(graph), interruptible); });
  gpu::unload_dead_modules(kDeadModulesKept);
  return make_program(std::move(plan), options);
}

}  // namespace fusile
