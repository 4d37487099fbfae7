#include "backend/gpu/schedules/attention/staged_product.h"

#include <numeric>

#include "kernel/schedule/attention_parts.h"

namespace fusile::gpu {
namespace {

/// The steps that a thread transposes at once.
constexpr int kQuad = 4;

/// Eight threads load at once. On the tensor cores they read 64 bytes of each of two neighbouring columns, which an odd
/// multiple of that puts into different banks.
int pitch_of(DType element, int steps) { return is_half(element) ? steps | kUnit : steps + kQuad; }

std::vector<int> in_order(size_t count) {
  std::vector<int> lanes(count);
  std::iota(lanes.begin(), lanes.end(), 0);
  return lanes;
}

}  // namespace

DType element_of(const Gemm& gemm, bool allows_mma) {
  const DType narrow = gemm.narrow_dtype(0);
  return allows_mma && is_half(narrow) && gemm.narrow_dtype(1) == narrow ? narrow : DType::Float32;
}

int64_t staged_bytes(DType element, int columns, int steps) {
  return int64_t{columns} * pitch_of(element, steps) * byte_size(element);
}

StagedProduct::StagedProduct(CodeBuilder& code, const Gemm& gemm, bool allows_mma, const Expr& thread, int columns,
                             int steps)
    : code_(code),
      gemm_(gemm),
      element_(element_of(gemm, allows_mma)),
      thread_(thread),
      quarter_(mod(thread, kQuarters)),
      columns_(columns),
      steps_(steps),
      pitch_(pitch_of(element_, steps)),
      buffer_(code.allocate(Code::Buffer::Space::Shared, element_, int64_t{columns} * pitch_)) {}

Emitter StagedProduct::within(const Emitter& outer, std::span<const int> axes, const Expr& position) const {
  return outer.at(axes, position, code_.less(position, gemm_.count(axes)));
}

Reg StagedProduct::value_or_zero(Emitter points, int side) const {
  return value_or(code_, points, factor(side), 0, kRun).reg;
}

void StagedProduct::stage(const Emitter& outer, const Expr& first_column, const Expr& first_step) const {
  const bool transposes = !gemm_.factor(1).runs_along_line;
  const int steps_of_piece = transposes ? kQuad : kRun;
  const int columns_of_piece = transposes ? kRun : 1;
  const int pieces = columns_ * steps_ / (steps_of_piece * columns_of_piece);
  const int64_t threads = thread_.extent().hint();
  struct Piece {
    Expr offset;
    std::vector<Reg> runs;
  };
  // All loads are under way before the first store waits for one. Spare threads repeat the last piece.
  std::vector<Piece> loaded;
  for (int64_t first = 0; first < pieces; first += threads) {
    const Division place = divide(min(first + thread_, pieces - 1), steps_ / steps_of_piece);
    const Expr column = place.quotient * columns_of_piece;
    const Expr step = place.remainder * steps_of_piece;
    Piece& piece = loaded.emplace_back(Piece{column * pitch_ + step, {}});
    const Expr lane = CodeBuilder::lane(kRun);
    const Emitter of_columns = within(outer, gemm_.own[1], first_column + column + (transposes ? lane : 0));
    for (int i = 0; i < (transposes ? kQuad : 1); ++i)
      piece.runs.push_back(
          value_or_zero(within(of_columns, gemm_.line, first_step + step + (transposes ? i : lane)), 1));
  }
  for (size_t k = 0; k < loaded.size(); ++k) {
    const auto& [offset, runs] = loaded[k];
    const Reg exists = code_.less(static_cast<int64_t>(k) * threads + thread_, pieces);
    for (int column = 0; column < columns_of_piece; ++column) {
      std::vector<int> lanes = in_order(steps_of_piece);
      for (int& lane : lanes) lane = transposes ? lane * kRun + column : lane;
      code_.store(buffer_, offset + column * pitch_ + CodeBuilder::lane(steps_of_piece), code_.shuffle(runs, lanes),
                  exists);
    }
  }
}

Runs StagedProduct::load_rows(std::span<const Emitter> rows, const Expr& first_step) const {
  Runs runs(rows.size());
  for (size_t row = 0; row < rows.size(); ++row) {
    for (int step = 0; step < steps_; step += kUnit) {
      const Expr steps = first_step + step + quarter_ * kRun + CodeBuilder::lane(kRun);
      runs[row].push_back(value_or_zero(within(rows[row], gemm_.line, steps), 0));
    }
  }
  return runs;
}

Reg StagedProduct::load_run(const Expr& column, const Expr& step) const {
  return code_.load(buffer_, column * pitch_ + step + CodeBuilder::lane(kRun));
}

Runs StagedProduct::add_product(Runs sums, const Runs& rows) const {
  for (int unit = 0; unit < columns_ / kUnit; ++unit)
    is_half(element_) ? add_by_mma(sums, rows, unit) : add_by_fma(sums, rows, unit);
  return sums;
}

/// A quarter gets two columns of each instruction, so the j-th of four instructions gives it those at 2j of its run.
void StagedProduct::add_by_mma(Runs& sums, const Runs& rows, int unit_of_columns) const {
  const Division group = divide(mod(floor_div(thread_, kQuarters), kGroups), 2);
  std::vector<std::vector<Reg>> results(rows.size() / 2);
  for (int j = 0; j < kRun / 2; ++j) {
    for (size_t tile = 0; tile < results.size(); ++tile) {
      results[tile].push_back(code_.shuffle({sums[2 * tile][unit_of_columns], sums[2 * tile + 1][unit_of_columns]},
                                            {2 * j, 2 * j + 1, kRun + 2 * j, kRun + 2 * j + 1}));
    }
  }
  for (int unit = 0; unit < steps_ / kUnit; ++unit) {
    for (int j = 0; j < kRun / 2; ++j) {
      const Expr column = unit_of_columns * kUnit + group.quotient * kRun + 2 * j + group.remainder;
      const Reg right = load_run(column, unit * kUnit + quarter_ * kRun);
      for (int first = 0; first < kRun; first += kQuad) {
        for (size_t tile = 0; tile < results.size(); ++tile) {
          std::vector<Reg> operands;
          for (const Reg run : {rows[2 * tile][unit], rows[2 * tile + 1][unit], right})
            std::copy_n(scalars_of(code_, run, kRun).begin() + first, kQuad, std::back_inserter(operands));
          std::ranges::copy(scalars_of(code_, results[tile][j], 4), std::back_inserter(operands));
          results[tile][j] = code_.append({ins::Mma{}, {DType::Float32, 4}, operands});
        }
      }
    }
  }
  for (size_t tile = 0; tile < results.size(); ++tile) {
    sums[2 * tile][unit_of_columns] = code_.shuffle(results[tile], {0, 1, 4, 5, 8, 9, 12, 13});
    sums[2 * tile + 1][unit_of_columns] = code_.shuffle(results[tile], {2, 3, 6, 7, 10, 11, 14, 15});
  }
}

/// Each thread borrows the other quarters' runs of its rows in turn.
void StagedProduct::add_by_fma(Runs& sums, const Runs& rows, int unit_of_columns) const {
  Runs results;
  for (const std::vector<Reg>& row : sums) results.push_back(scalars_of(code_, row[unit_of_columns], kRun));
  for (int turn = 0; turn < steps_ / kRun; ++turn) {
    const int unit = turn / kQuarters;
    const int distance = turn % kQuarters;
    const Expr lender =
        code_.name(code_.apply(ScalarOp::Xor, {code_.index(quarter_), code_.index(distance)}), kQuarters);
    Runs borrowed;
    for (const std::vector<Reg>& row : rows) {
      const Reg own = row[unit];
      borrowed.push_back(scalars_of(
          code_, distance == 0 ? own : code_.append({ins::WarpExchange{distance}, code_.type(own), {own}}), kRun));
    }
    for (int column = 0; column < kRun; ++column) {
      const std::vector<Reg> right = scalars_of(
          code_, load_run(unit_of_columns * kUnit + quarter_ * kRun + column, unit * kUnit + lender * kRun), kRun);
      for (size_t row = 0; row < rows.size(); ++row) {
        Reg& sum = results[row][column];
        for (int step = 0; step < kRun; ++step)
          sum = code_.apply(ScalarOp::Fma, {borrowed[row][step], right[step], sum});
      }
    }
  }
  for (size_t row = 0; row < rows.size(); ++row)
    sums[row][unit_of_columns] = code_.shuffle(results[row], in_order(kRun));
}

}  // namespace fusile::gpu
