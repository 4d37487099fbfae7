#include "backend/cpu/executable.h"

#include <bit>

#include "backend/cpu/schedules/choose.h"
#include "support/error.h"

namespace fusile::cpu {
namespace {

std::string launch_name(size_t number) { return text("launch", number); }

std::string print_module(std::span<const Launch> launches, const CpuInfo& processor) {
  IrWriter ir;
  for (size_t i = 0; i < launches.size(); ++i) print(launches[i].code, launch_name(i), processor, ir);
  return std::move(ir).finish();
}

}  // namespace

Executable::Executable(std::span<const Launch> launches, const CpuInfo& processor)
    : source_(print_module(launches, processor)), code_(source_, processor) {
  for (const Launch& launch : launches) {
    const auto entry = reinterpret_cast<EntryPoint>(code_.function(launch_name(functions_.size())));
    functions_.push_back({entry, launch.tasks, launch.points});
    workspace_bytes_ = std::max(workspace_bytes_, cpu::workspace_bytes(launch.code));
  }
}

int64_t first_task_of(int64_t share, int64_t shares, int64_t tasks) {
  constexpr int64_t kStepsPerShare = 32;  // which bounds the imbalance
  if (share == 0 || share == shares) return share == 0 ? 0 : tasks;
  const auto step = std::bit_floor<uint64_t>(std::clamp<int64_t>(tasks / shares / kStepsPerShare, 1, kCacheLineBytes));
  return tasks * share / shares & -static_cast<int64_t>(step);
}

void raise(Fault fault, const FaultDetails& details) {
  if (fault == Fault::IndexOutOfRange)
    throw IndexError(
        text("index out of range: ", details[0], " is out of bounds for a dimension of size ", details[1]));
  if (fault == Fault::DivisionByZero) throw Error("ZeroDivisionError");
}

}  // namespace fusile::cpu
