#include "backend/gpu/schedules/tiles/warp_product.h"

#include <numeric>

#include "backend/gpu/schedules/gemv/layout.h"

namespace fusile::gpu {
namespace {

std::vector<int> counting(int count, int first = 0) {
  std::vector<int> lanes(count);
  std::iota(lanes.begin(), lanes.end(), first);
  return lanes;
}

Reg joined(CodeBuilder& code, const std::vector<Reg>& parts) {
  return code.shuffle(parts, counting(static_cast<int>(parts.size()) * code.type(parts[0]).lanes));
}

/// The run of the upper or the lower row, out of the four sums of each of four instructions.
Reg run_of(CodeBuilder& code, const std::vector<Reg>& sums, int first, size_t row) {
  std::vector<int> lanes{0, 1, 4, 5, 8, 9, 12, 13};
  for (int& lane : lanes) lane += first + static_cast<int>(row % 2) * 2;
  return code.shuffle(sums, lanes);
}

/// A run of consecutive steps of a float32 factor.
Reg load_steps(CodeBuilder& code, const SharedFactor& factor, bool rows_are_steps, const Expr& slot, const Expr& own,
               const Expr& first) {
  const Expr steps = first + CodeBuilder::lane(kRun);
  return code.load(factor.buffer(), rows_are_steps ? factor.offset(slot, steps, own) : factor.offset(slot, own, steps));
}

}  // namespace

Atom best_atom(const GpuInfo& gpu) {
  return gpu.has_warp_groups() ? Atom::GroupMma : gpu.has_mma() ? Atom::Mma : Atom::Fma;
}

DType element_of(const Gemm& gemm, Atom atom) {
  const DType narrow = gemm.narrow_dtype(0);
  return atom != Atom::Fma && is_half(narrow) && gemm.narrow_dtype(1) == narrow ? narrow : DType::Float32;
}

TermId factor_of(const Gemm& gemm, int side, Atom atom) {
  return is_half(element_of(gemm, atom)) ? gemm.factor(side).narrow : gemm.factor(side).value;
}

RunVariables::RunVariables(CodeBuilder& code, size_t rows, size_t units) : code_(code), variables_(rows) {
  for (std::vector<Reg>& row : variables_) {
    while (row.size() < units) row.push_back(code.variable(code.constant(0.0, {DType::Float32, kRun})));
  }
}

Runs RunVariables::read() const {
  Runs values = variables_;
  for (std::vector<Reg>& row : values) {
    for (Reg& run : row) run = code_.read(run);
  }
  return values;
}

void RunVariables::write(const Runs& values) const {
  for (size_t row = 0; row < values.size(); ++row) {
    for (size_t unit = 0; unit < values[row].size(); ++unit) code_.write(variables_[row][unit], values[row][unit]);
  }
}

WarpProduct::WarpProduct(CodeBuilder& code, Atom atom, const Expr& thread, SharedFactor right, bool rows_are_steps)
    : code_(code),
      atom_(atom),
      thread_(thread),
      quarter_(mod(thread, kQuarters)),
      right_(right),
      rows_are_steps_(rows_are_steps) {}

int WarpProduct::column_units() const {
  return (rows_are_steps_ ? right_.sizes().columns : right_.sizes().rows) / kUnit;
}

Reg WarpProduct::left_run(TermId value, const std::function<Emitter(const Expr& steps)>& at) const {
  const int lanes = atom_ == Atom::Fma ? kRun : 2;
  std::vector<Reg> parts;
  for (int first = 0; first < kUnit; first += lanes * kQuarters)
    parts.push_back(at(first + quarter_ * lanes + CodeBuilder::lane(lanes)).value_or(value, 0, lanes));
  return joined(code_, parts);
}

Reg WarpProduct::consecutive(Reg sums) const {
  return is_half(right_.sizes().element) && rows_are_steps_ ? out_of_pairs(sums) : sums;
}

/// The pairs of four quarters are a square, which two rounds of swaps transpose.
Reg WarpProduct::out_of_pairs(Reg run) const {
  const int lanes = code_.type(run).lanes / kPairs;
  std::vector<Reg> pairs;
  for (int pair = 0; pair < kPairs; ++pair) pairs.push_back(code_.shuffle({run}, counting(lanes, lanes * pair)));
  for (const int distance : {1, 2}) {
    const Reg is_second = code_.less(0, mod(floor_div(quarter_, distance), 2));
    const auto choose = [&](Reg if_second, Reg if_first) {
      return code_.apply(ScalarOp::Select, {is_second, if_second, if_first});
    };
    for (const int low : {0, 3 - distance}) {
      Reg& first = pairs[low];
      Reg& second = pairs[low + distance];
      const Reg theirs = code_.append({ins::WarpExchange{distance}, code_.type(first), {choose(first, second)}});
      first = choose(theirs, first);
      second = choose(second, theirs);
    }
  }
  return joined(code_, pairs);
}

/// So many lanes of a run of a tile's upper row, and then of its lower one.
Reg WarpProduct::of_both_rows(const Runs& runs, size_t tile, int unit, int first, int lanes) const {
  const auto part = [&](size_t row) {
    return row < runs.size() ? code_.shuffle({runs[row][unit]}, counting(lanes, first))
                             : code_.constant(0.0, {code_.type(runs[0][0]).dtype, lanes});
  };
  return joined(code_, {part(2 * tile), part(2 * tile + 1)});
}

Reg WarpProduct::of_tile(const Runs& runs, size_t tile, int lanes) const {
  std::vector<Reg> parts;
  for (int first = 0; first < kRun * std::ssize(runs[0]); first += lanes)
    parts.push_back(of_both_rows(runs, tile, first / kRun, first % kRun, lanes));
  return joined(code_, parts);
}

std::function<Runs()> WarpProduct::start(const Runs& left, const Expr& slot, Runs sums) const {
  if (atom_ == Atom::GroupMma) {
    std::vector<Reg> tiles;
    while (2 * tiles.size() < left.size()) tiles.push_back(of_tile(left, tiles.size(), 4));
    return
        [this, rows = left.size(), started = start_group(tiles, nullptr, slot, sums)] { return await(started, rows); };
  }
  if (sums.empty()) sums.assign(left.size(), std::vector(column_units(), code_.constant(0.0, {DType::Float32, kRun})));
  if (atom_ == Atom::Fma) sums = add_by_fma(sums, left, slot);
  for (int unit = 0; atom_ == Atom::Mma && unit < column_units(); ++unit) add_by_mma(sums, left, slot, unit);
  return [sums] { return sums; };
}

std::function<Runs()> WarpProduct::start(const Left& left, size_t rows, const Expr& slot, const Runs& sums) const {
  if (atom_ != Atom::GroupMma) return start(load_left(left, rows), slot, sums);
  return [this, rows, started = start_group(tiles_of(left, rows), &left, slot, sums)] { return await(started, rows); };
}

Runs WarpProduct::keep_going(const Left& left, const Expr& slot, const Runs& sums) const {
  const std::vector<Reg> started = start_group(tiles_of(left, sums.size()), &left, slot, sums);
  return await(started, sums.size(), static_cast<int>(started.size()));
}

Runs WarpProduct::finished(const Runs& sums) const {
  std::vector<Reg> tiles;
  while (2 * tiles.size() < sums.size()) tiles.push_back(of_tile(sums, tiles.size(), 2));
  return await(tiles, sums.size());
}

/// Where the warp group's rows of each tile start.
std::vector<Reg> WarpProduct::tiles_of(const Left& left, size_t rows) const {
  const Expr first = floor_div(thread_, kWarpsOfGroup * kWarpThreads) * kWarpsOfGroup * kTileRows;
  const int64_t rows_of_warps = thread_.extent().hint() / kWarpThreads * kTileRows;
  std::vector<Reg> tiles;
  while (2 * tiles.size() < rows) {
    const Expr row = first + std::ssize(tiles) * rows_of_warps;
    tiles.push_back(code_.index(left.rows_are_steps ? left.factor.offset(left.slot, 0, row)
                                                    : left.factor.offset(left.slot, row, 0)));
  }
  return tiles;
}

Expr WarpProduct::row_in_block(size_t row) const {
  const int64_t warps = thread_.extent().hint() / kWarpThreads;
  const Division place = divide(thread_, kWarpThreads);
  const auto [tile, half] = std::div(static_cast<int>(row), 2);
  return (tile * warps + place.quotient) * kTileRows + half * kRun + floor_div(place.remainder, kQuarters);
}

/// A unit of steps in pairs, for each of the 8 rows or columns from `first` on.
Reg WarpProduct::load_matrices(const SharedFactor& factor, bool rows_are_steps, const Expr& slot, const Expr& first,
                               int unit) const {
  const Expr lane = mod(thread_, kWarpThreads);
  const Expr offset = rows_are_steps
                          ? factor.offset(slot, unit * kUnit + lane, first)
                          : factor.offset(slot, first + mod(lane, kRun), unit * kUnit + floor_div(lane, kRun) * kRun);
  return code_.append(
      {ins::LoadMatrices{factor.buffer(), rows_are_steps}, {factor.sizes().element, kRun}, {code_.index(offset)}});
}

Runs WarpProduct::load_left(const Left& left, size_t rows) const {
  const SharedFactor::Sizes& sizes = left.factor.sizes();
  Runs runs(rows);
  for (size_t row = 0; row < rows; ++row) {
    const Expr own = row_in_block(row);
    for (int unit = 0; unit < (left.rows_are_steps ? sizes.rows : sizes.columns) / kUnit; ++unit) {
      runs[row].push_back(
          is_half(sizes.element)
              ? load_matrices(left.factor, left.rows_are_steps, left.slot, own - mod(own, kRun), unit)
              : load_steps(code_, left.factor, left.rows_are_steps, left.slot, own, unit * kUnit + quarter_ * kRun));
    }
  }
  return runs;
}

/// The thread's share of the 8 columns from `first` on. Float32 rows are not permuted, so the columns are picked such
/// that the sums come in runs.
Reg WarpProduct::load_right(const Expr& slot, int first, int unit) const {
  if (is_half(right_.sizes().element)) return load_matrices(right_, rows_are_steps_, slot, first, unit);
  const Expr column = in_pairs(first + mod(floor_div(thread_, kQuarters), kRun));
  return load_steps(code_, right_, rows_are_steps_, slot, column, unit * kUnit + quarter_ * kRun);
}

std::vector<Reg> WarpProduct::start_group(const std::vector<Reg>& left, const Left* shared, const Expr& slot,
                                          const Runs& sums) const {
  const auto describe = [](const SharedFactor& factor, bool rows_are_steps) {
    return ins::GroupMma::Factor{factor.buffer(), factor.panel(), factor.sizes().rows * factor.panel(), rows_are_steps};
  };
  const ins::GroupMma how{
      .right = describe(right_, rows_are_steps_),
      .left = shared != nullptr ? std::optional(describe(shared->factor, shared->rows_are_steps)) : std::nullopt,
      .steps = rows_are_steps_ ? right_.sizes().rows : right_.sizes().columns};
  const Type type{DType::Float32, 2 * kRun * column_units()};
  std::vector<Reg> started;
  for (size_t tile = 0; tile < left.size(); ++tile) {
    std::vector<Reg> operands{code_.index(right_.offset(slot, 0, 0)), left[tile]};
    if (!sums.empty()) operands.push_back(of_tile(sums, tile, 2));
    started.push_back(code_.append({how, type, operands}));
  }
  return started;
}

Runs WarpProduct::await(const std::vector<Reg>& tiles, size_t rows, int pending) const {
  const Type type = code_.type(tiles[0]);
  Runs results(rows);
  Reg tile = kNoReg;
  for (size_t row = 0; row < rows; ++row) {
    if (row % 2 == 0) tile = code_.append({ins::AwaitMma{pending}, type, {tiles[row / 2]}});
    for (int first = 0; first < type.lanes; first += 2 * kRun)
      results[row].push_back(run_of(code_, {tile}, first, row));
  }
  return results;
}

void WarpProduct::add_by_mma(Runs& sums, const Runs& left, const Expr& slot, int unit_of_columns) const {
  const int steps = is_half(right_.sizes().element) ? 4 : 2;
  Runs results((left.size() + 1) / 2);
  for (size_t tile = 0; tile < results.size(); ++tile) {
    for (int pair = 0; pair < kPairs; ++pair)
      results[tile].push_back(of_both_rows(sums, tile, unit_of_columns, 2 * pair, 2));
  }
  for (int unit = 0; unit < std::ssize(left[0]); ++unit) {
    for (int pair = 0; pair < kPairs; ++pair) {
      const Reg right = load_right(slot, unit_of_columns * kUnit + pair * kRun, unit);
      for (int first = 0; first < kRun; first += steps) {
        for (size_t tile = 0; tile < results.size(); ++tile) {
          std::vector<Reg> operands;
          for (const Reg part : {of_both_rows(left, tile, unit, first, steps),
                                 code_.shuffle({right}, counting(steps, first)), results[tile][pair]})
            std::ranges::copy(scalars_of(code_, part, code_.type(part).lanes), std::back_inserter(operands));
          results[tile][pair] = code_.append({ins::Mma{}, {DType::Float32, 4}, operands});
        }
      }
    }
  }
  for (size_t row = 0; row < left.size(); ++row) sums[row][unit_of_columns] = run_of(code_, results[row / 2], 0, row);
}

/// Each thread borrows the other quarters' runs of its rows in turn.
Runs WarpProduct::add_by_fma(const Runs& sums, const Runs& left, const Expr& slot) const {
  const RunVariables variables(code_, left.size(), column_units());
  variables.write(sums);
  code_.loop(0, kQuarters, [&](const Expr& distance) {
    const Expr lender =
        code_.name(code_.apply(ScalarOp::Xor, {code_.index(quarter_), code_.index(distance)}), kQuarters);
    Runs more = variables.read();
    for (int unit = 0; unit < std::ssize(left[0]); ++unit) {
      std::vector<Reg> borrowed;
      for (const std::vector<Reg>& row : left)
        borrowed.push_back(
            code_.append({ins::WarpExchange{}, code_.type(row[unit]), {row[unit], code_.index(distance)}}));
      for (int part = 0; part < column_units(); ++part) {
        const std::vector<Reg> right = load_square(slot, unit * kUnit + lender * kRun, part * kUnit + quarter_ * kRun);
        for (size_t row = 0; row < left.size(); ++row) {
          for (int step = 0; step < kRun; ++step)
            more[row][part] =
                code_.apply(ScalarOp::Fma, {code_.shuffle({borrowed[row]}, {step}), right[step], more[row][part]});
        }
      }
    }
    variables.write(more);
  });
  return variables.read();
}

/// For each of a run of steps, a run of columns.
std::vector<Reg> WarpProduct::load_square(const Expr& slot, const Expr& step, const Expr& column) const {
  std::vector<Reg> rows;
  for (int i = 0; i < kRun; ++i) {
    const Expr offset = rows_are_steps_ ? right_.offset(slot, step + i, column) : right_.offset(slot, column + i, step);
    rows.push_back(code_.load(right_.buffer(), offset + CodeBuilder::lane(kRun)));
  }
  if (rows_are_steps_) return rows;
  std::vector<Reg> columns;
  for (int i = 0; i < kRun; ++i) {
    std::vector<int> lanes = counting(kRun);
    for (int& lane : lanes) lane = lane * kRun + i;
    columns.push_back(code_.shuffle(rows, lanes));
  }
  return columns;
}

}  // namespace fusile::gpu
