#include "backend/gpu/schedules/horizontal/horizontal.h"

#include <algorithm>
#include <bit>

#include "backend/gpu/schedules/choose.h"
#include "backend/gpu/schedules/horizontal/interleaved_columns.h"
#include "backend/gpu/schedules/pointwise.h"
#include "backend/gpu/schedules/reduction/choose.h"
#include "backend/gpu/schedules/transpose/transpose.h"
#include "kernel/code/emitter.h"
#include "kernel/patterns/accesses.h"
#include "kernel/patterns/axis_order.h"
#include "runtime/gpu/table.h"
#include "support/error.h"
#include "support/text.h"

namespace fusile::gpu {
namespace {

/// What a thread should be waiting for. It is more than in a plain kernel, since looking up the member takes time too.
constexpr int kBundleBytesInFlight = 64;

/// Enough steps to keep memory busy. Heavy arithmetic does that with fewer, and would take NVRTC long with more.
int unroll_of(const Body& body, int lanes, int64_t most) {
  constexpr double kMaxWorkPerThread = 512;
  const double work = lanes * total_work(body) / std::max(1.0, point_count(body, ~AxisSet{0}));
  int steps = steps_in_flight(body, lanes, kBundleBytesInFlight, static_cast<int>(most));
  while (steps > 1 && steps * work > kMaxWorkPerThread) steps /= 2;
  return steps;
}

/// The family as a transpose, if its tiles fit the shared memory that is left. Families do not share theirs.
std::optional<Launch> lower_tiled(const Bundle::Family& family, const Horizontal& how, const GpuInfo& gpu,
                                  int64_t& shared_bytes) {
  const Offer offer = offer_transpose(family.body, family.assumptions, gpu);
  if (!std::holds_alternative<Schedule>(offer) || how.threads < kTiledThreads) return {};
  auto tiled = decode<Transpose>(std::get<Schedule>(offer));
  tiled.threads = how.threads;
  Launch launch = lower(family.body, family.assumptions, tiled).launches[0];
  int64_t needed = 0;
  for (const Code::Buffer& buffer : launch.code.buffers) {
    if (buffer.space == Code::Buffer::Space::Shared)
      needed += buffer.elements * byte_size(buffer.dtype) + kWidestAccess;
  }
  if (needed > shared_bytes) return {};
  shared_bytes -= needed;
  return launch;
}

/// A body that its variant's sizes leave empty has no launch of its own, but the dispatcher needs a function.
Launch function_of(Lowered lowered, const Bundle::Family& family, int threads, int cluster = 1) {
  if (!lowered.launches.empty()) return std::move(lowered.launches[0]);
  return {"", signature_of(family.body, family.assumptions), 0, threads, cluster};
}

Launch lower_untiled(const Bundle::Family& family, const Horizontal& how) {
  const auto& [body, members, assumptions] = family;
  const int lanes = widest_lanes(body, assumptions, memory_order(body), how.lanes);
  const Pointwise own = made_legal({how.threads, lanes, unroll_of(body, lanes, how.unroll)}, body);
  return function_of(lower(body, assumptions, own), family, how.threads);
}

/// A member takes up `units` of the table's, or else its blocks.
void add_family(Lowered& lowered, Launch function, const std::optional<Expr>& units = {}) {
  function.name = text("family", lowered.launches.size());
  lowered.dispatch->units.push_back(units.value_or(function.blocks));
  lowered.launches.push_back(std::move(function));
}

void add_interleaved(Lowered& lowered, const Bundle::Family& family, const Horizontal& how) {
  const auto& [body, members, assumptions] = family;
  const OutputOrder order = order_by_output(body);
  int lanes = widest_lanes(body, assumptions, order.columns, how.lanes);
  while (!exact_div(order.row_length, lanes)) lanes /= 2;
  const int unroll = unroll_of(body, lanes, how.unroll);
  add_family(lowered, lower(body, assumptions, InterleavedColumns{lanes, unroll, std::max(1, how.band / unroll)}),
             floor_div(order.row_length, lanes));
}

}  // namespace

int table_words_for(const Bundle& bundle, const GpuInfo& gpu) {
  size_t members = 0;
  size_t arguments = 0;
  for (const Bundle::Family& family : bundle.families) {
    members += family.members;
    arguments += family.members * (family.body.buffers.size() + family.body.sizes.size());
  }
  return static_cast<int>(std::min(Table::words_for(members, arguments), gpu.parameter_bytes / sizeof(int64_t)));
}

Offer choose_horizontal(const Bundle& bundle, const GpuInfo& gpu) {
  const auto points = static_cast<int64_t>(hinted_points(bundle));
  int64_t tiled_points = 0;
  for (const auto& [body, members, assumptions] : bundle.families) {
    const Assumptions unaligned{std::vector(body.buffers.size(), 1)};
    if (std::holds_alternative<Schedule>(offer_transpose(body, unaligned, gpu)))
      tiled_points += members * body.points().hint();
  }
  // Threads take more steps only once they queue for the device.
  const auto steps = static_cast<int64_t>(std::bit_ceil<uint64_t>(points / gpu.resident_threads() / 16 + 1));
  // Only members that have blocks of their own can be tiled.
  const bool has_tiles = tiled_points > points / 8;
  const bool interleaved = bundle.interleaved && !has_tiles;
  const auto unroll = static_cast<int>(std::min<int64_t>(steps, interleaved ? 16 : 4));
  return encode(Horizontal{.interleaved = interleaved,
                           .threads = interleaved || has_tiles ? kTiledThreads : kBlockThreads,
                           .lanes = 8,
                           .unroll = unroll,
                           .band = unroll,
                           .table_words = table_words_for(bundle, gpu)});
}

Offer choose_horizontal_rows(const Bundle& bundle, const GpuInfo& gpu) {
  Reduction how = choose_reduction(bundle.body(), bundle.assumptions(), gpu);
  how.split = 1;
  return encode(HorizontalRows{how, table_words_for(bundle, gpu)});
}

Lowered lower_horizontal(const Bundle& bundle, const Schedule& schedule, const GpuInfo& gpu) {
  const auto how = decode<Horizontal>(schedule);
  Lowered lowered{.dispatch = {{how.threads, how.table_words, how.interleaved}}};
  int64_t shared_bytes = kMaxSharedBytes;
  for (const Bundle::Family& family : bundle.families) {
    if (how.interleaved) {
      add_interleaved(lowered, family, how);
    } else {
      const std::optional<Launch> tiled = lower_tiled(family, how, gpu, shared_bytes);
      add_family(lowered, tiled ? *tiled : lower_untiled(family, how));
    }
  }
  return lowered;
}

Lowered lower_horizontal_rows(const Bundle& bundle, const Schedule& schedule, const GpuInfo& gpu) {
  const auto [member, table_words] = decode<HorizontalRows>(schedule);
  Lowered lowered{.dispatch = {{member.team * member.teams, table_words, false}}};
  for (const Bundle::Family& family : bundle.families) {
    // The schedule is the first family's, and the sizes of another may have fewer divisors or no bound.
    Reduction how = member;
    if (!is_legal(family.body, how, gpu)) std::tie(how.lanes, how.peel, how.stash) = std::tuple(1, false, false);
    add_family(lowered,
               function_of(lower(family.body, family.assumptions, how), family, how.team * how.teams, how.cluster));
  }
  return lowered;
}

}  // namespace fusile::gpu
