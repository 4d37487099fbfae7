#include "backend/cpu/target.h"

#include <algorithm>

#include "backend/cpu/executable.h"
#include "backend/cpu/schedules/choose.h"
#include "backend/cpu/schedules/horizontal.h"
#include "backend/cpu/schedules/matmul/matmul.h"
#include "backend/cpu/schedules/neighbours.h"
#include "backend/cpu/schedules/transpose/transpose.h"
#include "kernel/patterns/column_totals.h"
#include "support/text.h"

namespace fusile::cpu {
namespace {

class CpuKernel final : public Kernel {
 public:
  CpuKernel(const Lowered& lowered, int64_t grain, const CpuInfo& processor)
      : executable_(lowered.launches, processor), scratch_(lowered.scratch), grain_(grain) {}

  void run(std::span<void* const> buffers, std::span<const int64_t> sizes, Launcher& launcher) const override {
    std::vector<void*> with_scratch;
    if (!scratch_.empty()) {
      with_scratch.assign(buffers.begin(), buffers.end());
      for (const auto& [dtype, elements] : scratch_) {
        with_scratch.push_back(launcher.scratch({}, evaluate(elements, sizes) * byte_size(dtype)));
      }
      buffers = with_scratch;
    }
    for (const Executable::Function& function : executable_.functions()) {
      const int64_t tasks = evaluate(function.tasks, sizes);
      const auto work = [&](Share& share) {
        return share.run(function.entry, buffers.data(), sizes.data(), first_task_of(share.begin, share.shares, tasks),
                         first_task_of(share.end, share.shares, tasks));
      };
      share_out(std::min(tasks, evaluate(function.points, sizes) / grain_), executable_.workspace_bytes(), launcher,
                work);
    }
  }

  const std::string& source() const override { return executable_.source(); }

 private:
  Executable executable_;
  std::vector<Lowered::Scratch> scratch_;
  int64_t grain_;
};

Lowered lower(const Body& body, const Assumptions& assumptions, const Schedule& schedule) {
  if (schedule.kind == Tiles::kKind) return lower_transpose(body, assumptions, schedule);
  if (schedule.kind == Matmul::kKind) return lower_matmul(body, assumptions, Matmul::from(schedule));
  const Knobs knobs = to_knobs(schedule, body);
  return (body.has_reduction() ? lower_reduction
          : body.is_ordered()  ? lower_ordered
                               : lower_pointwise)(body, assumptions, knobs);
}

class CpuTarget final : public Target {
 public:
  explicit CpuTarget(CpuInfo processor)
      : processor_(std::move(processor)),
        hardware_(text(processor_.name, " CPU with ", processor_.lanes(), " lanes")) {}

  TargetInfo info() const override {
    // Fitted to two Zen 3 cores by benchmarks/calibrate.py, but for the launch, which is the cost of waking a thread.
    return {.launch_seconds = 1e-6,
            .bytes_per_second = 45e9,
            .additions_per_second = 7.5e9 * processor_.lanes(),
            .wide_alignment = 64,
            .narrows_indices = false,
            .uncoalesced_penalty = 20,
            .hardware = hardware_,
            // Only AMD's processors have SSE4a, and the library that PyTorch multiplies with is slow on those.
            .outruns_blas = processor_.has("sse4a") && processor_.has("avx2") && processor_.has("fma")};
  }

  Schedule choose(const Body& body, const Assumptions& /*assumptions*/) const override {
    const int lanes = processor_.lanes();
    const std::optional<Gemm> gemm = find_gemm(body);
    if (gemm && gemm->reuses_both()) return choose_matmul(body, *gemm, lanes).schedule();
    return tiled_or(to_schedule(choose_knobs(body, lanes), body), body,
                    [&](const Transposition& transposition) { return choose_transpose(body, transposition, lanes); });
  }

  std::vector<Schedule> alternatives(const Body& body, const Assumptions& /*assumptions*/) const override {
    const std::optional<Gemm> gemm = find_gemm(body);
    std::vector<Schedule> schedules =
        gemm && gemm->reuses_both() ? alternative_matmuls() : alternative_transposes(body);
    for (const Knobs& knobs : spread_of_knobs(body)) schedules.push_back(to_schedule(knobs, body));
    return schedules;
  }

  std::vector<Schedule> neighbours(const Body& body, const Assumptions& /*assumptions*/,
                                   const Schedule& schedule) const override {
    return neighbours_of(body, schedule, processor_.lanes());
  }

  std::unique_ptr<Kernel> compile(const Body& body, const Assumptions& assumptions,
                                  const Schedule& schedule) const override {
    const Lowered lowered = lower(body, assumptions_for_parts(body, assumptions, info()), schedule);
    auto kernel = std::make_unique<CpuKernel>(lowered, schedule.knobs.at("grain"), processor_);
    if (!body.totals_columns()) return kernel;
    return with_column_totals(std::move(kernel), body, assumptions, schedule.knobs.at("parts"), *this);
  }

  std::vector<Schedule> bundle_schedules(const Bundle& bundle) const override {
    return cpu::bundle_schedules(bundle, processor_.lanes());
  }

  std::unique_ptr<Kernel> compile_bundle(const Bundle& bundle, std::span<const Assumptions> assumptions,
                                         const Schedule& schedule) const override {
    return cpu::compile_bundle(bundle, assumptions, schedule, processor_);
  }

 private:
  CpuInfo processor_;
  std::string hardware_;
};

}  // namespace

std::shared_ptr<const Target> make_target(CpuInfo processor) {
  return std::make_shared<CpuTarget>(std::move(processor));
}

}  // namespace fusile::cpu
