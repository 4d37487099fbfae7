#include "backend/cpu/schedules/horizontal.h"

#include <algorithm>

#include "backend/cpu/schedules/choose.h"
#include "backend/cpu/schedules/transpose/transpose.h"
#include "runtime/cpu/kernel.h"

namespace fusile::cpu {
namespace {

/// A band should stay in the first-level cache while the members fill it, and be written nearly in order.
constexpr int64_t kBandPoints = 1 << 12;
/// Members with shorter lines need many of them to pay for a call, so their band only stays in the second-level cache.
/// So does that of members that share no cache line.
constexpr int64_t kShortLine = 16;
constexpr int64_t kLargeBandPoints = 1 << 15;
/// Neighbours share the cache lines at the ends of shorter lines too often for stores to bypass the caches.
constexpr int64_t kMinStreamedLine = 1024;
/// In shorter lines, too many of the widest vectors would be masked or straddle cache lines.
constexpr int64_t kMinWideLine = 128;
constexpr int64_t kManyRows = 256;

/// The store's offset at the start of each row.
Expr row_start(const Body& body, const OutputOrder& order) {
  return substitute(body.stores[0].offset, [&](const Expr& variable) {
    const bool is_column = variable.role() == Role::Axis && std::ranges::count(order.columns, variable.id()) > 0;
    return is_column ? std::optional<Expr>(0) : std::nullopt;
  });
}

/// Whether the member leaves gaps between its rows, as each half of a rotary embedding does for the other to fill.
bool writes_parts_of_rows(const Bundle::Family& family) {
  const Body& body = family.body;
  if (!body.is_pointwise()) return false;
  const OutputOrder order = order_by_output(body);
  return order.row_count.hint() >= kManyRows &&
         hinted_stride(body, first_store(body), order.rows.back()) > order.row_length.hint();
}

bool writes_whole_cache_lines(const Bundle::Family& family) {
  const Body& body = family.body;
  const OutputOrder order = order_by_output(body);
  const int buffer = body.stores[0].buffer;
  const int64_t elements = kCacheLineBytes / byte_size(body.buffers[buffer].dtype);
  return body.is_pointwise() && family.assumptions.alignments[buffer] >= kCacheLineBytes &&
         exact_div(row_start(body, order), elements) && exact_div(order.row_length, elements);
}

Launch lower_family(const Bundle::Family& family, const Horizontal& how, int64_t bands, const CpuInfo& cpu) {
  const auto& [body, members, assumptions] = family;
  const Offer tiled = offer_transpose(body, how.lanes);
  if (const auto* schedule = std::get_if<Schedule>(&tiled))
    return lower_transpose({{family}}, *schedule, cpu).launches[0];
  Knobs knobs = choose_knobs(body, how.lanes);
  knobs.split = 1;
  if (!body.is_pointwise()) return lower_reduction(body, assumptions, knobs).launches[0];
  const OutputOrder order = order_by_output(body);
  knobs.stream = how.stream ? 1 : 0;
  knobs.prefetch_below = bands > 1 && !how.stream ? 1 : 0;
  // The members of a band together read on through memory.
  if (bands == 1 || how.stream)
    knobs.prefetch = prefetch_distance(body, bands == 1 ? order.row_length.hint() : how.band, members);
  // No tile should reach into the next band.
  if (bands > 1) knobs.rows = std::clamp<int64_t>(order.row_count.hint() / bands, 1, knobs.rows);
  return lower_pointwise(body, assumptions, knobs).launches[0];
}

}  // namespace

Offer choose_horizontal(const Bundle& bundle, const CpuInfo& cpu) {
  const auto points_of = [](const Bundle::Family& family) { return family.body.points().hint() * family.members; };
  const Bundle::Family& heaviest = *std::ranges::max_element(bundle.families, {}, points_of);
  const int64_t line_length = order_by_output(heaviest.body).row_length.hint();
  const bool takes_turns = bundle.interleaved || std::ranges::all_of(bundle.families, writes_parts_of_rows);
  const bool has_whole_lines = takes_turns && std::ranges::all_of(bundle.families, writes_whole_cache_lines);
  const int64_t band = line_length < kShortLine || has_whole_lines ? kLargeBandPoints : kBandPoints;
  const auto copies =
      static_cast<int>(has_whole_lines ? hinted_points(bundle) / std::max(point_count(heaviest.body, ~AxisSet{0}), 1.0)
                                       : heaviest.members);
  return encode(Horizontal{
      .lanes = takes_turns && !has_whole_lines && line_length < kMinWideLine ? std::min(cpu.lanes(), 8) : cpu.lanes(),
      .grain = grain_of(heaviest.body, cpu.lanes()),
      .stream = (line_length >= kMinStreamedLine || has_whole_lines) && streams(heaviest.body, line_length, copies),
      .band = takes_turns ? band : 0});
}

Lowered lower_horizontal(const Bundle& bundle, const Schedule& schedule, const CpuInfo& cpu) {
  const auto how = decode<Horizontal>(schedule);
  const int64_t bands = how.band == 0 ? 1 : static_cast<int64_t>(hinted_points(bundle)) / how.band + 1;
  Lowered lowered{.band = how.band};
  for (const Bundle::Family& family : bundle.families)
    lowered.launches.push_back(lower_family(family, how, bands, cpu));
  return lowered;
}

}  // namespace fusile::cpu
