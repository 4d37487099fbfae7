#include "backend/gpu/schedules/gemv/gemv.h"

#include <algorithm>

#include "backend/gpu/schedules/gemv/activations.h"
#include "kernel/patterns/small_integers.h"
#include "support/text.h"

namespace fusile::gpu {
namespace {

class GemvBlock {
 public:
  GemvBlock(const Gemv& gemv, const GemvLayout& layout, CodeBuilder& code)
      : gemv_(gemv),
        layout_(layout),
        how_(layout.how),
        code_(code),
        rows_(gemv.count(gemv.rows)),
        features_(gemv.count(gemv.features)),
        grid_{gemv.count(gemv.outer), ceil_div(features_, layout.features()), ceil_div(rows_, how_.rows)},
        block_(unflatten_index(code.coordinate(ins::Coordinate::Kind::Block, element_count(grid_)), grid_)),
        thread_(code.coordinate(ins::Coordinate::Kind::Thread, layout.threads())),
        team_(floor_div(thread_, kWarpThreads * how_.split)),
        warp_(mod(floor_div(thread_, kWarpThreads), how_.split)),
        group_(mod(floor_div(thread_, kQuarters), kGroups)),
        quarter_(mod(thread_, kQuarters)),
        outer_(Emitter(gemv.body, code).at(gemv.outer, block_[0])),
        activations_(gemv, layout, code, outer_, block_[2] * how_.rows) {}

  Expr blocks() const { return element_count(grid_); }

  void emit() {
    const int64_t per_trip = int64_t{how_.split} * how_.unroll;
    const Expr trips =
        exact_div(layout_.line, layout_.depth_lanes) ? floor_div(layout_.pieces, kQuarters * per_trip) : 0;
    const auto prepare = [&] {
      if (how_.early) code_.append({ins::AwaitLaunch{}});
      activations_.prepare();
    };
    // The first weights are then on their way during the wait and the norms. Unstaged rows need their norms earlier.
    const bool loads_first = known_less(0, trips) && (how_.staged || gemv_.norms.empty());
    if (!loads_first) prepare();
    place_thread();
    code_.loop(0, trips, [&](const Expr& trip) {
      std::vector<Unit> units;
      for (int i = 0; i < how_.unroll; ++i)
        units.push_back(load_unit(trip * per_trip + warp_ * how_.unroll + i, false));
      if (loads_first) code_.when(code_.less(trip, 1), prepare);
      for (Unit& unit : units) multiply(unit);
    });
    const Expr rest = layout_.units() - trips * per_trip;
    if (rest != 0) {
      const auto take_one = [&](const Expr& trip) {
        Unit unit = load_unit(trips * per_trip + trip * how_.split + warp_, true);
        multiply(unit);
      };
      code_.loop(0, ceil_div(rest - warp_, how_.split), take_one, 1, ceil_div(rest, how_.split));
    }
    emit_epilogue(share_sums());
  }

 private:
  /// A thread's piece of the depth, with the weight's loads under way.
  struct Unit {
    GemvLayout::Piece piece;
    /// Along the depth, one for each feature. Across the features, one for each lane of the depth.
    std::vector<Emitter> weights = {};
  };

  /// Within the block.
  Expr feature_of(int number) const {
    const Expr first = team_ * kGroups * layout_.features_of_thread;
    return first + (gemv_.across ? group_ * how_.lanes + number : number * kGroups + group_);
  }
  Expr first_feature() const { return block_[1] * layout_.features(); }

  /// Within the block. With `mma`, a thread has one of each 8 rows.
  Expr row_of(size_t number) const {
    return how_.mma ? static_cast<int64_t>(number) * kGroups + group_ : static_cast<int64_t>(number);
  }

  void place_thread() {
    for (size_t row = 0; row < how_.rows / (how_.mma ? kGroups : 1); ++row)
      of_row_.push_back(activations_.at_row(row_of(row)));
    if (gemv_.across) {
      const Expr position = first_feature() + feature_of(0) + CodeBuilder::lane(how_.lanes);
      of_feature_.push_back(outer_.at(gemv_.features, position, code_.less(position, features_)));
    }
    for (int i = 0; !gemv_.across && i < layout_.features_of_thread; ++i)
      of_feature_.push_back(outer_.clamped(gemv_.features, first_feature() + feature_of(i), layout_.features()));
    const int sums = how_.mma ? layout_.features_of_thread / 2 : layout_.features_of_thread;
    sums_.resize(gemv_.products.size() * of_row_.size() * sums);
    for (Reg& sum : sums_) sum = code_.variable(code_.constant(int64_t{0}, {gemv_.dtype(), how_.mma ? 4 : 1}));
  }

  /// With `mma`, a pair of features has one variable.
  Reg sum_of(size_t product, size_t row, int feature) const {
    const size_t sums = sums_.size() / gemv_.products.size() / of_row_.size();
    return sums_[(product * of_row_.size() + row) * sums + (how_.mma ? feature / 2 : feature)];
  }

  Unit load_unit(const Expr& number, bool may_be_last) {
    Unit unit{layout_.piece(code_, number, quarter_, may_be_last)};
    const GemvLayout::Piece& piece = unit.piece;
    const int lanes = layout_.depth_lanes;
    for (const Emitter& of_feature : of_feature_) {
      const Emitter of_group = of_feature.at(gemv_.groups, piece.group);
      if (!gemv_.across)
        unit.weights.push_back(of_group.at(gemv_.line, piece.first + CodeBuilder::lane(lanes), piece.in_line));
      for (int lane = 0; gemv_.across && lane < lanes; ++lane)
        unit.weights.push_back(of_group.clamped(gemv_.line, piece.first + lane, lanes));
    }
    const std::vector<bool> is_weight = gemv_.weight_terms();
    const AxisSet unrolled = set_of(gemv_.unrolled);
    for (TermId id = 0; id < is_weight.size(); ++id) {
      const Term& term = gemv_.body.terms[id];
      if (!is_weight[id] || term.as<term::Load>() == nullptr || (term.axes & unrolled) != 0) continue;
      for (Emitter& points : unit.weights) points.value(id);
    }
    return unit;
  }

  /// By feature.
  std::vector<Fragment> weights_of(Unit& unit, TermId weight) {
    std::vector<Fragment> fragments(layout_.features_of_thread);
    for (int code = 0; code < layout_.codes; ++code) {
      for (size_t i = 0; i < unit.weights.size(); ++i) {
        const std::vector<Reg> lanes =
            scalars_of(code_, unit.weights[i].at(gemv_.unrolled, code).value(weight), how_.lanes);
        for (size_t lane = 0; lane < lanes.size(); ++lane) fragments[gemv_.across ? lane : i].push_back(lanes[lane]);
      }
    }
    for (Fragment& fragment : fragments) fragment = layout_.masked(code_, fragment, unit.piece);
    return fragments;
  }

  Fragment activations_of(const Unit& unit, size_t row, TermId activation) const {
    return how_.staged ? activations_.load(activation, unit.piece.unit, row_of(row), quarter_)
                       : activations_.compute(activation, unit.piece, of_row_[row]);
  }

  void multiply(Unit& unit) {
    std::map<std::pair<TermId, size_t>, Fragment> activations;
    for (size_t product = 0; product < gemv_.products.size(); ++product) {
      const auto [activation, weight] = layout_.factors(gemv_.products[product]);
      const std::vector<Fragment> weights = weights_of(unit, weight);
      for (size_t row = 0; row < of_row_.size(); ++row) {
        Fragment& right = activations[{activation, row}];
        if (right.empty()) right = activations_of(unit, row, activation);
        for (int feature = 0; feature < layout_.features_of_thread; feature += how_.mma ? 2 : 1) {
          const Reg sum = sum_of(product, row, feature);
          if (how_.mma) add_by_mma(sum, {&weights[feature], &weights[feature + 1], &right});
          for (size_t i = 0; !how_.mma && i < right.size(); ++i)
            multiply_add(code_, sum, right[i], weights[feature][i]);
        }
      }
    }
  }

  void add_by_mma(Reg sum, const std::array<const Fragment*, 3>& fragments) {
    const Reg zero = code_.constant(0.0, {gemv_.narrow_dtype.value()});
    for (size_t first = 0; first < fragments[0]->size(); first += 4) {
      std::vector<Reg> operands;
      for (const Fragment* fragment : fragments) {
        for (size_t i = first; i < first + 4; ++i) operands.push_back(i < fragment->size() ? (*fragment)[i] : zero);
      }
      std::ranges::copy(scalars_of(code_, code_.read(sum), 4), std::back_inserter(operands));
      code_.write(sum, code_.append({ins::Mma{}, code_.type(sum), operands}));
    }
  }

  Expr shared_at(size_t product, const Expr& warp, const Expr& row, const Expr& feature) const {
    return ((static_cast<int64_t>(product) * how_.split + warp) * how_.rows + row) * layout_.features() + feature;
  }

  /// Returns the buffer of all warps' sums.
  int share_sums() {
    const int buffer =
        code_.allocate(Code::Buffer::Space::Shared, gemv_.dtype(), shared_at(gemv_.products.size(), 0, 0, 0).hint());
    for (size_t product = 0; product < gemv_.products.size(); ++product) {
      for (int row = 0; row < of_row_.size(); ++row) {
        for (int feature = 0; feature < layout_.features_of_thread; ++feature) {
          Reg sum = code_.read(sum_of(product, row, feature));
          for (int i = 0; how_.mma && i < 2; ++i) {
            code_.store(buffer, shared_at(product, warp_, row * kGroups + 2 * quarter_ + i, feature_of(feature)),
                        code_.shuffle({sum}, {feature % 2 * 2 + i}));
          }
          if (how_.mma) continue;
          for (const int distance : {1, 2})
            sum =
                code_.apply(ScalarOp::Add, {sum, code_.append({ins::WarpExchange{distance}, code_.type(sum), {sum}})});
          code_.store(buffer, shared_at(product, warp_, row, feature_of(feature)), sum, code_.less(quarter_, 1));
        }
      }
    }
    code_.append({ins::Barrier{}});
    return buffer;
  }

  /// A thread for each result.
  void emit_epilogue(int sums) {
    const int64_t rows = layout_.live_rows;
    code_.loop(0, divide_up(rows * layout_.features(), layout_.threads()), [&](const Expr& step) {
      const Division place = divide(step * layout_.threads() + thread_, layout_.features());
      const Expr& row = place.quotient;
      const Expr feature = first_feature() + place.remainder;
      const Reg has_row = code_.both(code_.less(row, rows), code_.less(block_[2] * how_.rows + row, rows_));
      code_.when(code_.both(has_row, code_.less(feature, features_)), [&] {
        Emitter point = activations_.at_row(row).at(gemv_.features, feature);
        for (size_t product = 0; product < gemv_.products.size(); ++product) {
          std::vector<Reg> parts(how_.split);
          for (int warp = 0; warp < how_.split; ++warp)
            parts[warp] = code_.load(sums, shared_at(product, warp, row, place.remainder));
          point.bind(gemv_.products[product].sum, code_.combine_all(ScalarOp::Add, parts));
        }
        point.store_all();
      });
    });
  }

  const Gemv& gemv_;
  const GemvLayout& layout_;
  const GemvKnobs& how_;
  CodeBuilder& code_;
  const Expr rows_;
  const Expr features_;
  const Shape grid_;  ///< outer, features and rows
  const Shape block_;
  const Expr thread_;
  const Expr team_;
  const Expr warp_;  ///< within its team
  const Expr group_;
  const Expr quarter_;
  const Emitter outer_;

  GemvActivations activations_;
  std::vector<Emitter> of_row_;
  std::vector<Emitter> of_feature_;
  std::vector<Reg> sums_;
};

}  // namespace

Lowered lower_gemv(const Bundle& kernel, const Schedule& schedule, const GpuInfo& gpu) {
  const auto first = decode<GemvKnobs>(schedule);
  Lowered lowered;
  if (!kernel.is_single()) lowered.dispatch = {kWarpThreads * first.split * first.teams, first.table_words, false};
  for (const Bundle::Family& family : kernel.families) {
    Gemv gemv = find_gemv(family.body).value();
    GemvKnobs how = lowered.launches.empty() ? first : gemv_knobs_beside(first, gemv, gpu);
    GemvLayout layout(gemv, how, gpu);
    if (!layout.fits) {
      std::tie(how.lanes, how.tiles, how.mma) = std::tuple(2, 1, false);
      layout = GemvLayout(gemv, how, gpu);
    }
    if (!layout.how.mma) skip_exact_roundings(gemv.body);
    CodeBuilder code(signature_of(gemv.body, family.assumptions));
    GemvBlock block(gemv, layout, code);
    block.emit();
    const std::string name = lowered.dispatch ? text("family", lowered.launches.size()) : "fusile_gemv";
    lowered.launches.push_back(
        {name, std::move(code).finish(), block.blocks(), layout.threads(), 1, true, layout.how.resident, true});
    if (lowered.dispatch) lowered.dispatch->units.push_back(block.blocks());
    // The dispatcher takes the first family's bounds.
    lowered.launches[0].resident_blocks = std::min(lowered.launches[0].resident_blocks, layout.how.resident);
  }
  return lowered;
}

}  // namespace fusile::gpu
