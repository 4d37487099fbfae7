#include <algorithm>

#include "backend/gpu/schedules/matmul/box_copies.h"
#include "backend/gpu/schedules/matmul/persistent.h"

namespace fusile::gpu {
namespace {

/// The most that `wgmma` takes.
constexpr int kWidestProduct = 256;
constexpr int kUsualSide = 128;
constexpr int kMostStages = 5;
constexpr int kMostRegisters = 255;
/// For addresses, and the epilogue.
constexpr int kOtherRegisters = 56;
/// The driver keeps so much shared memory for each block.
constexpr int64_t kReservedBytes = 1024;
constexpr int64_t kWidestBand = 32;
constexpr int64_t kLongestSpan = 4;
constexpr int64_t kManyWaves = 6;
constexpr int64_t kDeep = 1024;

Atom best_atom_for(const Gemm& gemm, const GpuInfo& gpu) {
  const Atom best = best_atom(gpu);
  return is_half(element_of(gemm, best)) ? best : std::min(best, gemm.allows_tf32() ? Atom::Mma : Atom::Fma);
}

bool has_light_epilogue(const Gemm& gemm) {
  constexpr int kLittleWork = 12;
  int work = 0;
  for (const Term& term : gemm.body.terms)
    work += term.stage > 0 && term.as<term::Apply>() != nullptr ? work_of(term) : 0;
  return work <= kLittleWork;
}

bool reads_for_each_result(const Tiling& tiling) {
  return std::ranges::any_of(tiling.gemm.body.terms,
                             [&](const Term& term) { return tiling.loads_for_each_result(term); });
}

int blocks_that_fit(const Tiling& tiling, const GpuInfo& gpu) {
  const int registers = std::min(tiling.sum_registers() + kOtherRegisters, kMostRegisters);
  const int64_t by_registers = gpu.registers_per_multiprocessor / (tiling.how.threads() * registers);
  const int64_t by_bytes = (gpu.shared_bytes + kReservedBytes) / (tiling.shared_bytes() + kReservedBytes);
  return static_cast<int>(std::max<int64_t>(std::min(by_registers, by_bytes), 1));
}

/// The multiple of 32, up to `most`, that covers the count in the fewest parts with the least waste.
int even_width(int64_t count, int most) {
  return static_cast<int>(even_part(divide_up(std::max<int64_t>(count, 1), kUnit), most / kUnit) * kUnit);
}

TiledMatmul choose_tiled(const Gemm& gemm, const Assumptions& assumptions, const GpuInfo& gpu) {
  TiledMatmul how{.warps = kWarpsOfGroup, .tiles = 2, .stages = 3, .span = 1, .atom = best_atom_for(gemm, gpu)};
  const Tiling sides(gemm, how);
  const int64_t rows = gemm.typical_count(sides.rows.axes);
  const int64_t columns = gemm.typical_count(sides.columns.axes);
  const int64_t depth = gemm.typical_count(sides.depth);
  const auto products = static_cast<int>(sides.rows.factors.size() * sides.columns.factors.size());
  const auto widest = [&](int most) { return even_width(columns, std::max(most / products, kUnit)); };
  const auto blocks = [&] {
    const int64_t spans = gemm.totalled ? 1 : divide_up(columns, int64_t{how.columns} * how.span);
    return gemm.count(gemm.outer).hint() * divide_up(rows, how.rows()) * spans;
  };
  how.columns = widest(kUsualSide);
  how.depth = !is_half(sides.element) ? kUnit : depth <= kUsualSide ? even_width(depth, kUsualSide) : 2 * kUnit;

  // Where memory or the epilogue takes the time, more and smaller blocks overlap better.
  const bool is_shallow = depth <= 2 * kUsualSide && !gemm.totalled && how.atom == Atom::GroupMma;
  const bool wastes_rows = 4 * round_up(rows, how.rows() / 2) <= 3 * round_up(rows, how.rows());
  const bool are_few = 2 * blocks() < 3 * gpu.multiprocessors;
  if (is_shallow || wastes_rows || are_few || how.atom == Atom::Fma) how.tiles = 1;
  if (are_few) how.stages = 4;
  if (2 * blocks() < gpu.multiprocessors && !gemm.totalled) how.columns = widest(kUsualSide / 2);
  if (depth <= how.depth && !gemm.totalled && !reads_for_each_result(sides)) {
    // The block keeps its rows, and copies the next columns during its epilogue.
    how.span = static_cast<int>(even_part(divide_up(columns, how.columns), kLongestSpan));
    how.stages = 2;
    if (blocks() < kManyWaves * gpu.multiprocessors) how.span = 1;
  }
  // A block that has a multiprocessor to itself reads less, but nothing hides its epilogue.
  if (how.atom == Atom::GroupMma && how.tiles == 2 && depth >= kDeep && has_light_epilogue(gemm) &&
      blocks() >= kManyWaves * gpu.multiprocessors) {
    std::tie(how.warps, how.tiles, how.stages) = std::tuple(2 * kWarpsOfGroup, 1, 4);
    how.columns = widest(kWidestProduct);
  }
  how.band = static_cast<int>(even_part(divide_up(columns, int64_t{how.columns} * how.span), kWidestBand));
  if (!fits(gemm, assumptions, how, gpu)) how.stages = 2;
  if (!fits(gemm, assumptions, how, gpu)) how.depth = kUnit;
  if (!fits(gemm, assumptions, how, gpu))
    std::tie(how.warps, how.tiles, how.columns) = std::tuple(kWarpsOfGroup, 1, kUnit);
  how.resident = blocks_that_fit(Tiling(gemm, how), gpu);
  return how;
}

/// Whether the epilogue calls a function, for which ptxas waits for each `wgmma` in turn.
bool makes_calls(const Body& body) {
  return std::ranges::any_of(body.terms, [&](const Term& term) {
    const auto* apply = term.as<term::Apply>();
    const auto* index = term.as<term::CheckedIndex>();
    return (apply != nullptr && is_long(apply->op, term.dtype)) || (index != nullptr && index->faults);
  });
}

/// The tiles of the busiest multiprocessor.
int64_t waves_of(const Tiling& tiling, const GpuInfo& gpu) {
  const Gemm& gemm = tiling.gemm;
  return divide_up(gemm.count(gemm.outer).hint() * divide_up(gemm.typical_count(tiling.rows.axes), tiling.how.rows()) *
                       divide_up(gemm.typical_count(tiling.columns.axes), tiling.how.columns),
                   gpu.multiprocessors);
}

TiledMatmul persistent_with(const Tiling& sides, int columns) {
  const Gemm& gemm = sides.gemm;
  const int units = columns / kUnit;
  // Two units are a cache line of each row. Only long arithmetic is worth spreading more thinly.
  const bool moves_most = has_light_epilogue(gemm) || reads_for_each_result(sides);
  const int64_t most =
      std::min<int64_t>(gemm.typical_count(sides.depth) / kBoxSide / 2, moves_most ? units / 2 : units);
  int pieces_of_row = static_cast<int>(std::max<int64_t>(most, 1));
  while (units % pieces_of_row != 0) --pieces_of_row;
  const int64_t tiles = divide_up(gemm.typical_count(sides.columns.axes), columns);
  return {.warps = 2 * kWarpsOfGroup,
          .tiles = 1,
          .columns = columns,
          .depth = kBoxSide,
          .stages = 4,
          .span = 1,
          .band = static_cast<int>(even_part(tiles, kWidestBand / 2)),
          .atom = Atom::GroupMma,
          .resident = 1,
          .pieces = 2 * pieces_of_row};
}

/// Of the widths that fit and keep the tensor cores busy, the one whose last wave ends first.
std::optional<TiledMatmul> choose_persistent(const Tiling& sides, const Assumptions& assumptions, const GpuInfo& gpu) {
  const auto factors = static_cast<int>(sides.columns.factors.size());
  const auto length = [&](const TiledMatmul& how) {
    // A narrower tile reads more for each sum.
    return waves_of(Tiling(sides.gemm, how), gpu) * (how.columns * factors + kUnit / 2);
  };
  std::optional<TiledMatmul> best;
  for (int columns = kWidestProduct / factors / kBoxSide * kBoxSide; columns * factors > kUsualSide;
       columns -= kBoxSide) {
    const TiledMatmul how = persistent_with(sides, columns);
    if (fits(sides.gemm, assumptions, how, gpu) && (!best || length(how) < length(*best))) best = how;
  }
  return best;
}

/// Whether there is a next tile to hide an epilogue, and little of the tiles and of their last wave is empty.
bool is_worth_persisting(const Tiling& tiling, const GpuInfo& gpu) {
  constexpr double kLeastFill = 0.8;
  const Gemm& gemm = tiling.gemm;
  const int64_t waves = waves_of(tiling, gpu);
  const int64_t results =
      gemm.count(gemm.outer).hint() * gemm.typical_count(tiling.rows.axes) * gemm.typical_count(tiling.columns.axes);
  const int64_t room = waves * gpu.multiprocessors * tiling.how.rows() * tiling.how.columns;
  return waves > 1 && static_cast<double>(results) >= kLeastFill * static_cast<double>(room) &&
         gemm.typical_count(tiling.depth) >= kMinPersistentDepth && !makes_calls(gemm.body);
}

}  // namespace

bool is_matmul(const Bundle& kernel) {
  return is_tiled_gemm(kernel.body()) && find_gemm(kernel.body()).value().dtype() == DType::Float32;
}

bool fits(const Gemm& gemm, const Assumptions& assumptions, const TiledMatmul& how, const GpuInfo& gpu) {
  const Tiling tiling(gemm, how);
  if (how.atom > best_atom_for(gemm, gpu)) return false;
  if (how.atom == Atom::GroupMma && (how.warps % kWarpsOfGroup != 0 || tiling.all_columns() > kWidestProduct))
    return false;
  if (how.is_persistent()) return can_persist(tiling, assumptions, gpu);
  return how.rows() % kUnit == 0 && tiling.shared_bytes() <= gpu.shared_bytes;
}

Offer choose_matmul(const Bundle& kernel, const GpuInfo& gpu) {
  const Gemm gemm = find_gemm(kernel.body()).value();
  const Tiling tiled(gemm, choose_tiled(gemm, kernel.assumptions(), gpu));
  const std::optional<TiledMatmul> persistent = choose_persistent(tiled, kernel.assumptions(), gpu);
  return encode(persistent && is_worth_persisting(Tiling(gemm, *persistent), gpu) ? *persistent : tiled.how);
}

void vary_matmul(const Bundle& kernel, const Schedule& schedule, const GpuInfo& gpu, Neighbours& neighbours) {
  const Gemm gemm = find_gemm(kernel.body()).value();
  const auto how = decode<TiledMatmul>(schedule);
  if (how.is_persistent()) {
    neighbours.add(encode(choose_tiled(gemm, kernel.assumptions(), gpu)));
  } else if (const auto persistent = choose_persistent(Tiling(gemm, how), kernel.assumptions(), gpu)) {
    neighbours.add(encode(*persistent));
  }
  Neighbours near(schedule);
  near.scale("warps", 2, kWarpsOfGroup, 2 * kWarpsOfGroup);
  near.scale("tiles", 2, 1, 2);
  near.set("columns", std::min(2 * how.columns, kWidestProduct));
  near.set("columns", round_up(how.columns / 2, kUnit));
  near.set("depth", how.depth == kUnit ? 2 * kUnit : kUnit);
  near.set("stages", how.stages < kMostStages ? how.stages + 1 : 2);
  if (how.is_persistent()) near.scale("pieces", 2, 2, 2 * how.columns / kUnit);
  if (!gemm.totalled && !how.is_persistent()) near.scale("span", 2, 1, 8);
  for (const Schedule& each : std::move(near).finish()) {
    auto other = decode<TiledMatmul>(each);
    const Tiling tiling(gemm, other);
    other.resident = other.is_persistent() ? 1 : blocks_that_fit(tiling, gpu);
    if (fits(gemm, kernel.assumptions(), other, gpu) && tiling.sum_registers() + kOtherRegisters <= kMostRegisters)
      neighbours.add(encode(other));
  }
}

}  // namespace fusile::gpu
