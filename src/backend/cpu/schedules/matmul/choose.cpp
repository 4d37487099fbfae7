#include <algorithm>
#include <limits>
#include <numeric>
#include <tuple>

#include "backend/cpu/schedules/choose.h"
#include "backend/cpu/schedules/matmul/packing.h"

namespace fusile::cpu {
namespace {

/// Of a block. A tile's rows stay in the first-level cache.
struct Limits {
  int64_t depth;
  int64_t rows;
  int64_t columns = 256;
};
/// A task that packs for itself takes many rows, to pack seldom. Across a weight's rows it takes few of those, which
/// may all fall into a few sets of the cache. With columns that are ready, few rows keep the sums close.
constexpr Limits kByTask{256, 288};
constexpr Limits kByTaskAcross{160, 288};
constexpr Limits kShared{256, 96};
constexpr Limits kFromPanels{256, 144};
/// Narrow blocks read each panel from start to end, which pays if the rows are cheap to read again.
constexpr Limits kFromFewPanels{256, 144, 64};
/// Each step of such rows is in a cache line of its own, and all may fall into a few sets.
constexpr int64_t kDepthAcrossRows = 128;
constexpr int64_t kShortGemmLine = 32;
constexpr int64_t kMaxGemmHeight = 12;
/// For one element, in products.
constexpr double kCostOfCopying = 8;
constexpr double kCostOfTransposing = 24;
constexpr double kCostOfGathering = 64;
/// Of a multiplication and an addition of int32, beside FMA.
constexpr double kCostOfIntegers = 3;
/// The products that are worth a thread.
constexpr int64_t kGemmGrain = 1 << 17;

/// The width of the panels that a factor lies in already, as frozen weights do, or else 0.
int64_t panel_width(const Gemm& gemm, const Atom& atom, int side, const CpuInfo& cpu) {
  const Gemm::Factor& factor = gemm.factor(side);
  const int64_t width = hinted_stride(gemm.body, factor.load, gemm.line.end()[factor.word > 1 ? -2 : -1]) / factor.word;
  const bool is_narrow = width % cpu.lanes(atom) == 0 && width / cpu.lanes(atom) <= cpu.panel_vectors(atom);
  const bool is_dense =
      typical_stride(gemm.body, factor.load, gemm.own[side].back()) == static_cast<double>(factor.word);
  return is_narrow && is_dense && factor.word == atom.elements() ? width : 0;
}

/// The steps of the line, in words.
int64_t typical_line(const Gemm& gemm, const Atom& atom) {
  return round_up(divide_up(gemm.typical_count(gemm.line), atom.elements()), atom.has_tiles ? kSquare : 1);
}

/// How many times as fast as FMA the atom takes a step.
double speed_of(const Atom& atom) { return static_cast<double>(atom.rate) / atom.elements(); }

/// What bringing one word of a factor into a block costs, in products of words.
double cost_of_packing(const Gemm& gemm, const Atom& atom, int side, const CpuInfo& cpu, bool as_rows) {
  const Gemm::Factor& factor = gemm.factor(side);
  const std::vector<int>& axes = gemm.own[side];
  if (as_rows ? has_rows_in_place(gemm, atom, side) : panel_width(gemm, atom, side, cpu) > 0) return 0;
  const int lanes = cpu.lanes(atom);
  if (factor.runs_along_line) {
    const auto line = static_cast<double>(typical_line(gemm, atom));
    return speed_of(atom) * (as_rows ? kCostOfCopying : kCostOfTransposing) * std::max(1.0, 2 * lanes / line);
  }
  const double stride = typical_stride(gemm.body, factor.load, axes.back());
  const bool is_regular =
      is_linear(gemm.body, factor.load, axes) || exact_div(gemm.body.axes[axes.back()].extent, lanes);
  return atom.rate * (is_regular && stride <= 4 ? kCostOfCopying * stride : kCostOfGathering) +
         (as_rows && atom.has_tiles ? speed_of(atom) * kCostOfTransposing : 0);
}

/// The time with that atom, and that factor for the columns, over that of the products alone with FMA.
double relative_time(const Gemm& gemm, const Atom& atom, int side, const CpuInfo& cpu) {
  const auto count = [&](std::span<const int> axes) { return static_cast<double>(gemm.typical_count(axes)); };
  const auto idleness = [&](int of, int64_t unit) {
    return static_cast<double>(round_up(gemm.typical_count(gemm.own[of]), unit)) / count(gemm.own[of]);
  };
  const auto line = static_cast<double>(typical_line(gemm, atom));
  const double products = idleness(side, cpu.lanes(atom)) * idleness(1 - side, atom.has_tiles ? kSquare : 1);
  const double of_columns = cost_of_packing(gemm, atom, side, cpu, false) / count(gemm.own[1 - side]);
  const double of_rows =
      cost_of_packing(gemm, atom, 1 - side, cpu, true) / std::min<double>(count(gemm.own[side]), kByTask.columns);
  const double of_results =
      side == gemm.inner_factor() ? 0 : kCostOfTransposing / count(gemm.line) / count(gemm.groups);
  const double of_step = line / count(gemm.line) / speed_of(atom) * cpu.lanes() / cpu.lanes(atom);
  return of_step * (products + of_columns + of_rows) + of_results;
}

/// The most rows in a tile, such that the last tile wastes little.
int64_t height_for(int64_t rows, int64_t most) {
  const auto covered = [&](int64_t height) { return round_up(rows, height); };
  most = std::min({most, kMaxGemmHeight, rows});
  return most > 4 && covered(most - 1) * 103 < covered(most) * 100 ? most - 1 : most;
}

/// Of the sums that one task has, in products. Each element that it reads of a factor costs as much as several.
struct TaskCost {
  double of_row;
  double of_column;

  double operator()(int64_t rows, int64_t columns) const {
    const auto [height, width] = std::pair<double, double>(rows, columns);
    return height * width + of_row * height + of_column * width;
  }
};

/// The block whose tasks the cores finish soonest, among those that fit the cache.
void choose_block(Matmul& how, const Gemm& gemm, const CpuInfo& cpu, const TaskCost& cost, const Limits& limits) {
  const int64_t rows = gemm.typical_count(gemm.own[1 - how.packed]);
  const int64_t columns = gemm.typical_count(gemm.own[how.packed]);
  const int64_t outer = gemm.typical_count(gemm.outer);
  const int64_t width = how.lanes * how.vectors;
  const bool has_vectors_of_rows =
      gemm.inner_factor() != how.packed || !gemm.factor(1 - static_cast<int>(how.packed)).runs_along_line;
  const int64_t unit = has_vectors_of_rows ? std::lcm(how.height, how.lanes) : how.height;
  const int64_t floats = keep_bytes(*gemm.body.target) / byte_size(DType::Float32);
  const auto time_of_row = [&](int64_t count, int64_t high, int64_t wide) {
    // The first thread has whole blocks, while the others may have some that are cut short.
    const int64_t in_turn = gemm.totalled ? divide_up(count, high) : 1;
    const int64_t tasks = outer * divide_up(count, high) / in_turn * divide_up(columns, wide);
    return static_cast<double>(divide_up(tasks, cpu.cores) * in_turn) *
           cost(std::min(high, round_up(count, how.height)), std::min(wide, round_up(columns, how.lanes))) /
           static_cast<double>(count);
  };
  // Another call may have just one block of rows, and its columns must then occupy the cores.
  const int64_t few = gemm.count(gemm.own[1 - how.packed]).constant() ? rows : std::min(rows, kShared.rows);
  double best = std::numeric_limits<double>::infinity();
  for (int64_t wide = width; wide == width || (wide < columns + width && wide <= limits.columns); wide += width) {
    for (int64_t high = unit; high == unit || (high < rows + unit && high <= limits.rows &&
                                               wide * (high * std::ssize(gemm.products) + how.depth) <= floats);
         high += unit) {
      const double time = time_of_row(rows, high, wide) + time_of_row(few, high, wide);
      if (time < best) std::tie(best, how.rows, how.columns) = std::tuple(time, high, wide);
    }
  }
}

}  // namespace

bool is_matmul(const Bundle& kernel) { return is_tiled_gemm(kernel.body()); }

bool suits(const Atom& atom, const Gemm& gemm) {
  if (atom.elements() == 1) return true;
  if (gemm.dtype() != math_dtype(atom.product)) return false;
  const auto count = [&](DType dtype) {
    return std::ranges::count(std::array{gemm.narrow_dtype(0), gemm.narrow_dtype(1)}, dtype);
  };
  if (atom.product == DType::BFloat16) return count(DType::BFloat16) == 2;
  const bool needs_sign = atom.element == DType::Int8 && !atom.has_tiles;
  return count(DType::Int8) + count(DType::UInt8) == 2 && (!needs_sign || count(DType::Int8) > 0);
}

Offer choose_matmul(const Bundle& kernel, const CpuInfo& cpu) {
  const Gemm gemm = find_gemm(kernel.body()).value();
  const int inner = gemm.inner_factor();
  std::tuple<double, int64_t, int> best{std::numeric_limits<double>::infinity(), 0, inner};
  for (int64_t number = 0; number < std::ssize(kAtoms); ++number) {
    const Atom& atom = kAtoms[number];
    if (number > 0 && !(cpu.has(atom.feature) && suits(atom, gemm))) continue;
    for (const int side : {inner, 1 - inner}) {
      const double time =
          relative_time(gemm, atom, side, cpu) * (number == 0 && !is_float(gemm.dtype()) ? kCostOfIntegers : 1);
      if (time < std::get<0>(best) && (side == inner || !gemm.totalled)) best = {time, number, side};
    }
  }
  return encode(matmul_with(gemm, cpu, std::get<1>(best), std::get<2>(best)));
}

Matmul matmul_with(const Gemm& gemm, const CpuInfo& cpu, int64_t number, int packed) {
  const TargetInfo& target = *gemm.body.target;
  const Atom& atom = kAtoms.at(number);
  const int lanes = cpu.lanes(atom);
  const Gemm::Factor& of_rows = gemm.factor(1 - packed);
  const Gemm::Factor& of_columns = gemm.factor(packed);
  const int64_t rows = gemm.typical_count(gemm.own[1 - packed]);
  const int64_t columns = gemm.typical_count(gemm.own[packed]);
  const int64_t depth = typical_line(gemm, atom) * gemm.typical_count(gemm.groups);
  const int64_t given_width = panel_width(gemm, atom, packed, cpu);

  Matmul how{.packed = packed, .lanes = lanes, .grain = kGemmGrain * atom.rate, .atom = number};
  how.vectors = given_width > 0 ? given_width / lanes : even_part(divide_up(columns, lanes), cpu.panel_vectors(atom));
  // Three quarters of the registers hold sums, and the rest the operands.
  const int64_t most_rows = cpu.vector_registers() * 3 / 4 / how.vectors - (biases_rows(gemm, atom) ? 1 : 0);
  how.height = atom.has_tiles ? (rows > kSquare ? 2 : 1) * kSquare : height_for(rows, most_rows);
  const bool packs_rows_across =
      !of_rows.runs_along_line && !has_rows_in_place(gemm, atom, 1 - packed) && gemm.groups.empty();
  const auto block = [&](int64_t packer, const Limits& limits, const TaskCost& cost) {
    how.shared = packer;
    how.depth = even_part(depth, packs_rows_across ? kDepthAcrossRows : limits.depth);
    choose_block(how, gemm, cpu, cost, limits);
  };
  const double of_row = 3 * kCostOfCopying;
  if (given_width > 0 && has_columns_in_place(gemm, atom, packed)) {
    const bool has_cheap_rows = has_rows_in_place(gemm, atom, 1 - packed) && rows <= 2 * kFromPanels.rows;
    block(Matmul::kInPlace, has_cheap_rows ? kFromFewPanels : kFromPanels,
          {has_cheap_rows ? 1 : of_row, kCostOfCopying});
  } else {
    const bool is_strided = !of_columns.runs_along_line && given_width == 0;
    block(Matmul::kPackedByTask, is_strided ? kByTaskAcross : kByTask,
          {of_row, kCostOfCopying + cost_of_packing(gemm, atom, packed, cpu, false) / speed_of(atom)});
    // More would go out to memory between being packed and being used, or add much to the peak.
    const auto row_bytes = static_cast<double>(gemm.typical_count(gemm.outer) * columns * byte_size(DType::Float32));
    const double most_bytes = std::clamp(2 * row_bytes * static_cast<double>(rows), streaming_bytes(target) / 4,
                                         0.75 * streaming_bytes(target));
    const auto has_these_columns = [&](const Gemm::Product& each) {
      return each.factors[packed].value == of_columns.value;
    };
    const bool repacks = rows * std::ranges::count_if(gemm.products, has_these_columns) > 2 * how.rows;
    if (repacks && row_bytes * static_cast<double>(depth) <= most_bytes)
      block(Matmul::kPackedOnce, kShared, {of_row, kCostOfCopying});
  }
  // Asking again for each group costs too much of a short line's time.
  const bool has_short_lines = !gemm.groups.empty() && gemm.typical_count(gemm.line) < kShortGemmLine;
  const bool is_large =
      4 * std::max(of_rows.load.bytes, of_columns.load.bytes) > static_cast<double>(target.core_cache_bytes);
  how.prefetch = is_large && !has_short_lines ? 1 : 0;
  return how;
}

}  // namespace fusile::cpu
