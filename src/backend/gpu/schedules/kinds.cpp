// The table of the kinds of schedule, at the end, and what the tuner tries for each.

#include "backend/gpu/schedules/kinds.h"

#include "backend/gpu/schedules/attention/attention.h"
#include "backend/gpu/schedules/choose.h"
#include "backend/gpu/schedules/gemv/gemv.h"
#include "backend/gpu/schedules/horizontal/horizontal.h"
#include "backend/gpu/schedules/matmul/matmul.h"
#include "backend/gpu/schedules/reduction/choose.h"
#include "backend/gpu/schedules/stencil/stencil.h"
#include "backend/gpu/schedules/transpose/transpose.h"
#include "kernel/patterns/axis_order.h"
#include "kernel/schedule/tiles.h"

namespace fusile::gpu {
namespace {

constexpr int kMaxTunedUnroll = 16;

void vary_teams(const Body& body, const Reduction& how, Neighbours& neighbours) {
  const AxisOrder order = order_axes(body);
  const int64_t steps = order.row_length.hint() / (how.across ? 1 : how.lanes);
  const int threads = how.team * how.teams;
  // A team of another size covers as much of the row at once.
  const auto resize_team = [&](int team, int unroll) {
    Reduction other = how;
    other.team = team;
    other.teams = std::max(1, threads / team);
    other.unroll = std::min(unroll, kMaxTunedUnroll);
    if (order.kept.empty()) other.teams = 1;
    neighbours.add(encode(other));
  };
  if (how.team < kMaxBlockThreads && how.team < steps) resize_team(2 * how.team, (how.unroll + 1) / 2);
  if (how.team > 1) resize_team(how.team / 2, 2 * how.unroll);
  if (!order.kept.empty()) neighbours.scale("teams", 2, 1, kMaxBlockThreads / how.team);
  if (order.reduced.empty()) return;
  neighbours.scale("unroll", 2, 1, std::clamp<int64_t>(divide_up(steps, how.team), 1, kMaxTunedUnroll));
  if (body.totals_columns()) return neighbours.scale("blocks", 2, 1, std::max<int64_t>(order.row_count.hint(), 1));
  neighbours.scale("split", 4, 1, std::clamp<int64_t>(steps / how.team / how.unroll, 1, 512));
}

std::vector<Reduction> reductions_near(const Bundle& kernel, const Reduction& how, const GpuInfo& gpu) {
  const Body& body = kernel.body();
  Neighbours near(encode(how));
  for (const Reduction& other : ways_to_align(body, kernel.assumptions(), gpu)) {
    if (other.peel != how.peel) near.add(encode(other));
  }
  for (const Reduction& other : ways_to_hold(body, how, gpu)) near.add(encode(other));
  vary_teams(body, how, near);
  std::vector<Reduction> legal;
  for (const Schedule& other : std::move(near).finish()) {
    if (is_legal(body, decode<Reduction>(other), gpu)) legal.push_back(decode<Reduction>(other));
  }
  return legal;
}

void vary_horizontal(const Bundle& kernel, const Schedule& schedule, const GpuInfo& /*gpu*/, Neighbours& neighbours) {
  const auto how = decode<Horizontal>(schedule);
  neighbours.scale("unroll", 2, 1, how.interleaved ? kMaxTunedUnroll : 8);
  neighbours.scale("threads", 2, 64, 512);
  neighbours.scale("lanes", 2, 2, how.lanes);
  if (kernel.interleaved) neighbours.toggle("interleaved");
  if (how.interleaved) neighbours.scale("band", 2, 1, 64);
}

void vary_horizontal_rows(const Bundle& kernel, const Schedule& schedule, const GpuInfo& gpu, Neighbours& neighbours) {
  const auto how = decode<HorizontalRows>(schedule);
  for (const Reduction& other : reductions_near(kernel, how.member, gpu)) {
    if (other.split == 1) neighbours.add(encode(HorizontalRows{other, how.table_words}));
  }
}

void vary_gemv(const Bundle& /*kernel*/, const Schedule& schedule, const GpuInfo& /*gpu*/, Neighbours& neighbours) {
  const auto how = decode<GemvKnobs>(schedule);
  neighbours.scale("unroll", 2, 1, 8);
  neighbours.scale("split", 2, 1, kMaxBlockThreads / kWarpThreads / how.teams);
  neighbours.scale("teams", 2, 1, kMaxBlockThreads / kWarpThreads / how.split);
  neighbours.scale("resident", 2, 1, 4);
  GemvKnobs other = how;
  other.staged = !how.staged;
  neighbours.add(encode(other));
  neighbours.scale("tiles", 2, 1, 4);
  neighbours.scale("lanes", 2, 2, kWidestAccess);
}

void vary_scan(const Bundle& /*kernel*/, const Schedule& /*schedule*/, const GpuInfo& /*gpu*/, Neighbours& neighbours) {
  neighbours.scale("unroll", 2, 1, 8);
}

void vary_reduction(const Bundle& kernel, const Schedule& schedule, const GpuInfo& gpu, Neighbours& neighbours) {
  for (const Reduction& other : reductions_near(kernel, decode<Reduction>(schedule), gpu))
    neighbours.add(encode(other));
}

void vary_transpose(const Bundle& kernel, const Schedule& schedule, const GpuInfo& gpu, Neighbours& neighbours) {
  neighbours.add(encode(choose_untiled(kernel.body(), kernel.assumptions(), gpu)));
  neighbours.scale("threads", 2, 64, kMaxBlockThreads);
  vary_tiles(kernel.body(), decode<Transpose>(schedule).tile, kMaxTileBytes, neighbours);
}

void vary_pointwise(const Bundle& kernel, const Schedule& schedule, const GpuInfo& /*gpu*/, Neighbours& neighbours) {
  neighbours.scale("unroll", 2, 1, 8);
  neighbours.scale("threads", 2, 64, 512);
  auto how = decode<Pointwise>(schedule);
  how.unroll = kMaxUnroll;
  if (how.column_axes > 0) {
    neighbours.set("column_axes", 0);
  } else if (const Pointwise other = by_columns(kernel.body(), how); other.column_axes > 0) {
    neighbours.add(encode(other));
  }
  // Fewer lanes are always legal, and more may not be.
  neighbours.scale("lanes", 2, 1, how.lanes);
}

bool bundles_rows(const Bundle& kernel) { return is_bundle(kernel) && reduces(kernel); }
bool is_reduction(const Bundle& kernel) { return reduces(kernel) && !is_attention(kernel); }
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
    {FlashAttention::kind, is_attention, choose_attention,          vary_attention,       lower_attention},
    {GemvKnobs::kind,      is_gemv,      choose_gemv,               vary_gemv,            lower_gemv},
    {TiledMatmul::kind,    is_matmul,    choose_matmul,             vary_matmul,          lower_matmul},
    {HorizontalRows::kind, bundles_rows, choose_horizontal_rows,    vary_horizontal_rows, lower_horizontal_rows},
    {Horizontal::kind,     is_bundle,    choose_horizontal,         vary_horizontal,      lower_horizontal},
    {Scan::kind,           scans,        encoded<choose_scan>,      vary_scan,            decoded<Scan>},
    {Stencil::kind,        is_stencil,   choose_stencil,            vary_stencil,         lower_stencil},
    {Reduction::kind,      is_reduction, encoded<choose_reduction>, vary_reduction,       decoded<Reduction>},
    {Transpose::kind,      transposes,   choose_transpose,          vary_transpose,       decoded<Transpose>},
    {Pointwise::kind,      is_other,     encoded<choose_untiled>,   vary_pointwise,       decoded<Pointwise>},
});
// clang-format on

}  // namespace

const ScheduleKinds<GpuInfo, Lowered> kKinds{kRows};

}  // namespace fusile::gpu
