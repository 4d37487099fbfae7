#include "backend/cpu/schedules/matmul/matmul.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "backend/cpu/schedules/choose.h"
#include "backend/cpu/schedules/tiling.h"
#include "backend/cpu/schedules/transpose/reorder.h"

namespace fusile::cpu {
namespace {

constexpr int kUnroll = 4;
constexpr int64_t kLineElements = kCacheLineBytes / sizeof(float);

/// Some axes as one, cut into blocks.
struct Dimension {
  Dimension(const Body& body, std::vector<int> its_axes, int64_t wanted, int64_t multiple)
      : axes(std::move(its_axes)),
        extent(element_count(extents(body, axes))),
        block(round_up(wanted, multiple)),
        blocks(ceil_div(extent, block)) {}

  /// How much of a block lies within the extent.
  Expr used(const Expr& number) const { return exact_div(extent, block) ? block : min(block, extent - number * block); }

  std::vector<int> axes;
  Expr extent;
  int64_t block;
  Expr blocks;
};

/// One block of a dimension.
struct Span {
  const Dimension& dimension;
  Expr first;
  Expr used;
};

/// Which block, by its number along each dimension.
struct Block {
  Expr outer;
  Expr row;
  Expr column;
  Expr depth;
};

class MatmulWriter {
 public:
  MatmulWriter(const Body& body, const Matmul& how)
      : body_(body),
        how_(how),
        gemm_(find_gemm(body).value()),
        of_rows_(gemm_.operands[1 - how.packed]),
        of_columns_(gemm_.operands[how.packed]),
        lanes_(static_cast<int>(how.lanes)),
        width_(how.lanes * how.vectors),
        rows_(body, of_rows_.axes, how.rows, std::lcm(how.height, how.lanes)),
        columns_(body, of_columns_.axes, how.columns, width_),
        depth_(body, gemm_.depth, how.depth, kLineElements) {
    std::ranges::copy_if(gemm_.outer, std::back_inserter(packed_outer_),
                         [&](int axis) { return (of_columns_.load.axes >> axis & 1) != 0; });
  }

  Lowered lower(const Assumptions& assumptions) {
    Lowered lowered;
    const Code signature = signature_of(body_, assumptions, std::vector(how_.shared, DType::Float32));
    if (how_.shared != 0) {
      const Shape grid{element_count(extents(body_, packed_outer_)), columns_.blocks, depth_.blocks};
      const Expr elements = element_count(grid) * block_elements();
      lowered.scratch.push_back({DType::Float32, elements});
      // Packing an element takes about as long as ten products.
      lowered.launches.push_back(
          make_launch(signature, element_count(grid), 10 * elements, [&](CodeBuilder& code, const Expr& task) {
            const Shape place = unflatten_index(task, grid);
            pack(code, Emitter(body_, code).at(packed_outer_, place[0]), {place[0], 0, place[1], place[2]},
                 shared_buffer(), task * block_elements());
          }));
    }
    const Shape grid{element_count(extents(body_, gemm_.outer)), columns_.blocks, rows_.blocks};
    lowered.launches.push_back(
        make_launch(signature, element_count(grid), body_.points(), [&](CodeBuilder& code, const Expr& task) {
          const Shape place = unflatten_index(task, grid);
          write_task(code, {place[0], place[2], place[1], 0});
        }));
    return lowered;
  }

 private:
  /// Where the packed panels of a block start, as [panel][depth][column].
  struct Panels {
    int buffer;
    Expr start;
  };

  int shared_buffer() const { return static_cast<int>(body_.buffers.size()); }
  int64_t block_elements() const { return columns_.block * depth_.block; }
  Expr panel_count(const Block& block) const { return ceil_div(columns_.used(block.column), width_); }
  static int local(CodeBuilder& code, int64_t elements) {
    return code.allocate(Code::Buffer::Space::Local, DType::Float32, elements);
  }

  void pack(CodeBuilder& code, const Emitter& outer, const Block& block, int buffer, const Expr& start) const {
    const Expr first_column = block.column * columns_.block;
    const Expr first_depth = block.depth * depth_.block;
    const Expr depth = depth_.used(block.depth);
    if (of_columns_.runs_along_depth) {
      const auto read = [&](const Expr& panel, const Expr& column, const Expr& depths) {
        const Emitter at = outer.clamped(columns_.axes, first_column + panel * width_ + column, width_);
        const Reg mask = code.less(first_depth + depths, depth_.extent);
        return code.widen(at.at(depth_.axes, first_depth + depths, mask).value(of_columns_.load.id), lanes_);
      };
      return emit_reorder(code, read, buffer,
                          {columns_.block / width_, width_, depth_.block, 1, panel_count(block), width_, depth, start},
                          lanes_);
    }
    const auto copy_line = [&](const Expr& k) {
      const Emitter line = outer.at(depth_.axes, first_depth + k);
      const auto copy_panel = [&](const Expr& panel) {
        for (int64_t first = 0; first < width_; first += lanes_) {
          const Expr within = first + CodeBuilder::lane(lanes_);
          const Expr column = first_column + panel * width_ + within;
          const Reg mask = exact_div(columns_.extent, width_) ? kNoReg : code.less(column, columns_.extent);
          code.store(buffer, start + (panel * depth_.block + k) * width_ + within,
                     line.at(columns_.axes, column, mask).value(of_columns_.load.id));
        }
      };
      code.loop(0, panel_count(block), copy_panel, 1, columns_.block / width_);
    };
    code.loop(0, depth, copy_line, 1, depth_.block);
  }

  void write_task(CodeBuilder& code, Block block) const {
    Emitter outer = Emitter(body_, code).at(gemm_.outer, block.outer);
    const int sums = local(code, rows_.block * columns_.block);
    if (depth_.blocks != 1) {
      code.loop(0, rows_.block * columns_.block / lanes_, [&](const Expr& vector) {
        code.store(sums, vector * lanes_ + CodeBuilder::lane(lanes_), code.constant(0.0, {DType::Float32}));
      });
    }
    code.loop(0, depth_.blocks, [&](const Expr& number) {
      block.depth = number;
      Panels panels{shared_buffer(), 0};
      if (how_.shared != 0) {
        Shape index;
        for (const int axis : packed_outer_) index.push_back(outer.locate(body_.variable(axis)));
        const Expr matrix = flatten_index(index, extents(body_, packed_outer_));
        panels.start = ((matrix * columns_.blocks + block.column) * depth_.blocks + number) * block_elements();
      } else {
        panels.buffer = local(code, block_elements());
        pack(code, outer, block, panels.buffer, 0);
      }
      code.loop(
          0, ceil_div(rows_.used(block.row), how_.height),
          [&](const Expr& strip) { multiply_strip(code, outer, block, strip, panels, sums); }, 1,
          rows_.block / how_.height);
    });
    finish(code, outer, block, sums);
  }

  using RowReader = std::function<Reg(int row, const Expr& k)>;

  RowReader read_rows(CodeBuilder& code, const Emitter& outer, const Block& block, const Expr& first_row) const {
    const Expr first_depth = block.depth * depth_.block;
    if (of_rows_.runs_along_depth) {
      std::vector<Emitter> rows;
      for (int row = 0; row < how_.height; ++row)
        rows.push_back(outer.clamped(rows_.axes, first_row + row, how_.height));
      return [this, rows, first_depth](int row, const Expr& k) {
        return rows[row].at(depth_.axes, first_depth + k).value(of_rows_.load.id);
      };
    }
    // Each step would touch another cache line, and those may well evict each other.
    const auto pitch = static_cast<int>(std::bit_ceil<uint64_t>(how_.height));
    const int copy = local(code, depth_.block * pitch);
    const Expr row = CodeBuilder::lane(pitch);
    const Emitter rows = outer.at(rows_.axes, first_row + row, code.less(first_row + row, rows_.extent));
    const auto copy_step = [&](const Expr& k) {
      code.store(copy, k * pitch + row, rows.at(depth_.axes, first_depth + k).value(of_rows_.load.id));
    };
    code.loop(0, depth_.used(block.depth), copy_step, 1, depth_.block);
    return [&code, copy, pitch](int number, const Expr& k) { return code.load(copy, k * pitch + number); };
  }

  /// One tile's rows, times each panel.
  void multiply_strip(CodeBuilder& code, const Emitter& outer, const Block& block, const Expr& strip,
                      const Panels& panels, int sums) const {
    const RowReader read = read_rows(code, outer, block, block.row * rows_.block + strip * how_.height);
    const Expr depth = depth_.used(block.depth);
    const auto multiply_tile = [&](const Expr& panel) {
      if (how_.prefetch != 0) prefetch(code, outer, block, strip, panel);
      prefetch_results(code, outer, block, strip * (columns_.block / width_) + panel);
      std::vector<Reg> tile(how_.height * how_.vectors);
      for (Reg& sum : tile) sum = code.variable(code.constant(0.0, {DType::Float32, lanes_}));
      const auto step = [&](const Expr& k) {
        std::vector<Reg> vectors;
        const Expr line = panels.start + (panel * depth_.block + k) * width_ + CodeBuilder::lane(lanes_);
        for (int64_t first = 0; first < width_; first += lanes_)
          vectors.push_back(code.load(panels.buffer, line + first));
        for (int row = 0; row < how_.height; ++row) {
          const Reg scalar = read(row, k);
          for (size_t i = 0; i < vectors.size(); ++i) {
            const Reg sum = tile[row * how_.vectors + i];
            code.write(sum, code.apply(ScalarOp::Fma, {scalar, vectors[i], code.read(sum)}));
          }
        }
      };
      const Expr trips = floor_div(depth, kUnroll);
      code.loop(
          0, trips,
          [&](const Expr& trip) {
            for (int i = 0; i < kUnroll; ++i) step(trip * kUnroll + i);
          },
          1, depth_.block / kUnroll);
      if (!exact_div(depth_.extent, kUnroll)) code.loop(trips * kUnroll, depth, step, 1, depth_.block);

      for (int64_t i = 0; i < std::ssize(tile); ++i) {
        const Expr at = (strip * how_.height + i / how_.vectors) * columns_.block + panel * width_ +
                        i % how_.vectors * lanes_ + CodeBuilder::lane(lanes_);
        const Reg sum = code.read(tile[i]);
        code.store(sums, at, depth_.blocks == 1 ? sum : code.apply(ScalarOp::Add, {code.load(sums, at), sum}));
      }
    };
    code.loop(0, panel_count(block), multiply_tile, 1, columns_.block / width_);
  }

  /// Each tile asks for its share of what the next block will read from memory, which so arrives during arithmetic.
  void prefetch(CodeBuilder& code, const Emitter& outer, const Block& block, const Expr& strip,
                const Expr& panel) const {
    const Expr next_task = floor_div(block.depth + 1, depth_.blocks);
    const Expr next_depth = mod(block.depth + 1, depth_.blocks);
    const auto fetch = [&](const Gemm::Operand& factor, const Expr& position, const Expr& k) {
      const Expr offset =
          outer.at(factor.axes, position).at(depth_.axes, next_depth * depth_.block + k).locate(factor.load.offset);
      code.append({ins::Prefetch{factor.load.buffer}, {}, {code.index(offset)}});
    };
    if (how_.shared != 0 && of_rows_.runs_along_depth) {
      const Expr lines = ceil_div(depth_.block / kLineElements, columns_.block / width_);
      code.loop(0, lines, [&](const Expr& line) {
        for (int row = 0; row < how_.height; ++row) {
          fetch(of_rows_, (block.row + next_task) * rows_.block + strip * how_.height + row,
                (panel * lines + line) * kLineElements);
        }
      });
    } else if (how_.shared == 0 && !of_columns_.runs_along_depth) {
      const Expr steps = ceil_div(depth_.block, std::max<int64_t>(how_.rows / how_.height, 1));
      code.loop(0, steps, [&](const Expr& step) {
        for (int64_t first = 0; first < width_; first += kLineElements) {
          fetch(of_columns_, (block.column + next_task) * columns_.block + panel * width_ + first,
                strip * steps + step);
        }
      });
    }
  }

  /// Likewise for the large tensors that `finish` will touch, whose lines are too short for the hardware to follow.
  void prefetch_results(CodeBuilder& code, const Emitter& outer, const Block& block, const Expr& tile) const {
    const Span across = result_span(block, false);
    const Span along = result_span(block, true);
    const int64_t lines_along = divide_up(along.dimension.block, kLineElements);
    const Expr lines =
        ceil_div(lines_along * across.dimension.block, rows_.block / how_.height * (columns_.block / width_));
    for (const Access& access : accesses(body_)) {
      if ((access.axes & body_.reduced_axes()) != 0 ||
          access.bytes < static_cast<double>(body_.target->core_cache_bytes) || access.offset.mentions(Role::Data))
        continue;
      code.when(code.less(depth_.blocks - 2, block.depth), [&] {
        code.loop(0, lines, [&](const Expr& line) {
          const auto [number, part] = divide(tile * lines + line, lines_along);
          const Expr offset = outer.at(across.dimension.axes, across.first + number)
                                  .at(along.dimension.axes, along.first + part * kLineElements)
                                  .locate(access.offset);
          code.append({ins::Prefetch{access.buffer}, {}, {code.index(offset)}});
        });
      });
    }
  }

  bool transposes_results() const { return gemm_.inner_operand(body_) != how_.packed; }

  /// The block in the dimension that the results' lines lie along, or in the one that they lie across.
  Span result_span(const Block& block, bool along) const {
    const bool is_rows = along == transposes_results();
    const Dimension& dimension = is_rows ? rows_ : columns_;
    const Expr& number = is_rows ? block.row : block.column;
    return {dimension, number * dimension.block, dimension.used(number)};
  }

  /// The rest of the body, in vectors along the dimension that its results are stored along.
  void finish(CodeBuilder& code, Emitter& outer, const Block& block, int sums) const {
    const Span across = result_span(block, false);
    const Span along = result_span(block, true);
    if (transposes_results()) {
      const Matrices matrix{1, rows_.block, columns_.block, 1, 1, rows_.used(block.row), columns_.used(block.column)};
      const int transposed = local(code, matrix.buffer_elements(lanes_));
      const auto read = [&](const Expr& /*matrix*/, const Expr& row, const Expr& columns) {
        return code.load(sums, row * columns_.block + columns);
      };
      emit_reorder(code, read, transposed, matrix, lanes_);
      sums = transposed;
    }
    const Dimension& line = along.dimension;
    const Tiling tiling(body_, line.axes, {std::ssize(line.axes), 1, line.block, lanes_});
    outer.hoist();
    const auto finish_line = [&](const Expr& number) {
      Segment segment{outer.at(across.dimension.axes, across.first + number), 0, along.first, along.used,
                      std::gcd(known_divisor(line.extent), line.block)};
      segment.emitter.hoist();
      tiling.sweep(code, segment, 1, [&](Points& points) {
        points.emitter.bind(gemm_.sum, code.load(sums, number * line.block + points.column - segment.first));
        points.emitter.store_all();
      });
    };
    code.loop(0, across.used, finish_line, 1, across.dimension.block);
  }

  const Body& body_;
  const Matmul& how_;
  const Gemm gemm_;
  const Gemm::Operand& of_rows_;
  const Gemm::Operand& of_columns_;
  int lanes_;
  int64_t width_;  ///< of a tile, and of a panel
  const Dimension rows_;
  const Dimension columns_;
  const Dimension depth_;
  /// The outer axes that the packed factor varies along.
  std::vector<int> packed_outer_;
};

}  // namespace

Lowered lower_matmul(const Bundle& kernel, const Schedule& schedule, const CpuInfo& /*cpu*/) {
  const auto& [body, members, assumptions] = kernel.families[0];
  const auto how = decode<Matmul>(schedule);
  return MatmulWriter(body, how).lower(assumptions);
}

}  // namespace fusile::cpu
