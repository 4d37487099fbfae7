#include "backend/cpu/schedules/matmul/micro_kernel.h"

namespace fusile::cpu {
namespace {

using enum ScalarOp;

ins::DotWords elements_of(const Blocking& blocking) {
  const Gemm& gemm = blocking.gemm;
  return {biases_rows(gemm, blocking.atom) ? DType::UInt8 : element_of(gemm, blocking.atom, blocking.of_rows),
          element_of(gemm, blocking.atom, blocking.of_columns)};
}

/// An element of each word, widened.
Reg field_of(CodeBuilder& code, Reg words, DType element, int position) {
  const auto number = [&](int64_t value) { return code.constant(value, {DType::Int32}); };
  const int bits = 8 * byte_size(element);
  if (bits == 32) return words;
  const Reg highest = code.apply(Shl, {words, number(32 - bits * (position + 1))});
  if (element == DType::BFloat16) return code.bitcast(code.apply(And, {highest, number(-65536)}), DType::Float32);
  const Reg lowest = code.apply(Shr, {highest, number(32 - bits)});
  return element == DType::UInt8 ? code.apply(And, {lowest, number(255)}) : lowest;
}

/// The plain lowering of ins::DotWords.
Reg plain_dot(CodeBuilder& code, const ins::DotWords& elements, Reg sums, Reg left, Reg right) {
  for (int i = 0; i < 4 / byte_size(elements.left); ++i) {
    const Reg first = field_of(code, left, elements.left, i);
    const Reg second = field_of(code, right, elements.right, i);
    sums = is_float(code.type(sums).dtype) ? code.apply(Fma, {first, second, sums})
                                           : code.apply(Add, {code.apply(Mul, {first, second}), sums});
  }
  return sums;
}

void fetch(CodeBuilder& code, const std::vector<Stream>& streams, const Expr& trip) {
  for (const auto& [buffer, offset] : streams) code.append({ins::Prefetch{buffer}, {}, {code.index(offset(trip))}});
}

/// A tile in vector registers. Where the rows are biased, a further row holds only the bias, and so sums what the
/// others have too much.
class VectorTile {
 public:
  VectorTile(CodeBuilder& code, const Blocking& blocking, int vectors)
      : code_(code),
        blocking_(blocking),
        height_(static_cast<int>(blocking.how.height)),
        tile_(height_ + (biases_rows(blocking.gemm, blocking.atom) ? 1 : 0), std::vector<Reg>(vectors)) {
    for (std::vector<Reg>& row : tile_) {
      for (Reg& sum : row) sum = code.variable(code.constant(int64_t{0}, {blocking.gemm.dtype(), blocking.lanes}));
    }
  }

  void take_line(const Operands& operands, const Span& line) const {
    const int64_t steps = blocking_.trip();
    const auto take_trip = [&](const Expr& trip) {
      for (int i = 0; i < steps; ++i) take_step(operands, trip * steps + i);
      fetch(code_, operands.streams, trip);
    };
    const Expr trips = floor_div(line.used, steps);
    code_.loop(0, trips, take_trip, 1, line.block() / steps);
    if (exact_div(blocking_.line.extent, steps)) return;
    code_.loop(
        trips * steps, line.used, [&](const Expr& step) { take_step(operands, step); }, 1, line.block());
  }

  void add_to(int sums, const Expr& first) const {
    for (int row = 0; row < height_; ++row) {
      for (int i = 0; i < std::ssize(tile_[row]); ++i) {
        const Expr at =
            first + row * blocking_.columns.block + i * blocking_.lanes + CodeBuilder::lane(blocking_.lanes);
        Reg sum = code_.read(tile_[row][i]);
        if (std::ssize(tile_) > height_) sum = code_.apply(Sub, {sum, code_.read(tile_.back()[i])});
        code_.store(sums, at, blocking_.depth_blocks() == 1 ? sum : code_.apply(Add, {code_.load(sums, at), sum}));
      }
    }
  }

 private:
  void take_step(const Operands& operands, const Expr& step) const {
    const ins::DotWords elements = elements_of(blocking_);
    std::vector<Reg> columns;
    for (int i = 0; i < std::ssize(tile_[0]); ++i) columns.push_back(operands.columns.read(i, step));
    for (int row = 0; row < std::ssize(tile_); ++row) {
      const Reg word =
          row < height_ ? operands.rows.read(row, step) : code_.constant(int64_t{0x80808080}, {DType::Int32});
      const Reg words = code_.widen(word, blocking_.lanes);
      for (size_t i = 0; i < columns.size(); ++i) {
        const Reg sum = code_.read(tile_[row][i]);
        const Reg more = blocking_.has_instruction ? code_.append({elements, code_.type(sum), {sum, words, columns[i]}})
                                                   : plain_dot(code_, elements, sum, words, columns[i]);
        code_.write(tile_[row][i], code_.append({ins::Pin{}, code_.type(more), {more}}));
      }
    }
  }

  CodeBuilder& code_;
  const Blocking& blocking_;
  int height_;
  std::vector<std::vector<Reg>> tile_;  ///< variables, as [row][vector]
};

/// A tile of up to two by two squares, in the first four registers. The next two take its rows, and the last two its
/// columns. The plain lowering keeps the registers in a buffer.
class SquareTile {
  using Kind = ins::Square::Kind;
  static constexpr int kRows = 4;
  static constexpr int kColumns = 6;

 public:
  SquareTile(CodeBuilder& code, const Blocking& blocking, int vectors)
      : code_(code),
        blocking_(blocking),
        height_(static_cast<int>(blocking.how.height / kSquare)),
        width_(vectors),
        registers_(blocking.has_instruction ? 0 : local(code, DType::Int32, int64_t{8} * kSquare * kSquare)) {}

  void move_sums(Kind kind, int sums, const Expr& first) const {
    for (int row = 0; row < height_; ++row) {
      for (int column = 0; column < width_; ++column) {
        move(kind, 2 * row + column, sums, first + kSquare * (row * blocking_.columns.block + column),
             blocking_.columns.block);
      }
    }
  }

  void take_line(const Operands& operands, const Span& line) const {
    const Lines& rows = operands.rows;
    const Lines& columns = operands.columns;
    const auto take_trip = [&](const Expr& trip) {
      // Each is loaded just before its first use, when the products that read the last one are furthest along.
      for (int row = 0; row < height_; ++row) {
        move(Kind::Load, kRows + row, rows.buffer,
             rows.start + kSquare * (row * rows.pitch + trip * word_of(rows.buffer)), rows.pitch);
        for (int column = 0; column < width_; ++column) {
          if (row == 0) {
            move(Kind::Stream, kColumns + column, columns.buffer,
                 columns.start + kSquare * (trip * columns.pitch + column * word_of(columns.buffer)), columns.pitch);
          }
          multiply(2 * row + column, kRows + row, kColumns + column);
        }
      }
      fetch(code_, operands.streams, trip);
    };
    code_.loop(0, floor_div(line.used, kSquare), take_trip, 1, line.block() / kSquare);
  }

 private:
  /// In the buffer's elements.
  int word_of(int buffer) const { return 4 / byte_size(code_.buffer(buffer).dtype); }
  static Expr row_of(int square, const Expr& row) { return (square * kSquare + row) * kSquare; }

  void move(Kind kind, int square, int buffer, const Expr& start, const Expr& pitch) const {
    if (blocking_.has_instruction) {
      code_.append({ins::Square{kind, {square}, buffer},
                    {},
                    kind == Kind::Clear ? std::vector<Reg>() : std::vector{code_.index(start), code_.index(pitch)}});
      return;
    }
    code_.loop(0, kSquare, [&](const Expr& row) {
      const Expr own = row_of(square, row) + CodeBuilder::lane(kSquare);
      const Expr there = start + row * pitch + CodeBuilder::lane(kSquare * word_of(buffer));
      if (kind == Kind::Store)
        return code_.store(buffer, there, code_.reinterpret(code_.load(registers_, own), code_.buffer(buffer).dtype));
      code_.store(registers_, own,
                  kind == Kind::Clear ? code_.constant(int64_t{0}, {DType::Int32})
                                      : code_.reinterpret(code_.load(buffer, there), DType::Int32));
    });
  }

  void multiply(int sums, int rows, int columns) const {
    const ins::DotWords elements = elements_of(blocking_);
    if (blocking_.has_instruction) {
      code_.append({ins::Square{Kind::Multiply, {sums, rows, columns}, 0, elements}});
      return;
    }
    code_.loop(0, kSquare * kSquare, [&](const Expr& point) {
      const auto [row, step] = divide(point, kSquare);
      const Expr own = row_of(sums, row) + CodeBuilder::lane(kSquare);
      const Reg more = plain_dot(code_, elements, code_.bitcast(code_.load(registers_, own), blocking_.gemm.dtype()),
                                 code_.load(registers_, row_of(rows, row) + step),
                                 code_.load(registers_, row_of(columns, step) + CodeBuilder::lane(kSquare)));
      code_.store(registers_, own, code_.bitcast(more, DType::Int32));
    });
  }

  CodeBuilder& code_;
  const Blocking& blocking_;
  int height_;  ///< in squares
  int width_;
  int registers_;
};

}  // namespace

void multiply_tile(CodeBuilder& code, const Blocking& blocking, const Depth& depth, int vectors,
                   const std::function<Operands(const Expr& group)>& operands_of, int sums, const Expr& first) {
  const auto take_groups = [&](const auto& tile) {
    const auto take = [&](const Expr& group) { tile.take_line(operands_of(group), depth.line); };
    code.loop(0, depth.groups.used, take, 1, depth.groups.block());
  };
  if (!blocking.atom.has_tiles) {
    const VectorTile tile(code, blocking, vectors);
    take_groups(tile);
    return tile.add_to(sums, first);
  }
  const SquareTile tile(code, blocking, vectors);
  tile.move_sums(blocking.depth_blocks() == 1 ? ins::Square::Kind::Clear : ins::Square::Kind::Load, sums, first);
  take_groups(tile);
  tile.move_sums(ins::Square::Kind::Store, sums, first);
}

}  // namespace fusile::cpu
