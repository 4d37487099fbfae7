#include "backend/gpu/schedules/matmul/matmul.h"

#include "backend/gpu/schedules/gemv/layout.h"
#include "backend/gpu/schedules/matmul/epilogue.h"
#include "backend/gpu/schedules/matmul/persistent.h"

namespace fusile::gpu {
namespace {

/// With no more steps than this, memory takes the time, so the epilogue's loads start before them.
constexpr int64_t kFewSteps = 4;

class MatmulBlock {
 public:
  MatmulBlock(CodeBuilder& code, const Tiling& tiling, const Expr& entry, const Expr& first_row, const Expr& first_tile)
      : code_(code),
        tiling_(tiling),
        how_(tiling.how),
        first_row_(first_row),
        first_tile_(first_tile),
        tiles_(tiles_from(first_tile)),
        thread_(code.coordinate(ins::Coordinate::Kind::Thread, how_.threads())),
        outer_(Emitter(tiling.gemm.body, code).at(tiling.gemm.outer, entry)),
        product_(code, how_.atom, thread_, SharedFactor(code, tiling.right_sizes()), tiling.columns.rows_are_steps),
        epilogue_(code, tiling, product_, outer_, first_row, mod(thread_, kQuarters)) {
    while (lefts_.size() < tiling.rows.factors.size()) lefts_.emplace_back(code, tiling.left_sizes());
  }

  void run() {
    if (tiling_.has_one_step()) fill_left(0, 0);
    code_.loop(0, ahead(), [&](const Expr& turn) {
      code_.when(code_.less(0, turn), [&] { code_.append({ins::AwaitCopies{ahead()}}); });
      fetch(turn);
    });
    code_.loop(
        0, tiles_, [&](const Expr& tile) { take_tile(tile); }, 1, tiling_.span());
    epilogue_.store_totals();
  }

 private:
  Expr tiles_from(const Expr& first) const {
    const Expr span = tiling_.span();
    return tiling_.gemm.totalled || exact_div(tiling_.column_tiles(), span) ? span
                                                                            : min(span, tiling_.column_tiles() - first);
  }
  /// A depth of 0 has one step of zeros.
  Expr steps() const { return tiling_.has_one_step() ? 1 : max(tiling_.steps(), 1); }
  int ahead() const { return std::max(product_.right().sizes().slots - 1, 1); }
  Expr named(const Expr& value, const Expr& extent) const {
    return value.constant() ? value : code_.name(code_.index(value), extent);
  }

  /// The factor at `position` goes after those before it.
  void fill(const SharedFactor& shared, const Tiling::Side& side, TermId factor, const Expr& first, int64_t count,
            int64_t position, const Expr& step, const Expr& slot) const {
    const auto within = [&](const Emitter& from, std::span<const int> axes, const Expr& at) {
      return from.at(axes, at, code_.less(at, tiling_.gemm.count(axes)));
    };
    const auto at = [&](const Expr& row, const Expr& columns) {
      const auto& [own, steps] = side.rows_are_steps ? std::pair(columns, row) : std::pair(row, columns);
      return within(within(outer_, side.axes, first + own), tiling_.depth, step * how_.depth + steps);
    };
    using Part = SharedFactor::Part;
    shared.fill(
        slot, thread_, factor, at, true,
        side.rows_are_steps ? Part{how_.depth, count, 0, position * count} : Part{count, how_.depth, position * count});
  }

  void fill_left(const Expr& step, const Expr& slot) const {
    for (size_t k = 0; k < lefts_.size(); ++k)
      fill(lefts_[k], tiling_.rows, tiling_.rows.factors[k], first_row_, how_.rows(), 0, step, slot);
  }

  /// Turns count the steps of all the block's tiles.
  void fetch(const Expr& turn) const {
    code_.when(code_.less(turn, tiles_ * steps()), [&] {
      const Division place = tiling_.span() == 1 ? Division{0, turn} : divide(turn, steps());
      const Expr step = steps() == 1 ? 0 : named(place.remainder, steps());
      const Expr tile = named(first_tile_ + place.quotient, tiling_.column_tiles());
      if (!tiling_.has_one_step()) fill_left(step, turn);
      for (int64_t k = 0; k < std::ssize(tiling_.columns.factors); ++k)
        fill(product_.right(), tiling_.columns, tiling_.columns.factors[k], tile * how_.columns, how_.columns, k, step,
             turn);
    });
  }

  /// `sums` is empty at the start of a tile.
  std::vector<Runs> take_step(const Expr& turn, const std::vector<Runs>& sums) const {
    code_.append({ins::AwaitCopies{ahead() - 1}});
    // Past this, all have their copies, and none still reads the slot before.
    code_.append({ins::Barrier{}});
    const bool has_more = product_.right().sizes().slots > 1;
    const bool is_asynchronous = how_.atom == Atom::GroupMma;
    if (has_more && !is_asynchronous) fetch(turn + ahead());
    std::vector<std::function<Runs()>> started;
    for (size_t k = 0; k < lefts_.size(); ++k) {
      started.push_back(product_.start({lefts_[k], tiling_.rows.rows_are_steps, turn}, size_t{2} * how_.tiles, turn,
                                       sums.empty() ? Runs() : sums[k]));
    }
    if (has_more && is_asynchronous) fetch(turn + ahead());
    std::vector<Runs> results;
    for (const auto& await : started) results.push_back(await());
    return results;
  }

  std::vector<Runs> multiply(const Expr& tile) const {
    if (tiling_.has_one_step()) return take_step(tile, {});
    std::vector<RunVariables> variables;
    while (variables.size() < lefts_.size())
      variables.emplace_back(code_, 2 * how_.tiles, tiling_.all_columns() / kUnit);
    const auto read = [&] {
      std::vector<Runs> sums;
      for (const RunVariables& each : variables) sums.push_back(each.read());
      return sums;
    };
    code_.loop(0, steps(), [&](const Expr& step) {
      const std::vector<Runs> sums = take_step(tile * steps() + step, read());
      for (size_t k = 0; k < sums.size(); ++k) variables[k].write(sums[k]);
    });
    return read();
  }

  void take_tile(const Expr& tile) const {
    const Expr first_column = named(first_tile_ + tile, tiling_.column_tiles()) * how_.columns;
    std::optional<TileEpilogue::Points> points;
    if (known_at_most(steps(), kFewSteps)) points = epilogue_.start(first_column);
    const std::vector<Runs> sums = multiply(tile);
    epilogue_.finish(points ? std::move(*points) : epilogue_.start(first_column), sums);
  }

  CodeBuilder& code_;
  const Tiling& tiling_;
  const TiledMatmul& how_;
  const Expr first_row_;
  const Expr first_tile_;
  const Expr tiles_;
  const Expr thread_;
  const Emitter outer_;
  const WarpProduct product_;
  std::vector<SharedFactor> lefts_;
  const TileEpilogue epilogue_;
};

}  // namespace

Lowered lower_matmul(const Bundle& kernel, const Schedule& schedule, const GpuInfo& gpu) {
  const Gemm gemm = find_gemm(kernel.body()).value();
  const Tiling tiling(gemm, decode<TiledMatmul>(schedule));
  const TiledMatmul& how = tiling.how;
  if (how.is_persistent()) return lower_persistent(tiling, kernel.assumptions(), gpu);
  const Expr spans = gemm.totalled ? 1 : ceil_div(tiling.column_tiles(), how.span);
  const int64_t band = std::clamp<int64_t>(spans.range().max, 1, how.band);
  const Shape grid{gemm.count(gemm.outer), ceil_div(spans, band), ceil_div(gemm.count(tiling.rows.axes), how.rows()),
                   band};

  CodeBuilder code(signature_of(gemm.body, kernel.assumptions()));
  const Shape place = unflatten_index(code.coordinate(ins::Coordinate::Kind::Block, element_count(grid)), grid);
  const Expr span = place[1] * band + place[3];
  code.when(code.less(span, spans),
            [&] { MatmulBlock(code, tiling, place[0], place[2] * how.rows(), span * how.span).run(); });
  return {{{.name = "fusile_matmul",
            .code = std::move(code).finish(),
            .blocks = element_count(grid),
            .threads = how.threads(),
            .has_dynamic_shared = true,
            .resident_blocks = how.resident,
            .packs_lanes = true}}};
}

}  // namespace fusile::gpu
