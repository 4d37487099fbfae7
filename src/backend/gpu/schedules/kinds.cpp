#include "backend/gpu/schedules/kinds.h"

#include "backend/gpu/schedules/choose.h"
#include "backend/gpu/schedules/horizontal/horizontal.h"
#include "backend/gpu/schedules/neighbours.h"
#include "backend/gpu/schedules/reduction/choose.h"
#include "backend/gpu/schedules/transpose/transpose.h"

namespace fusile::gpu {
namespace {

bool is_bundle(const Bundle& kernel) { return !kernel.is_single(); }
bool reduces(const Bundle& kernel) { return kernel.body().has_reduction(); }
bool bundles_rows(const Bundle& kernel) { return is_bundle(kernel) && reduces(kernel); }
bool scans(const Bundle& kernel) { return kernel.body().scan() != kNoTerm; }
bool is_other(const Bundle& kernel) { return !reduces(kernel) && !scans(kernel); }

template <auto choose>
Offer encoded(const Bundle& kernel, const GpuInfo& gpu) {
  return encode(choose(kernel.body(), kernel.assumptions(), gpu));
}

template <class Knobs>
Lowered decoded(const Bundle& kernel, const Schedule& schedule, const GpuInfo& /*gpu*/) {
  return lower(kernel.body(), kernel.assumptions(), decode<Knobs>(schedule));
}

// clang-format off
constexpr auto kRows = std::to_array<ScheduleKinds<GpuInfo, Lowered>::Row>({
    {HorizontalRows::kind, bundles_rows, choose_horizontal_rows,    vary_horizontal_rows, lower_horizontal_rows},
    {Horizontal::kind,     is_bundle,    choose_horizontal,         vary_horizontal,      lower_horizontal},
    {Scan::kind,           scans,        encoded<choose_scan>,      vary_scan,            decoded<Scan>},
    {Reduction::kind,      reduces,      encoded<choose_reduction>, vary_reduction,       decoded<Reduction>},
    {Transpose::kind,      transposes,   choose_transpose,          vary_transpose,       decoded<Transpose>},
    {Pointwise::kind,      is_other,     encoded<choose_untiled>,   vary_pointwise,       decoded<Pointwise>},
});
// clang-format on

}  // namespace

const ScheduleKinds<GpuInfo, Lowered> kKinds{kRows};

}  // namespace fusile::gpu
