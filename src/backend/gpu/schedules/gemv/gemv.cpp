#include "backend/gpu/schedules/gemv/gemv.h"

#include <algorithm>
#include <bit>

#include "backend/gpu/schedules/reduction/thread_group.h"
#include "kernel/patterns/small_integers.h"
#include "support/text.h"

namespace fusile::gpu {
namespace {

/// As in `ins::Mma`.
constexpr int kGroups = 8;
constexpr int kQuarters = 4;
constexpr int kNormLanes = 8;

/// The lanes of a vector, which cost a GPU nothing to take apart.
std::vector<Reg> scalars_of(CodeBuilder& code, Reg vector, int lanes) {
  std::vector<Reg> scalars(lanes, vector);
  for (int lane = 0; lane < lanes && code.type(vector).lanes > 1; ++lane)
    scalars[lane] = code.shuffle({vector}, {lane});
  return scalars;
}

/// How the work is cut, with the knobs brought within what the body and the device allow.
struct Layout {
  Layout(const Gemv& gemv, const GemvKnobs& knobs, const GpuInfo& gpu) : how(knobs) {
    how.mma &= gemv.narrow_dtype && gpu.architecture >= 80;
    how.early &= gpu.starts_kernels_early;
    how.resident = std::clamp(gpu.threads_per_multiprocessor / threads(), 1, how.resident);
    features_of_thread = gemv.across ? how.lanes : 2 * how.tiles;
    codes = static_cast<int>(gemv.count(gemv.unrolled).hint());
    depth_lanes = gemv.across ? static_cast<int>(std::bit_ceil<unsigned>(divide_up(4, codes))) : how.lanes;
    const auto shared_bytes = [&] {
      return std::ssize(gemv.products) * how.split * how.rows * features() * byte_size(gemv.dtype());
    };
    const int step = how.mma ? kGroups : 1;
    how.rows =
        static_cast<int>(divide_up(std::clamp<int64_t>(gemv.count(gemv.rows).range().max, 1, how.rows), step)) * step;
    while (how.rows > step && shared_bytes() > gpu.shared_bytes - kMaxSharedBytes / 8) how.rows -= step;
    fits = shared_bytes() <= gpu.shared_bytes - kMaxSharedBytes / 8;
  }

  int features() const { return how.teams * kGroups * features_of_thread; }  ///< of a block
  int threads() const { return kWarpThreads * how.split * how.teams; }

  GemvKnobs how;
  int features_of_thread;
  int codes;        ///< the points of the unrolled axes
  int depth_lanes;  ///< how much of the line a thread has in one unit
  bool fits;
};

class GemvBlock {
 public:
  GemvBlock(const Gemv& gemv, const Layout& layout, CodeBuilder& code)
      : gemv_(gemv),
        layout_(layout),
        how_(layout.how),
        code_(code),
        rows_(gemv.count(gemv.rows)),
        features_(gemv.count(gemv.features)),
        line_(gemv.count(gemv.line)),
        pieces_(gemv.count(gemv.groups) * ceil_div(line_, layout.depth_lanes)),
        grid_{gemv.count(gemv.outer), ceil_div(features_, layout.features()), ceil_div(rows_, how_.rows)},
        block_(unflatten_index(code.coordinate(ins::Coordinate::Kind::Block, element_count(grid_)), grid_)),
        thread_(code.coordinate(ins::Coordinate::Kind::Thread, layout.threads())),
        team_(floor_div(thread_, kWarpThreads * how_.split)),
        warp_(mod(floor_div(thread_, kWarpThreads), how_.split)),
        group_(mod(floor_div(thread_, kQuarters), kGroups)),
        quarter_(mod(thread_, kQuarters)),
        outer_(Emitter(gemv.body, code).at(gemv.outer, block_[0])) {}

  Expr blocks() const { return element_count(grid_); }

  void emit() {
    if (how_.early) code_.append({ins::AwaitLaunch{}});
    for (const std::vector<TermId>& pass : gemv_.norms) emit_norms(pass);
    place_thread();
    const int64_t per_trip = int64_t{how_.split} * how_.unroll;
    const Expr trips = exact_div(line_, layout_.depth_lanes) ? floor_div(pieces_, kQuarters * per_trip) : 0;
    code_.loop(0, trips, [&](const Expr& trip) {
      std::vector<Unit> units;
      for (int i = 0; i < how_.unroll; ++i) units.push_back(load_unit(trip * per_trip + warp_ * how_.unroll + i, true));
      for (Unit& unit : units) multiply(unit);
    });
    const Expr rest = ceil_div(pieces_, kQuarters) - trips * per_trip;
    const bool is_whole = exact_div(line_, layout_.depth_lanes) && exact_div(pieces_, kQuarters);
    if (rest != 0) {
      const auto take_one = [&](const Expr& trip) {
        Unit unit = load_unit(trips * per_trip + trip * how_.split + warp_, is_whole);
        multiply(unit);
      };
      code_.loop(0, ceil_div(rest - warp_, how_.split), take_one, 1, ceil_div(rest, how_.split));
    }
    emit_epilogue(share_sums());
  }

 private:
  /// A thread's piece of the depth, with the weight's loads under way.
  struct Unit {
    Expr group;
    Expr first;  ///< along the line
    Reg mask;    ///< of the depth's lanes
    /// Along the depth, one for each feature. Across the features, one for each lane of the depth.
    std::vector<Emitter> weights = {};
  };
  /// A factor at a unit's points, as [code][lane].
  using Fragment = std::vector<Reg>;

  int shared(DType dtype, int64_t elements) { return code_.allocate(Code::Buffer::Space::Shared, dtype, elements); }

  /// Within the block.
  Expr feature_of(int number) const {
    const Expr first = team_ * kGroups * layout_.features_of_thread;
    return first + (gemv_.across ? group_ * how_.lanes + number : number * kGroups + group_);
  }
  Expr first_feature() const { return block_[1] * layout_.features(); }

  Emitter at_row(const Expr& within) {
    Emitter result = outer_.clamped(gemv_.rows, block_[2] * how_.rows + within, how_.rows);
    for (const auto& [norm, buffer] : totals_) result.bind(norm, code_.load(buffer, rows_ == 1 ? 0 : within));
    return result;
  }

  /// The block's threads form a team for each row.
  void emit_norms(std::span<const TermId> pass) {
    const int64_t rows = std::min<int64_t>(rows_.range().max, how_.rows);
    const auto teams = static_cast<int>(std::bit_ceil<uint64_t>(rows));
    const int size = layout_.threads() / teams;
    ThreadGroup team(code_, size, teams, false);
    const Emitter of_row = at_row(min(team.number(), rows - 1));
    const Expr depth = gemv_.count(gemv_.depth);
    for (const TermId norm : pass) {
      const Term& term = gemv_.body.terms[norm];
      const ScalarOp op = term.as<term::Reduce>()->combine;
      const Reg total = code_.variable(code_.constant(identity_of(op, term.dtype), {term.dtype, kNormLanes}));
      const auto add = [&](const Expr& step) {
        const Expr position = (step * size + team.member()) * kNormLanes + CodeBuilder::lane(kNormLanes);
        const Reg mask = code_.less(position, depth);
        const Reg before = code_.read(total);
        const Reg after = code_.apply(op, {before, of_row.at(gemv_.depth, position, mask).value(term.operands[0])});
        code_.write(total, mask == kNoReg ? after : code_.apply(ScalarOp::Select, {mask, after, before}));
      };
      code_.loop(0, ceil_div(depth, size * kNormLanes), add, 4);
      const Reg combined = team.combine(op, code_.combine_lanes(op, code_.read(total)));
      // The rows past the last one read its total.
      const int buffer = totals_[norm] = shared(term.dtype, std::max(teams, how_.rows));
      const Reg is_last = code_.less(rows - 2, team.number());
      code_.when(code_.less(team.member(), 1), [&] {
        code_.store(buffer, team.number(), combined);
        code_.when(code_.both(is_last, code_.less(team.number(), rows)), [&] {
          for (int row = teams; row < how_.rows; ++row) code_.store(buffer, row, combined);
        });
      });
    }
    code_.append({ins::Barrier{}});
  }

  void place_thread() {
    for (int row = 0; row < how_.rows; row += how_.mma ? kGroups : 1)
      of_row_.push_back(at_row(row + (how_.mma ? group_ : 0)));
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

  Unit load_unit(const Expr& number, bool is_whole) {
    const Expr wanted = number * kQuarters + quarter_;
    const Expr piece = is_whole ? wanted : code_.name(code_.index(min(wanted, pieces_ - 1)), pieces_);
    const auto [group, within] = divide(piece, ceil_div(line_, layout_.depth_lanes));
    Unit unit{group, within * layout_.depth_lanes, kNoReg};
    const Expr positions = unit.first + CodeBuilder::lane(layout_.depth_lanes);
    const Reg in_line = exact_div(line_, layout_.depth_lanes) ? kNoReg : code_.less(positions, line_);
    if (!is_whole) unit.mask = code_.both(in_line, code_.less(wanted, pieces_));
    for (const Emitter& of_feature : of_feature_) {
      const Emitter of_group = of_feature.at(gemv_.groups, group);
      if (!gemv_.across) unit.weights.push_back(of_group.at(gemv_.line, positions, in_line));
      for (int lane = 0; gemv_.across && lane < layout_.depth_lanes; ++lane)
        unit.weights.push_back(of_group.clamped(gemv_.line, unit.first + lane, layout_.depth_lanes));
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

  /// Points past the end of the depth count as zero, in both factors.
  Fragment masked(Fragment fragment, const Unit& unit) {
    if (unit.mask == kNoReg) return fragment;
    const std::vector<Reg> masks = scalars_of(code_, unit.mask, layout_.depth_lanes);
    for (size_t i = 0; i < fragment.size(); ++i) fragment[i] = or_zero(code_, masks[i % masks.size()], fragment[i]);
    return fragment;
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
    for (Fragment& fragment : fragments) fragment = masked(fragment, unit);
    return fragments;
  }

  Fragment activations_of(const Unit& unit, const Emitter& of_row, TermId activation) {
    const int lanes = layout_.depth_lanes;
    const Reg in_line = exact_div(line_, lanes) ? kNoReg : code_.less(unit.first + CodeBuilder::lane(lanes), line_);
    Fragment fragment;
    for (const Reg vector :
         gemv_.by_code(code_, of_row.at(gemv_.groups, unit.group), activation, unit.first, lanes, in_line))
      std::ranges::copy(scalars_of(code_, vector, lanes), std::back_inserter(fragment));
    return masked(fragment, unit);
  }

  void multiply(Unit& unit) {
    std::map<std::pair<TermId, size_t>, Fragment> activations;
    for (size_t product = 0; product < gemv_.products.size(); ++product) {
      const auto [activation, weight] =
          how_.mma ? gemv_.products[product].narrow_factors : gemv_.products[product].factors;
      const std::vector<Fragment> weights = weights_of(unit, weight);
      for (size_t row = 0; row < of_row_.size(); ++row) {
        Fragment& right = activations[{activation, row}];
        if (right.empty()) right = activations_of(unit, of_row_[row], activation);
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
    const int buffer = shared(gemv_.dtype(), shared_at(gemv_.products.size(), 0, 0, 0).hint());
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
    const int64_t rows = std::min<int64_t>(rows_.range().max, how_.rows);
    code_.loop(0, divide_up(rows * layout_.features(), layout_.threads()), [&](const Expr& step) {
      const Division place = divide(step * layout_.threads() + thread_, layout_.features());
      const Expr& row = place.quotient;
      const Expr feature = first_feature() + place.remainder;
      const Reg has_row = code_.both(code_.less(row, rows), code_.less(block_[2] * how_.rows + row, rows_));
      code_.when(code_.both(has_row, code_.less(feature, features_)), [&] {
        Emitter point = at_row(row).at(gemv_.features, feature);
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
  const Layout& layout_;
  const GemvKnobs& how_;
  CodeBuilder& code_;
  const Expr rows_;
  const Expr features_;
  const Expr line_;
  const Expr pieces_;  ///< of the depth, each a thread's part of a unit
  const Shape grid_;   ///< outer, features and rows
  const Shape block_;
  const Expr thread_;
  const Expr team_;
  const Expr warp_;  ///< within its team
  const Expr group_;
  const Expr quarter_;
  const Emitter outer_;

  std::map<TermId, int> totals_;  ///< the shared buffer of each norm, by row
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
    GemvKnobs how = lowered.launches.empty() ? first : gemv_knobs(gemv, gpu, first.split * first.teams);
    how.early = first.early;
    Layout layout(gemv, how, gpu);
    if (!layout.fits) {
      std::tie(how.lanes, how.tiles, how.mma) = std::tuple(2, 1, false);
      layout = Layout(gemv, how, gpu);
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
