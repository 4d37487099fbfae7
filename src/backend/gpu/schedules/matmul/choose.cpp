#include <algorithm>

#include "backend/gpu/schedules/matmul/tiling.h"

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

}  // namespace

bool is_matmul(const Bundle& kernel) {
  return is_tiled_gemm(kernel.body()) && find_gemm(kernel.body()).value().dtype() == DType::Float32;
}

bool fits(const Gemm& gemm, const TiledMatmul& how, const GpuInfo& gpu) {
  const Tiling tiling(gemm, how);
  if (how.atom > best_atom_for(gemm, gpu)) return false;
  if (how.atom == Atom::GroupMma && (how.warps % kWarpsOfGroup != 0 || tiling.all_columns() > kWidestProduct))
    return false;
  return how.rows() % kUnit == 0 && tiling.shared_bytes() <= gpu.shared_bytes;
}

Offer choose_matmul(const Bundle& kernel, const GpuInfo& gpu) {
  const Gemm gemm = find_gemm(kernel.body()).value();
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
  if (!fits(gemm, how, gpu)) how.stages = 2;
  if (!fits(gemm, how, gpu)) how.depth = kUnit;
  if (!fits(gemm, how, gpu)) std::tie(how.warps, how.tiles, how.columns) = std::tuple(kWarpsOfGroup, 1, kUnit);
  how.resident = blocks_that_fit(Tiling(gemm, how), gpu);
  return encode(how);
}

void vary_matmul(const Bundle& kernel, const Schedule& schedule, const GpuInfo& gpu, Neighbours& neighbours) {
  const Gemm gemm = find_gemm(kernel.body()).value();
  const auto how = decode<TiledMatmul>(schedule);
  Neighbours near(schedule);
  near.scale("warps", 2, kWarpsOfGroup, 2 * kWarpsOfGroup);
  near.scale("tiles", 2, 1, 2);
  near.set("columns", std::min(2 * how.columns, kWidestProduct));
  near.set("columns", round_up(how.columns / 2, kUnit));
  near.set("depth", how.depth == kUnit ? 2 * kUnit : kUnit);
  near.set("stages", how.stages < kMostStages ? how.stages + 1 : 2);
  if (!gemm.totalled) near.scale("span", 2, 1, 8);
  for (const Schedule& each : std::move(near).finish()) {
    auto other = decode<TiledMatmul>(each);
    const Tiling tiling(gemm, other);
    other.resident = blocks_that_fit(tiling, gpu);
    if (fits(gemm, other, gpu) && tiling.sum_registers() + kOtherRegisters <= kMostRegisters)
      neighbours.add(encode(other));
  }
}

}  // namespace fusile::gpu
