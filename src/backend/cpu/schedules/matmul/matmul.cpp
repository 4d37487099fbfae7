#include "backend/cpu/schedules/matmul/matmul.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "backend/cpu/schedules/choose.h"
#include "backend/cpu/schedules/matmul/epilogue.h"
#include "backend/cpu/schedules/matmul/micro_kernel.h"
#include "kernel/patterns/small_integers.h"

namespace fusile::cpu {
namespace {

/// Packing an element takes about as long as so many products.
constexpr int64_t kWorkOfPacking = 10;

class MatmulWriter {
 public:
  MatmulWriter(const Gemm& gemm, const Matmul& how, const CpuInfo& cpu)
      : gemm_(gemm), how_(how), blocking_(gemm, how, cpu) {
    AxisSet varying = 0;
    for (const Gemm::Product& product : gemm.products) {
      const Gemm::Factor& factor = product.factors[blocking_.of_columns];
      varying |= gemm.body.terms[factor.value].axes;
      packed_.emplace(factor.value, product);
    }
    std::ranges::copy_if(gemm.outer, std::back_inserter(packed_outer_),
                         [&](int axis) { return (varying >> axis & 1) != 0; });
  }

  Lowered lower(const Assumptions& assumptions) {
    Lowered lowered;
    const bool is_shared = how_.shared == Matmul::kPackedOnce;
    const Code signature =
        signature_of(gemm_.body, assumptions, std::vector(is_shared ? packed_.size() : 0, blocking_.word_dtype()));
    if (is_shared) {
      const Shape grid{gemm_.count(packed_outer_), blocking_.columns.blocks, blocking_.depth_blocks()};
      const Expr elements = element_count(grid) * blocking_.packed_elements();
      lowered.scratch.assign(packed_.size(), {blocking_.word_dtype(), elements});
      lowered.launches.push_back(make_launch(
          signature, element_count(grid), kWorkOfPacking * elements, [&](CodeBuilder& code, const Expr& task) {
            const Shape place = unflatten_index(task, grid);
            for (const auto& [value, product] : packed_) {
              pack_columns(code, blocking_, product, Emitter(gemm_.body, code).at(packed_outer_, place[0]),
                           {blocking_.columns, place[1]}, blocking_.depth(place[2]),
                           {scratch_of(value), task * blocking_.packed_elements()});
            }
          }));
    }
    const Shape grid = blocking_.grid();
    const Expr points = gemm_.body.points() * std::ssize(gemm_.products);
    // Totals are along the rows, so a task has all of those.
    const Expr blocks = gemm_.totalled ? grid[2] : 1;
    const Expr tasks = grid[0] * grid[1] * (gemm_.totalled ? 1 : grid[2]);
    const auto write_task = [&](CodeBuilder& code, const Expr& task) {
      const auto block_at = [&](const Shape& place) {
        const auto [rows, columns] = blocking_.spans_at(place);
        return Block{Emitter(gemm_.body, code).at(gemm_.outer, place[0]), rows, columns};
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

  int scratch_of(TermId factor) const {
    return static_cast<int>(gemm_.body.buffers.size() + std::distance(packed_.begin(), packed_.find(factor)));
  }

  void write_block(CodeBuilder& code, const Block& block, Epilogue& epilogue, const Later& later) const {
    std::vector<int> sums;
    for (const Gemm::Product& product : gemm_.products) {
      sums.push_back(local(code, gemm_.dtype(),
                           keeps_one_strip() ? how_.height * blocking_.columns.block : blocking_.sum_elements()));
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
                 code.constant(int64_t{0}, {gemm_.dtype()}));
    });
    code.loop(0, depth_blocks, [&](const Expr& number) {
      const Depth depth = blocking_.depth(number);
      const Next next{later(floor_div(number + 1, depth_blocks)), blocking_.depth(mod(number + 1, depth_blocks))};
      const PanelReader columns = prepare_columns(code, product, block, depth);
      const auto at_the_end = [&](const std::function<void()>& work) {
        if (sums.size() == gemm_.products.size()) code.when(code.less(depth_blocks - 2, number), work);
      };
      const auto multiply_strip = [&](const Expr& strip, const StripReader& rows) {
        const Expr first_sum = keeps_one_strip() ? 0 : strip * how_.height * blocking_.columns.block;
        for_each_panel(code, block.columns, [&](const Expr& panel, int count, bool is_whole) {
          at_the_end([&] { prefetch_for_epilogue(code, blocking_, block, strip, panel); });
          const auto operands_of = [&](const Expr& group) {
            return Operands{rows(group), columns(panel, group, is_whole),
                            streams_of(product, next, strip, panel, group)};
          };
          multiply_tile(code, blocking_, depth, count, operands_of, sums.back(), first_sum + panel * blocking_.width);
        });
        if (!blocking_.transposes_results()) at_the_end([&] { epilogue.finish_strip(block, strip, sums, first_sum); });
      };
      for_each_strip(code, blocking_, product, block, depth, multiply_strip);
    });
  }

  /// A last panel that is short has a tile of its own, with fewer vectors, or with masks if it is read in place. Where
  /// the number of columns is symbolic, there is such a tile for each number of vectors that may be left.
  void for_each_panel(CodeBuilder& code, const Span& columns,
                      const std::function<void(const Expr& panel, int vectors, bool is_whole)>& visit) const {
    const Expr& extent = blocking_.columns.extent;
    const bool needs_masks = how_.shared == Matmul::kInPlace;
    const Expr vectors = ceil_div(columns.used, blocking_.lanes);
    const Expr whole = needs_masks ? floor_div(columns.used, blocking_.width) : floor_div(vectors, how_.vectors);
    code.loop(
        0, whole, [&](const Expr& panel) { visit(panel, static_cast<int>(how_.vectors), true); }, 1,
        blocking_.panels());
    const Expr left = vectors - whole * how_.vectors;
    for (const int64_t rest : possible_rests()) {
      if (rest == how_.vectors && !needs_masks) continue;
      code.when(code.both(code.less(rest - 1, left), code.less(left, rest + 1)), [&] {
        const Expr last = extent.constant() ? extent.hint() / blocking_.width % blocking_.panels()
                                            : code.name(code.index(whole), blocking_.panels());
        visit(last, static_cast<int>(rest), false);
      });
    }
  }

  /// The numbers of vectors that a short panel may have.
  std::set<int64_t> possible_rests() const {
    const Expr& extent = blocking_.columns.extent;
    const int64_t width = blocking_.width;
    const int64_t step = extent.constant() ? width : std::gcd(known_divisor(extent), width);
    std::set<int64_t> rests;
    for (int64_t left = extent.constant().value_or(0) % width; left < width && left <= extent.range().max;
         left += step) {
      if (left > 0) rests.insert(divide_up(left, blocking_.lanes));
    }
    return rests;
  }

  bool keeps_one_strip() const {
    return has_one_depth_block() && gemm_.products.size() == 1 && !blocking_.transposes_results();
  }
  bool has_one_depth_block() const { return blocking_.depth_blocks() == 1; }

  PanelReader prepare_columns(CodeBuilder& code, const Gemm::Product& product, const Block& block,
                              const Depth& depth) const {
    if (how_.shared == Matmul::kInPlace && has_columns_in_place(gemm_, blocking_.atom, blocking_.of_columns))
      return read_columns_in_place(code, blocking_, product, block, depth);
    if (how_.shared == Matmul::kPackedOnce)
      return read_panels(code, blocking_, shared_panels(product.factors[blocking_.of_columns], block, depth));
    const Panels own{local(code, blocking_.word_dtype(), blocking_.packed_elements()), 0};
    pack_columns(code, blocking_, product, block.outer, block.columns, depth, own);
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
    if (blocking_.has_rows_outside() || rows.load.bytes > cache / 2)
      streams = fetch_factor(blocking_, rows, true, next.block, next.depth, tile);
    if (blocking_.has_rows_outside() && columns.load.bytes <= cache / 2) return streams;
    const std::vector<Stream> more = how_.shared == Matmul::kPackedOnce
                                         ? fetch_panels(blocking_, shared_panels(columns, next.block, next.depth), tile)
                                         : fetch_factor(blocking_, columns, false, next.block, next.depth, tile);
    streams.insert(streams.end(), more.begin(), more.end());
    return streams;
  }

  const Gemm& gemm_;
  const Matmul& how_;
  const Blocking blocking_;
  /// The distinct factors that give columns, each with a product of it, and the outer axes that they vary along.
  std::map<TermId, Gemm::Product> packed_;
  std::vector<int> packed_outer_;
};

}  // namespace

Lowered lower_matmul(const Bundle& kernel, const Schedule& schedule, const CpuInfo& cpu) {
  Gemm gemm = find_gemm(kernel.body()).value();
  fold_integers(gemm.body);
  skip_exact_roundings(gemm.body);
  return MatmulWriter(gemm, decode<Matmul>(schedule), cpu).lower(kernel.assumptions());
}

}  // namespace fusile::cpu
