#include "backend/cpu/schedules/matmul/matmul.h"

#include <algorithm>
#include <map>

#include "backend/cpu/schedules/choose.h"
#include "backend/cpu/schedules/matmul/epilogue.h"
#include "backend/cpu/schedules/matmul/packing.h"
#include "backend/cpu/schedules/matmul/prefetching.h"
#include "kernel/patterns/small_integers.h"

namespace fusile::cpu {
namespace {

/// Packing an element takes about as long as so many products.
constexpr int64_t kWorkOfPacking = 10;

class MatmulWriter {
 public:
  MatmulWriter(const Gemm& gemm, const Matmul& how) : gemm_(gemm), how_(how), blocking_(gemm, how) {
    AxisSet varying = 0;
    for (const Gemm::Product& product : gemm.products) {
      const Gemm::Factor& factor = product.factors[blocking_.of_columns];
      varying |= gemm.body.terms[factor.value].axes;
      packed_.emplace(factor.value, factor);
    }
    std::ranges::copy_if(gemm.outer, std::back_inserter(packed_outer_),
                         [&](int axis) { return (varying >> axis & 1) != 0; });
  }

  Lowered lower(const Assumptions& assumptions) {
    Lowered lowered;
    const bool is_shared = how_.shared == Matmul::kPackedOnce;
    const Code signature =
        signature_of(gemm_.body, assumptions, std::vector(is_shared ? packed_.size() : 0, DType::Float32));
    if (is_shared) {
      const Shape grid{gemm_.count(packed_outer_), blocking_.columns.blocks, blocking_.depth_blocks()};
      const Expr elements = element_count(grid) * blocking_.packed_elements();
      lowered.scratch.assign(packed_.size(), {DType::Float32, elements});
      lowered.launches.push_back(make_launch(
          signature, element_count(grid), kWorkOfPacking * elements, [&](CodeBuilder& code, const Expr& task) {
            const Shape place = unflatten_index(task, grid);
            for (const auto& [value, factor] : packed_) {
              pack_columns(code, blocking_, factor, Emitter(gemm_.body, code).at(packed_outer_, place[0]),
                           {blocking_.columns, place[1]}, blocking_.depth(place[2]),
                           {scratch_of(value), task * blocking_.packed_elements()});
            }
          }));
    }
    const Dimension& major = has_rows_outside() ? blocking_.rows : blocking_.columns;
    const Dimension& minor = has_rows_outside() ? blocking_.columns : blocking_.rows;
    const Shape grid{gemm_.count(gemm_.outer), major.blocks, minor.blocks};
    const Expr points = gemm_.body.points() * std::ssize(gemm_.products);
    // Totals are along the rows, so a task has all of those.
    const Expr blocks = gemm_.totalled ? minor.blocks : 1;
    const Expr tasks = grid[0] * grid[1] * (gemm_.totalled ? 1 : minor.blocks);
    const auto write_task = [&](CodeBuilder& code, const Expr& task) {
      const auto block_at = [&](Shape place) {
        if (!has_rows_outside()) std::swap(place[1], place[2]);
        return Block{Emitter(gemm_.body, code).at(gemm_.outer, place[0]),
                     {blocking_.rows, place[1]},
                     {blocking_.columns, place[2]}};
      };
      const auto block_of = [&](const Expr& number) { return block_at(unflatten_index(number, grid)); };
      Epilogue epilogue(code, blocking_);
      code.loop(0, blocks, [&](const Expr& number) {
        const Expr own = task * blocks + number;
        write_block(code, block_of(own), epilogue, [&](const Expr& step) {
          return block_of(code.name(code.index(min(own + step, element_count(grid) - 1)), element_count(grid)));
        });
      });
      if (gemm_.totalled) epilogue.store_totals(block_at({floor_div(task, grid[1]), mod(task, grid[1]), 0}));
    };
    lowered.launches.push_back(make_launch(signature, tasks, points, write_task));
    return lowered;
  }

 private:
  /// The block that comes so many after this one.
  using Later = std::function<Block(const Expr& tasks)>;
  /// The block of the depth that comes next, perhaps in the next task.
  struct Next {
    Block block;
    Depth depth;
  };

  /// Consecutive tasks share the larger factor, which then comes from memory once, and to one thread.
  bool has_rows_outside() const {
    return !gemm_.totalled &&
           gemm_.factor(blocking_.of_rows).load.bytes > gemm_.factor(blocking_.of_columns).load.bytes;
  }

  int scratch_of(TermId factor) const {
    return static_cast<int>(gemm_.body.buffers.size() + std::distance(packed_.begin(), packed_.find(factor)));
  }

  void write_block(CodeBuilder& code, const Block& block, Epilogue& epilogue, const Later& later) const {
    std::vector<int> sums;
    for (const Gemm::Product& product : gemm_.products) {
      sums.push_back(
          local_floats(code, keeps_one_strip() ? how_.height * blocking_.columns.block : blocking_.sum_elements()));
      sum_block(code, product, block, epilogue, later, sums);
    }
    epilogue.finish_block(block, sums);
  }

  /// Into the last of `sums`. Unless results are transposed, a strip is finished as soon as it has all its sums, so
  /// that its stores drain during the next one's arithmetic.
  void sum_block(CodeBuilder& code, const Gemm::Product& product, const Block& block, Epilogue& epilogue,
                 const Later& later, std::span<const int> sums) const {
    const Expr depth_blocks = blocking_.depth_blocks();
    const int64_t vectors =
        has_one_depth_block() ? 0 : blocking_.rows.block * blocking_.columns.block / blocking_.lanes;
    code.loop(0, vectors, [&](const Expr& vector) {
      code.store(sums.back(), vector * blocking_.lanes + CodeBuilder::lane(blocking_.lanes),
                 code.constant(0.0, {DType::Float32}));
    });
    code.loop(0, depth_blocks, [&](const Expr& number) {
      const Depth depth = blocking_.depth(number);
      const Next next{later(floor_div(number + 1, depth_blocks)), blocking_.depth(mod(number + 1, depth_blocks))};
      const PanelReader columns = prepare_columns(code, product.factors[blocking_.of_columns], block, depth);
      const auto at_the_end = [&](const std::function<void()>& work) {
        if (sums.size() == gemm_.products.size()) code.when(code.less(depth_blocks - 2, number), work);
      };
      const auto multiply_strip = [&](const Expr& strip, const StripReader& rows) {
        const Expr first_sum = keeps_one_strip() ? 0 : strip * how_.height * blocking_.columns.block;
        for_each_panel(code, block.columns, [&](const Expr& panel, int count) {
          at_the_end([&] { prefetch_for_epilogue(code, blocking_, block, strip, panel); });
          const auto operands_of = [&](const Expr& group) {
            return Operands{rows(group), columns(panel, group), streams_of(product, next, strip, panel, group)};
          };
          add_tile(code, sum_tile(code, depth, count, operands_of), sums.back(), first_sum + panel * blocking_.width);
        });
        if (!blocking_.transposes_results()) at_the_end([&] { epilogue.finish_strip(block, strip, sums, first_sum); });
      };
      for_each_strip(code, blocking_, product.factors[blocking_.of_rows], block, depth, multiply_strip);
    });
  }

  /// A last panel that is short has a tile of its own, with fewer vectors.
  void for_each_panel(CodeBuilder& code, const Span& columns,
                      const std::function<void(const Expr& panel, int vectors)>& visit) const {
    const int64_t rest =
        divide_up(blocking_.columns.extent.constant().value_or(0) % blocking_.width, blocking_.lanes) % how_.vectors;
    const Expr whole = rest == 0 ? ceil_div(columns.used, blocking_.width) : floor_div(columns.used, blocking_.width);
    code.loop(
        0, whole, [&](const Expr& panel) { visit(panel, static_cast<int>(how_.vectors)); }, 1, blocking_.panels());
    if (rest == 0) return;
    const int64_t last = blocking_.columns.extent.hint() / blocking_.width % blocking_.panels();
    code.when(code.less(blocking_.columns.blocks - 2, columns.number), [&] { visit(last, static_cast<int>(rest)); });
  }

  bool keeps_one_strip() const {
    return has_one_depth_block() && gemm_.products.size() == 1 && !blocking_.transposes_results();
  }
  bool has_one_depth_block() const { return blocking_.depth_blocks() == 1; }

  PanelReader prepare_columns(CodeBuilder& code, const Gemm::Factor& factor, const Block& block,
                              const Depth& depth) const {
    if (how_.shared == Matmul::kInPlace) return read_columns_in_place(code, blocking_, factor, block, depth);
    if (how_.shared == Matmul::kPackedOnce) return read_panels(code, blocking_, shared_panels(factor, block, depth));
    const Panels own{local_floats(code, blocking_.packed_elements()), 0};
    pack_columns(code, blocking_, factor, block.outer, block.columns, depth, own);
    return read_panels(code, blocking_, own);
  }

  Panels shared_panels(const Gemm::Factor& factor, Block block, const Depth& depth) const {
    Shape index;
    for (const int axis : packed_outer_) index.push_back(block.outer.locate(gemm_.body.variable(axis)));
    const Shape place{flatten_index(index, extents(gemm_.body, packed_outer_)), block.columns.number, depth.line.number,
                      depth.groups.number};
    const Shape grid{gemm_.count(packed_outer_), blocking_.columns.blocks, blocking_.line.blocks,
                     blocking_.groups.blocks};
    return {scratch_of(factor.value), flatten_index(place, grid) * blocking_.packed_elements()};
  }

  /// Each tile asks for its share of what the next block will read from memory, which so arrives during arithmetic.
  std::vector<Stream> streams_of(const Gemm::Product& product, const Next& next, const Expr& strip, const Expr& panel,
                                 const Expr& group) const {
    std::vector<Stream> streams;
    if (how_.prefetch == 0) return streams;
    const Tile tile{strip, panel, group};
    const auto cache = static_cast<double>(gemm_.body.target->core_cache_bytes);
    const Gemm::Factor& rows = product.factors[blocking_.of_rows];
    const Gemm::Factor& columns = product.factors[blocking_.of_columns];
    if (has_rows_outside() || rows.load.bytes > cache / 2)
      streams = fetch_factor(blocking_, rows, true, next.block, next.depth, tile);
    if (has_rows_outside() && columns.load.bytes <= cache / 2) return streams;
    const std::vector<Stream> more = how_.shared == Matmul::kPackedOnce
                                         ? fetch_panels(blocking_, shared_panels(columns, next.block, next.depth), tile)
                                         : fetch_factor(blocking_, columns, false, next.block, next.depth, tile);
    streams.insert(streams.end(), more.begin(), more.end());
    return streams;
  }

  struct Operands {
    LineReader rows;
    LineReader columns;
    std::vector<Stream> streams;
  };

  /// The variables of a tile, as [row][vector].
  using Sums = std::vector<std::vector<Reg>>;

  /// The micro-kernel.
  Sums sum_tile(CodeBuilder& code, const Depth& depth, int count,
                const std::function<Operands(const Expr& group)>& operands_of) const {
    Sums tile(how_.height, std::vector<Reg>(count));
    for (std::vector<Reg>& row : tile) {
      for (Reg& sum : row) sum = code.variable(code.constant(0.0, {DType::Float32, blocking_.lanes}));
    }
    const auto take_group = [&](const Expr& group) {
      const Operands operands = operands_of(group);
      const auto take_step = [&](const Expr& step) {
        std::vector<Reg> vectors(count);
        for (int i = 0; i < count; ++i) vectors[i] = operands.columns(i, step);
        for (int row = 0; row < how_.height; ++row) {
          const Reg scalar = operands.rows(row, step);
          for (int i = 0; i < count; ++i) {
            const Reg sum = tile[row][i];
            const Reg more = code.apply(ScalarOp::Fma, {scalar, vectors[i], code.read(sum)});
            code.write(sum, code.append({ins::Pin{}, code.type(more), {more}}));
          }
        }
      };
      const auto take_trip = [&](const Expr& trip) {
        for (int i = 0; i < kUnroll; ++i) take_step(trip * kUnroll + i);
        for (const auto& [buffer, offset] : operands.streams)
          code.append({ins::Prefetch{buffer}, {}, {code.index(offset(trip))}});
      };
      const Expr trips = floor_div(depth.line.used, kUnroll);
      code.loop(0, trips, take_trip, 1, depth.line.block() / kUnroll);
      if (!exact_div(blocking_.line.extent, kUnroll))
        code.loop(trips * kUnroll, depth.line.used, take_step, 1, depth.line.block());
    };
    code.loop(0, depth.groups.used, take_group, 1, depth.groups.block());
    return tile;
  }

  void add_tile(CodeBuilder& code, const Sums& tile, int sums, const Expr& first) const {
    for (int64_t row = 0; row < how_.height; ++row) {
      for (int64_t i = 0; i < std::ssize(tile[row]); ++i) {
        const Expr at =
            first + row * blocking_.columns.block + i * blocking_.lanes + CodeBuilder::lane(blocking_.lanes);
        const Reg sum = code.read(tile[row][i]);
        code.store(sums, at, has_one_depth_block() ? sum : code.apply(ScalarOp::Add, {code.load(sums, at), sum}));
      }
    }
  }

  const Gemm& gemm_;
  const Matmul& how_;
  const Blocking blocking_;
  /// The distinct factors that give columns, and the outer axes that they vary along.
  std::map<TermId, Gemm::Factor> packed_;
  std::vector<int> packed_outer_;
};

}  // namespace

Lowered lower_matmul(const Bundle& kernel, const Schedule& schedule, const CpuInfo& /*cpu*/) {
  Gemm gemm = find_gemm(kernel.body()).value();
  fold_integers(gemm.body);
  skip_exact_roundings(gemm.body);
  return MatmulWriter(gemm, decode<Matmul>(schedule)).lower(kernel.assumptions());
}

}  // namespace fusile::cpu
