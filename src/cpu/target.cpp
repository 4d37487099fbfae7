#include "cpu/target.h"

#include <algorithm>
#include <atomic>

#include "cpu/heuristics.h"
#include "cpu/jit.h"
#include "cpu/lowering.h"
#include "cpu/printer.h"
#include "cpu/transpose.h"
#include "support/error.h"

namespace fusile::cpu {
namespace {

std::string launch_name(size_t number) { return text("launch", number); }

std::string print_module(const Lowered& lowered, const Processor& processor) {
  IrWriter ir;
  for (size_t i = 0; i < lowered.launches.size(); ++i) print(lowered.launches[i].code, launch_name(i), processor, ir);
  return std::move(ir).finish();
}

void raise(Fault fault) {
  if (fault == Fault::IndexOutOfRange) throw IndexError("index out of range");
  if (fault == Fault::DivisionByZero) throw Error("ZeroDivisionError");
}

class CpuKernel final : public Kernel {
 public:
  CpuKernel(const Lowered& lowered, int64_t grain, const Processor& processor)
      : source_(print_module(lowered, processor)), code_(source_, processor), scratch_(lowered.scratch), grain_(grain) {
    for (const Launch& launch : lowered.launches) {
      const auto entry = reinterpret_cast<EntryPoint>(code_.function(launch_name(launches_.size())));
      launches_.push_back({entry, launch.tasks, launch.points});
    }
  }

  void run(std::span<void* const> buffers, std::span<const int64_t> sizes, Launcher& launcher) const override {
    std::vector<void*> with_scratch;
    if (!scratch_.empty()) {
      with_scratch.assign(buffers.begin(), buffers.end());
      for (const auto& [dtype, elements] : scratch_) {
        with_scratch.push_back(launcher.scratch({}, evaluate(elements, sizes) * byte_size(dtype)));
      }
      buffers = with_scratch;
    }
    for (const CompiledLaunch& launch : launches_) raise(run_launch(launch, buffers.data(), sizes, launcher));
  }

  const std::string& source() const override { return source_; }

 private:
  struct CompiledLaunch {
    EntryPoint entry;
    Expr tasks;
    Expr points;
  };

  Fault run_launch(const CompiledLaunch& launch, void* const* buffers, std::span<const int64_t> sizes,
                   Launcher& launcher) const {
    const int64_t tasks = evaluate(launch.tasks, sizes);
    int64_t shares = std::min(tasks, evaluate(launch.points, sizes) / grain_);
    if (shares > 1) shares = std::min<int64_t>(shares, launcher.thread_count());
    if (shares <= 1) return static_cast<Fault>(launch.entry(buffers, sizes.data(), 0, tasks));

    std::atomic<Fault> any_fault = Fault::None;
    const auto work = [&](int64_t begin, int64_t end) {
      const int32_t fault = launch.entry(buffers, sizes.data(), tasks * begin / shares, tasks * end / shares);
      if (fault != 0) any_fault = static_cast<Fault>(fault);
    };
    launcher.parallel_for(shares, std::ref(work));
    return any_fault;
  }

  std::string source_;
  MachineCode code_;
  std::vector<Lowered::Scratch> scratch_;
  std::vector<CompiledLaunch> launches_;
  int64_t grain_;
};

Lowered lower(const Body& body, const Facts& facts, const Schedule& schedule) {
  if (schedule.kind == Tiles::kKind) return lower_transpose(body, facts, schedule);
  const Knobs knobs = to_knobs(schedule, body);
  return (body.has_reduction() ? lower_reduction : body.is_ordered() ? lower_ordered : lower_pointwise)(body, facts, knobs);
}

class CpuTarget final : public Target {
 public:
  explicit CpuTarget(Processor processor) : processor_(std::move(processor)) {}

  Machine machine() const override {
    return {.launch_seconds = 1e-6,
            .bytes_per_second = kBytesPerSecond,
            .additions_per_second = kInstructionsPerSecond * processor_.lanes(),
            .wide_alignment = 64,
            .narrows_indices = false};
  }

  Schedule choose(const Body& body, const Facts& /*facts*/) const override {
    const int lanes = processor_.lanes();
    return tiled_or(to_schedule(choose_knobs(body, lanes), body), body,
                    [&](const Transposition& transposition) { return choose_transpose(body, transposition, lanes); });
  }

  std::vector<Schedule> alternatives(const Body& body, const Facts& /*facts*/) const override {
    std::vector<Schedule> schedules = alternative_transposes(body);
    for (const Knobs& knobs : spread_of_knobs(body)) schedules.push_back(to_schedule(knobs, body));
    return schedules;
  }

  std::unique_ptr<Kernel> compile(const Body& body, const Facts& facts, const Schedule& schedule) const override {
    const Lowered lowered = lower(body, facts, schedule);
    return std::make_unique<CpuKernel>(lowered, schedule.knobs.at("grain"), processor_);
  }

 private:
  Processor processor_;
};

}  // namespace

std::shared_ptr<const Target> make_target(Processor processor) {
  return std::make_shared<CpuTarget>(std::move(processor));
}

}  // namespace fusile::cpu
