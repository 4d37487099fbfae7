#include "backend/cpu/target.h"

#include "backend/cpu/llvm/object_code.h"
#include "backend/cpu/llvm/printer.h"
#include "backend/cpu/schedules/kinds.h"
#include "kernel/patterns/column_totals.h"
#include "support/text.h"

namespace fusile::cpu {
namespace {

class CpuTarget final : public Target {
 public:
  explicit CpuTarget(CpuInfo processor) : Target(describe(processor)), processor_(std::move(processor)) {}

  Schedule choose(const Bundle& kernel) const override { return kKinds.choose(kernel, processor_); }

  std::vector<Schedule> neighbours(const Bundle& kernel, const Schedule& schedule) const override {
    return kKinds.neighbours(kernel, schedule, processor_);
  }

  KernelImage compile(const Bundle& kernel, const Schedule& schedule) const override {
    if (!kernel.body().totals_columns()) return compile_launches(kernel, schedule);
    return with_column_totals(compile_launches(writing_parts(kernel), schedule), kernel, schedule.knobs.at("parts"),
                              *this);
  }

  std::unique_ptr<Kernel> load(KernelImage image) const override { return cpu::load(std::move(image)); }

 private:
  KernelImage compile_launches(const Bundle& kernel, const Schedule& schedule) const {
    const Lowered lowered = kKinds.lower(kernel, schedule, processor_);
    KernelImage image{.device = kHost, .schedule = schedule};
    IrWriter ir;
    for (size_t number = 0; number < lowered.launches.size(); ++number) {
      const auto& [code, tasks, points] = lowered.launches[number];
      const auto& [body, members, assumptions] = kernel.families[kernel.is_single() ? 0 : number];
      if (number == 0 || kernel.is_single())
        image.launches.push_back({.grain = schedule.knobs.at("grain"), .band = lowered.band});
      KernelImage::Launch& launch = image.launches.back();
      launch.families.push_back(
          {text("launch", number), members, static_cast<int>(body.buffers.size()), code.size_count, tasks, points});
      launch.local_bytes = std::max(launch.local_bytes, workspace_bytes(code));
      print(code, launch.families.back().function, processor_, ir);
    }
    for (const auto& [dtype, elements] : lowered.scratch) image.scratch_bytes.push_back(elements * byte_size(dtype));
    image.source = std::move(ir).finish();
    image.modules = {compile_object(image.source, processor_)};
    return image;
  }

  CpuInfo processor_;
};

}  // namespace

std::shared_ptr<const Target> make_target(CpuInfo processor) {
  return std::make_shared<CpuTarget>(std::move(processor));
}

}  // namespace fusile::cpu
