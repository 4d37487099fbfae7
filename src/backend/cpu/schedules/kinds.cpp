#include "backend/cpu/schedules/kinds.h"

#include "backend/cpu/schedules/choose.h"
#include "backend/cpu/schedules/horizontal.h"
#include "backend/cpu/schedules/matmul/matmul.h"
#include "backend/cpu/schedules/neighbours.h"
#include "backend/cpu/schedules/transpose/transpose.h"

namespace fusile::cpu {
namespace {

bool is_bundle(const Bundle& kernel) { return !kernel.is_single(); }
bool reduces(const Bundle& kernel) { return kernel.body().has_reduction(); }
bool scatters(const Bundle& kernel) { return kernel.body().scatters(); }
bool scans(const Bundle& kernel) { return kernel.body().scan() != kNoTerm; }
bool is_pointwise(const Bundle& kernel) { return kernel.body().is_pointwise(); }

// The last four kinds share their knobs.
Offer choose_plain(const Bundle& kernel, const CpuInfo& cpu) {
  return to_schedule(choose_knobs(kernel.body(), cpu.lanes()), kernel.body());
}

template <Lowered (*lower)(const Body&, const Assumptions&, const Knobs&)>
Lowered plain(const Bundle& kernel, const Schedule& schedule, const CpuInfo& /*cpu*/) {
  return lower(kernel.body(), kernel.assumptions(), to_knobs(schedule, kernel.body()));
}

// clang-format off
constexpr auto kRows = std::to_array<ScheduleKinds<CpuInfo, Lowered>::Row>({
    {Horizontal::kind, is_bundle,    choose_horizontal, vary_horizontal, lower_horizontal},
    {Matmul::kind,     is_matmul,    choose_matmul,     vary_matmul,     lower_matmul},
    {Transpose::kind,  transposes,   choose_transpose,  vary_transpose,  lower_transpose},
    {"reduction",      reduces,      choose_plain,      vary_reduction,  plain<lower_reduction>},
    {"scatter",        scatters,     choose_plain,      vary_grain,      plain<lower_ordered>},
    {"scan",           scans,        choose_plain,      vary_grain,      plain<lower_ordered>},
    {"pointwise",      is_pointwise, choose_plain,      vary_pointwise,  plain<lower_pointwise>},
});
// clang-format on

}  // namespace

const ScheduleKinds<CpuInfo, Lowered> kKinds{kRows};

}  // namespace fusile::cpu
