// The table of the kinds of schedule, at the end, and what the tuner tries for each.

#include "backend/cpu/schedules/kinds.h"

#include "backend/cpu/schedules/attention/attention.h"
#include "backend/cpu/schedules/choose.h"
#include "backend/cpu/schedules/gemv/gemv.h"
#include "backend/cpu/schedules/horizontal.h"
#include "backend/cpu/schedules/matmul/matmul.h"
#include "backend/cpu/schedules/stencil.h"
#include "backend/cpu/schedules/transpose/transpose.h"
#include "kernel/patterns/axis_order.h"
#include "kernel/patterns/online_softmax.h"
#include "kernel/patterns/stages.h"
#include "kernel/schedule/tiles.h"

namespace fusile::cpu {
namespace {

/// Below this, a kernel's data stays in a core's own caches.
constexpr double kCachedPoints = 1 << 15;
/// Below this, the next kernel would find the output in a cache, which a kernel that is timed alone does not show.
/// Above it, timed repeats find more of their data in the last-level cache than a program will, and so favour doing
/// without streaming and prefetching. Those are only ever turned on there.
constexpr double kUncachedPoints = 1 << 21;

bool has_online_sum(const Body& body, const Stages& stages) {
  for (size_t i = 1; i < stages.passes.size(); ++i) {
    if (find_online_sum(body, stages.passes[i - 1], stages.passes[i])) return true;
  }
  return false;
}

/// Either all threads or one.
void vary_grain(const Bundle& kernel, const Schedule& schedule, const CpuInfo& /*cpu*/, Neighbours& neighbours) {
  const double points = hinted_points(kernel);
  const bool is_threaded = points >= 2 * static_cast<double>(schedule.knobs.at("grain"));
  if (points < 8 * kCachedPoints) neighbours.set("grain", is_threaded ? static_cast<int64_t>(points) + 1 : 1);
}

/// Vectors wider than a register interleave their instructions, which hides the latency of long chains.
void vary_lines(const Bundle& kernel, const Schedule& schedule, const CpuInfo& cpu, Neighbours& neighbours) {
  const Knobs knobs = to_knobs(schedule, kernel.body());
  const double points = hinted_points(kernel);
  vary_grain(kernel, schedule, cpu, neighbours);
  if (points >= kUncachedPoints) neighbours.set("stream", 1);
  neighbours.scale("lanes", 2, 4, 2 * cpu.lanes());
  if (points >= kCachedPoints && knobs.across == 0)
    neighbours.set("prefetch", knobs.prefetch == 0 || points >= kUncachedPoints ? 1024 : 0);
}

void vary_reduction(const Bundle& kernel, const Schedule& schedule, const CpuInfo& cpu, Neighbours& neighbours) {
  vary_lines(kernel, schedule, cpu, neighbours);
  const Body& body = kernel.body();
  const Knobs knobs = to_knobs(schedule, body);
  const AxisOrder order = order_axes(body);
  const Stages stages = split_into_stages(body);
  if (body.totals_columns()) {
    neighbours.scale("parts", 4, 2, std::max<int64_t>(order.row_count.hint() / 4, 2));
  } else {
    if (!order.kept.empty()) neighbours.add(to_schedule(reduction_knobs(body, cpu.lanes(), knobs.across == 0), body));
    if (order.row_length.hint() >= 256 && order.row_count.hint() < kCachedPoints) neighbours.scale("split", 8, 1, 64);
  }
  if (knobs.across != 0) {
    neighbours.scale("rows", 2, 2, 64);
    neighbours.scale("columns", 4, 256, 4096);
    if (point_count(body, ~AxisSet{0}) >= kUncachedPoints) neighbours.set("prefetch_below", 1);
    return;
  }
  neighbours.scale("unroll", 2, 1, 8);
  if (knobs.split > 1 || stages.passes.size() < 2) return;
  if (has_online_sum(body, stages)) neighbours.toggle("online");
  if (knobs.keep_bytes > 0) neighbours.set("keep_bytes", 0);
  for (int64_t pass = 0; pass <= std::ssize(stages.passes); ++pass) neighbours.set("prefetch_pass", pass);
}

void vary_horizontal(const Bundle& kernel, const Schedule& schedule, const CpuInfo& cpu, Neighbours& neighbours) {
  vary_grain(kernel, schedule, cpu, neighbours);
  neighbours.scale("lanes", 2, 4, cpu.lanes());
  if (hinted_points(kernel) >= kUncachedPoints && kernel.body().is_pointwise()) neighbours.set("stream", 1);
  if (decode<Horizontal>(schedule).band == 0) return;
  neighbours.set("band", 0);
  neighbours.scale("band", 4, 1 << 10, 1 << 17);
}

void vary_gemv(const Bundle& /*kernel*/, const Schedule& /*schedule*/, const CpuInfo& /*cpu*/, Neighbours& neighbours) {
  for (const int bytes : {0, 512, 2048}) neighbours.set("prefetch", bytes);
  neighbours.scale("width", 2, 1, 8);
  neighbours.scale("height", 2, 1, 8);
  neighbours.scale("features", 2, 16, 4096);
  neighbours.scale("chunk", 4, 256, 1 << 16);
}

void vary_matmul(const Bundle& kernel, const Schedule& schedule, const CpuInfo& cpu, Neighbours& neighbours) {
  vary_grain(kernel, schedule, cpu, neighbours);
  const Gemm gemm = find_gemm(kernel.body()).value();
  const auto how = decode<Matmul>(schedule);
  neighbours.add(encode(matmul_with(gemm, cpu, how.atom, how.packed == 0 ? 1 : 0)));
  for (int64_t atom = 0; atom < std::ssize(kAtoms); ++atom) {
    if (atom != how.atom && cpu.has(kAtoms[atom].feature) && suits(kAtoms[atom], gemm))
      neighbours.add(encode(matmul_with(gemm, cpu, atom, static_cast<int>(how.packed))));
  }
  for (const int64_t packer : {Matmul::kPackedByTask, Matmul::kPackedOnce}) neighbours.set("shared", packer);
  neighbours.toggle("prefetch");
  neighbours.scale("rows", 2, 24, 288);
  neighbours.scale("columns", 2, 32, 256);
  neighbours.scale("depth", 2, 64, 768);
}

void vary_attention(const Bundle& kernel, const Schedule& schedule, const CpuInfo& cpu, Neighbours& neighbours) {
  vary_grain(kernel, schedule, cpu, neighbours);
  neighbours.scale("queries", 2, 16, 576);
  neighbours.scale("keys", 2, 64, 512);
  if (decode<FlashAttention>(schedule).parts > 1) neighbours.scale("parts", 2, 1, 2 * cpu.cores);
  if (decode<FlashAttention>(schedule).value_atom == 0) neighbours.toggle("packs_values");
}

void vary_stencil(const Bundle& kernel, const Schedule& schedule, const CpuInfo& cpu, Neighbours& neighbours) {
  vary_grain(kernel, schedule, cpu, neighbours);
  neighbours.scale("height", 2, 2, 16);
}

void vary_transpose(const Bundle& kernel, const Schedule& schedule, const CpuInfo& cpu, Neighbours& neighbours) {
  const bool is_uncached = hinted_points(kernel) >= kUncachedPoints;
  vary_grain(kernel, schedule, cpu, neighbours);
  if (is_uncached) neighbours.set("stream", 1);
  neighbours.add(to_schedule(choose_knobs(kernel.body(), cpu.lanes()), kernel.body()));
  if (!is_uncached) neighbours.toggle("prefetch");
  vary_tiles(kernel.body(), decode<Transpose>(schedule).tile, kTileBytes, neighbours);
}

void vary_pointwise(const Bundle& kernel, const Schedule& schedule, const CpuInfo& cpu, Neighbours& neighbours) {
  vary_lines(kernel, schedule, cpu, neighbours);
  neighbours.scale("unroll", 4, 1, 4);
  Knobs flatter = to_knobs(schedule, kernel.body());
  ++flatter.inner_axes;
  flatter.lanes = cpu.lanes();
  if (flatter.inner_axes <= std::ssize(kernel.body().axes)) neighbours.add(encode(flatter));
}

/// Only `matmul` takes a product's totals, and only `attention` a nested sum.
bool is_reduction(const Bundle& kernel) {
  const Body& body = kernel.body();
  return reduces(kernel) && !is_attention(kernel) &&
         (!has_dot(body) || std::ranges::none_of(body.stores, &Body::Store::totals_columns));
}
bool scatters(const Bundle& kernel) { return kernel.body().scatters(); }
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
    {FlashAttention::kind, is_attention, choose_attention,  vary_attention,  lower_attention},
    {GemvKnobs::kind,      is_gemv,      choose_gemv,       vary_gemv,       lower_gemv},
    {Horizontal::kind,     is_bundle,    choose_horizontal, vary_horizontal, lower_horizontal},
    {Matmul::kind,         is_matmul,    choose_matmul,     vary_matmul,     lower_matmul},
    {Stencil::kind,        is_stencil,   choose_stencil,    vary_stencil,    lower_stencil},
    {Transpose::kind,      transposes,   choose_transpose,  vary_transpose,  lower_transpose},
    {"reduction",          is_reduction, choose_plain,      vary_reduction,  plain<lower_reduction>},
    {"scatter",            scatters,     choose_plain,      vary_grain,      plain<lower_ordered>},
    {"scan",               scans,        choose_plain,      vary_grain,      plain<lower_ordered>},
    {"pointwise",          is_pointwise, choose_plain,      vary_pointwise,  plain<lower_pointwise>},
});
// clang-format on

}  // namespace

const ScheduleKinds<CpuInfo, Lowered> kKinds{kRows};

}  // namespace fusile::cpu
