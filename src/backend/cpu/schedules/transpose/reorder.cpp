// No store here is masked. One that spills past the end of its row is made before the store that belongs there.
#include "backend/cpu/schedules/transpose/reorder.h"

#include <algorithm>
#include <bit>
#include <map>

namespace fusile::cpu {
namespace {

/// Picking lanes from this many vectors takes no more shuffles than the four stages of a square do.
constexpr int64_t kMaxInterleaved = 5;
/// Matrices of up to this many elements are reordered several to a vector.
constexpr int64_t kMaxTinyMatrix = 32;

int lanes_for(int64_t elements, int most) {
  return static_cast<int>(std::bit_ceil<uint64_t>(std::min<int64_t>(elements, most)));
}

class Reorderer {
 public:
  Reorderer(CodeBuilder& code, const MatrixReader& from, int to, const Matrices& matrices, int lanes)
      : code_(code), from_(from), to_(to), m_(matrices), lanes_(lanes), size_(m_.rows * m_.columns * m_.depth) {}

  void run() {
    using enum Matrices::Method;
    const Matrices::Method method = m_.method();
    if (method == Tiny) return shuffle_tiny_matrices();
    lanes_ = lanes_for(method == Runs ? m_.depth : std::max(m_.rows, m_.columns), lanes_);
    const auto one_matrix = [&](const Expr& matrix) {
      matrix_ = matrix;
      if (method == Runs) return move_runs();
      if (method == Deinterleave) return deinterleave();
      method == Interleave ? interleave() : transpose_squares();
    };
    code_.loop(0, m_.used_count, one_matrix, 1, m_.count);
  }

 private:
  Reg load(const Expr& row, const Expr& position) { return from_(matrix_, row, position + CodeBuilder::lane(lanes_)); }
  void store(const Expr& offset, Reg value) {
    code_.store(to_, m_.start + matrix_ * size_ + offset + CodeBuilder::lane(lanes_), value);
  }

  std::vector<Reg> load_in_line(const Expr& row, int64_t count) {
    std::vector<Reg> vectors;
    for (int64_t i = 0; i < count; ++i) vectors.push_back(load(row, i * lanes_));
    return vectors;
  }

  std::vector<Reg> load_rows(const Expr& first, int64_t count, const Expr& column) {
    std::vector<Reg> vectors;
    for (int64_t i = 0; i < count; ++i) vectors.push_back(load(first + i, column));
    return vectors;
  }

  /// The vector whose lane i is element `source_of(i)` of the sources, end to end.
  Reg pick(const std::vector<Reg>& sources, const auto& source_of) {
    std::map<int64_t, std::vector<int>> picks;  // by source: a shuffle of the result so far with that source
    for (int lane = 0; lane < lanes_; ++lane) {
      const int64_t element = source_of(lane);
      std::vector<int>& lanes = picks[element / lanes_];
      while (lanes.size() < lanes_) lanes.push_back(static_cast<int>(lanes.size()));
      lanes[lane] = lanes_ + static_cast<int>(element % lanes_);
    }
    Reg result = sources[picks.begin()->first];
    for (const auto& [source, lanes] : picks) {
      result = lanes_ == 1 ? result : code_.shuffle({result, sources[source]}, lanes);
    }
    return result;
  }

  /// Visits the first row of each block of rows, the ragged block first.
  void for_each_row_block(const std::function<void(const Expr&)>& visit) {
    const Expr blocks = ceil_div(m_.used_rows, lanes_);
    const auto visit_block = [&](const Expr& block) {
      visit((m_.rows % lanes_ == 0 ? block : blocks - 1 - block) * lanes_);
    };
    code_.loop(0, blocks, visit_block, 1, ceil_div(m_.rows, lanes_));
  }

  void for_each_column_block(const std::function<void(const Expr&)>& visit) {
    const auto visit_block = [&](const Expr& block) { visit(block * lanes_); };
    code_.loop(0, ceil_div(m_.used_columns, lanes_), visit_block, 1, ceil_div(m_.columns, lanes_));
  }

  void shuffle_tiny_matrices() {
    const auto source_of = [&](int64_t element) {
      const int64_t run = element % size_ / m_.depth;
      return element / size_ * size_ + (run % m_.rows * m_.columns + run / m_.rows) * m_.depth + element % m_.depth;
    };
    const auto one_group = [&](const Expr& group) {
      matrix_ = group * lanes_;
      const std::vector<Reg> sources = load_in_line(0, size_);
      for (int64_t first = 0; first < size_ * lanes_; first += lanes_) {
        store(first, pick(sources, [&](int lane) { return source_of(first + lane); }));
      }
    };
    code_.loop(0, ceil_div(m_.used_count, lanes_), one_group, 1, ceil_div(m_.count, lanes_));
  }

  void move_runs() {
    const auto one_column = [&](const Expr& column) {
      const auto one_run = [&](const Expr& row) {
        for (int64_t first = 0; first < m_.depth; first += lanes_) {
          store((column * m_.rows + row) * m_.depth + first, load(row, column * m_.depth + first));
        }
      };
      code_.loop(0, m_.used_rows, one_run, 1, m_.rows);
    };
    code_.loop(0, m_.used_columns, one_column, 1, m_.columns);
  }

  void deinterleave() {
    for_each_row_block([&](const Expr& row) {
      const std::vector<Reg> sources = load_in_line(row, m_.columns);
      for (int64_t column = 0; column < m_.columns; ++column) {
        store(column * m_.rows + row, pick(sources, [&](int lane) { return lane * m_.columns + column; }));
      }
    });
  }

  void interleave() {
    for_each_column_block([&](const Expr& column) {
      const std::vector<Reg> sources = load_rows(0, m_.rows, column);
      for (int64_t first = 0; first < m_.rows * lanes_; first += lanes_) {
        const auto source_of = [&](int lane) { return (first + lane) % m_.rows * lanes_ + (first + lane) / m_.rows; };
        store(column * m_.rows + first, pick(sources, source_of));
      }
    });
  }

  /// Each stage swaps the blocks off the diagonal, of half the side of the stage before.
  void transpose_squares() {
    for_each_row_block([&](const Expr& row) {
      for_each_column_block([&](const Expr& column) {
        std::vector<Reg> square = load_rows(row, lanes_, column);
        for (int side = lanes_ / 2; side > 0; side /= 2) {
          std::vector<int> upper;
          std::vector<int> lower;
          for (int lane = 0; lane < lanes_; ++lane) {
            upper.push_back((lane & side) == 0 ? lane : lanes_ + lane - side);
            lower.push_back(upper.back() + side);
          }
          for (int i = 0; i < lanes_; ++i) {
            if ((i & side) != 0) continue;
            const std::vector<Reg> pair{square[i], square[i + side]};
            square[i] = code_.shuffle(pair, upper);
            square[i + side] = code_.shuffle(pair, lower);
          }
        }
        for (int i = 0; i < std::min<int64_t>(lanes_, m_.columns); ++i) {
          store((column + i) * m_.rows + row, square[i]);
        }
      });
    });
  }

  CodeBuilder& code_;
  const MatrixReader& from_;
  int to_;
  const Matrices& m_;
  int lanes_;
  int64_t size_;
  Expr matrix_;
};

}  // namespace

Matrices::Method Matrices::method() const {
  if (rows * columns * depth <= kMaxTinyMatrix) return Method::Tiny;
  if (depth > 1) return Method::Runs;
  if (columns <= kMaxInterleaved) return Method::Deinterleave;
  return rows <= kMaxInterleaved ? Method::Interleave : Method::Squares;
}

int64_t Matrices::buffer_elements(int lanes) const {
  const int64_t size = rows * columns * depth;
  const bool in_squares = method() == Method::Squares;
  const int64_t past_last_square = std::max(rows % lanes == 0 ? 0 : columns, columns % lanes == 0 ? 0 : rows);
  return count * size + lanes * (kMaxTinyMatrix + (in_squares ? past_last_square : 0));
}

void emit_reorder(CodeBuilder& code, const MatrixReader& from, int to, const Matrices& matrices, int lanes) {
  Reorderer(code, from, to, matrices, lanes).run();
}

}  // namespace fusile::cpu
