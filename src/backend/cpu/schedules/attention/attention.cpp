#include "backend/cpu/schedules/attention/attention.h"

#include <bit>
#include <numeric>

#include "backend/cpu/math/elementary.h"
#include "backend/cpu/schedules/matmul/micro_kernel.h"

namespace fusile::cpu {
namespace {

/// Beside a score this high, the weight of a masked one is zero.
constexpr double kUnmasked = Attention::kMasked + 1000;
constexpr int64_t kManyKeys = 1 << 20;

/// The blocks of both products. The first one's columns are the second one's depth.
struct Blocks {
  Blocks(const Attention& attention, const FlashAttention& how, const CpuInfo& cpu)
      : granule(std::lcm<int64_t>(how.lanes * how.key_vectors, 2 * kSquare)),
        key_knobs{.packed = 1,
                  .lanes = how.lanes,
                  .vectors = how.key_vectors,
                  .height = how.height,
                  .rows = how.queries,
                  .columns = round_up(how.keys, granule),
                  .depth = how.depth,
                  .atom = how.key_atom},
        value_knobs{.packed = 1,
                    .lanes = how.lanes,
                    .vectors = how.value_vectors,
                    .height = how.height,
                    .rows = how.queries,
                    .columns = how.features,
                    .depth = how.keys,
                    .atom = how.value_atom},
        of_keys(attention.of_keys, key_knobs, cpu),
        of_values(attention.of_values, value_knobs, cpu) {
    of_values.line = {attention.keys(), of_values.line.extent, of_keys.columns.block / of_values.atom.elements(), 1};
  }

  /// Keys are skipped so many at a time, which are whole tiles of both products.
  int64_t granule;
  Matmul key_knobs;
  Matmul value_knobs;
  Blocking of_keys;
  Blocking of_values;
};

class AttentionTask {
 public:
  AttentionTask(CodeBuilder& code, const Attention& attention, const FlashAttention& how, const Blocks& blocks,
                const Shape& place)
      : code_(code),
        attention_(attention),
        how_(how),
        granule_(blocks.granule),
        first_(blocks.of_keys),
        second_(blocks.of_values),
        outer_(Emitter(attention.body(), code).at(attention.of_keys.outer, place[0])),
        queries_(first_.rows, place[1]),
        features_(second_.columns, place[2]),
        strips_(ceil_div(queries_.used, how.height)),
        lane_(CodeBuilder::lane(first_.lanes)),
        pitch_(first_.columns.block),
        scores_(local(code, DType::Float32, (has_one_depth_block() ? how.height : queries_.block()) * pitch_)),
        weights_(local(code, second_.atom.element, how.height * pitch_)),
        maxima_(local(code, DType::Float32, queries_.block())),
        totals_(local(code, DType::Float32, queries_.block() * how.lanes)),
        sums_(local(code, DType::Float32, queries_.block() * features_.block())),
        reaches_(local(code, code.index_dtype(), first_.strips())) {}

  void emit() {
    if (attention_.is_masked == kNoTerm) {
      walk_keys(kNoReg);
    } else {
      const Reg is_unsure = code_.variable(truth(true));
      const Reg has_skipped = code_.variable(truth(false));
      code_.loop(0, 2, [&](const Expr& /*attempt*/) {
        code_.when(code_.read(is_unsure), [&] {
          walk_keys(has_skipped);
          code_.write(is_unsure, code_.both(code_.read(has_skipped), has_masked_query()));
        });
      });
    }
    for_each_query([&](const Expr& query) { finish(query); });
  }

 private:
  Number number(Reg reg) const { return {&code_, reg}; }
  Number load(int buffer, const Expr& offset) const { return number(code_.load(buffer, offset)); }
  Reg truth(bool value) const { return code_.constant(int64_t{value}, {DType::Bool}); }
  Reg real(double value, int lanes = 1) const { return code_.constant(value, {DType::Float32, lanes}); }
  bool has_one_depth_block() const { return first_.depth_blocks() == 1; }
  bool has_one_key_block() const { return second_.depth_blocks() == 1; }

  void for_each_query(const std::function<void(const Expr&)>& visit) {
    code_.loop(0, queries_.used, visit, 1, queries_.block());
  }
  void for_each_row(const Expr& strip, const std::function<void(const Expr&)>& visit) {
    code_.loop(0, min(how_.height, queries_.used - strip * how_.height), visit, 1, how_.height);
  }
  void for_each_vector(const Expr& count, int64_t most, const std::function<void(const Expr& positions)>& visit) {
    const auto one = [&](const Expr& vector) { visit(vector * how_.lanes + lane_); };
    code_.loop(0, ceil_div(count, how_.lanes), one, 4, most / how_.lanes);
  }

  Emitter at_query(const Expr& query) const {
    Emitter place = outer_.at(queries_.axes(), queries_.first + query);
    place.hoist();
    return place;
  }

  /// The mask of keys that exist, where so many are visited at a time.
  Reg exist(const Expr& keys, int64_t multiple) const {
    return exact_div(first_.columns.extent, multiple) ? kNoReg : code_.less(keys, first_.columns.extent);
  }

  Reg has_masked_query() {
    const Reg found = code_.variable(truth(false));
    for_each_query([&](const Expr& query) {
      code_.write(found, (number(code_.read(found)) | (load(maxima_, query) < kUnmasked)).reg);
    });
    return code_.read(found);
  }

  /// Masked keys are skipped if there is a variable `has_skipped`, and it is false at first.
  void walk_keys(Reg has_skipped) {
    const Reg sees_all = has_skipped == kNoReg ? kNoReg : code_.read(has_skipped);
    // The second product adds to whole strips.
    for_each_vector(has_one_key_block() ? 0 : strips_ * how_.height * features_.block(),
                    queries_.block() * features_.block(), [&](const Expr& at) { code_.store(sums_, at, real(0)); });
    for_each_query([&](const Expr& query) {
      code_.store(maxima_, query, real(-kInfinity));
      code_.store(totals_, query * how_.lanes + lane_, real(0));
    });
    code_.loop(0, first_.columns.blocks, [&](const Expr& block) {
      const Span keys(first_.columns, block);
      const Reg is_seen = has_skipped == kNoReg ? kNoReg : find_reaches(keys, sees_all, has_skipped);
      code_.when(is_seen, [&] { take_block(keys); });
    });
  }

  /// Notes each strip's reach, and tells whether any sees some of the block.
  Reg find_reaches(const Span& keys, Reg sees_all, Reg has_skipped) {
    const Reg is_seen = code_.variable(truth(false));
    const Number all = number(code_.index(ceil_div(keys.used, granule_)));
    const auto note = [&](const Expr& strip) {
      const Number reach = find_reach(strip, keys, select(number(sees_all), all, all.like(0)).reg);
      code_.store(reaches_, strip, reach.reg);
      code_.write(is_seen, (number(code_.read(is_seen)) | (reach > 0)).reg);
      code_.write(has_skipped, (number(code_.read(has_skipped)) | (reach < all)).reg);
    };
    code_.loop(0, strips_, note, 1, first_.strips());
    return code_.read(is_seen);
  }

  /// After how many granules the strip sees no more of the block: `given`, unless that is zero.
  Number find_reach(const Expr& strip, const Span& keys, Reg given) {
    const Expr granules = ceil_div(keys.used, granule_);
    const bool varies = (attention_.body().terms[attention_.is_masked].axes & set_of(queries_.axes())) != 0;
    const Reg reach = code_.variable(given);
    const auto while_blind = [&](const std::function<void()>& look) {
      code_.when(number(code_.read(reach)).equals(0).reg, look);
    };
    const auto search = [&](const Expr& from_end) {
      const Expr granule = granules - 1 - from_end;
      const auto look = [&](const Expr& row) {
        while_blind([&] {
          const Reg sees = sees_any(strip * how_.height + row, keys.first + granule * granule_);
          code_.when(sees, [&] { code_.write(reach, code_.index(granule + 1)); });
        });
      };
      while_blind([&] { varies ? for_each_row(strip, look) : look(0); });
    };
    code_.loop(0, granules, search, 1, pitch_ / granule_);
    return number(code_.read(reach));
  }

  Reg sees_any(const Expr& query, const Expr& first_key) {
    const Emitter of_query = at_query(query);
    std::vector<Reg> seen;
    for (int64_t i = 0; i < granule_; i += how_.lanes) {
      const Expr keys = first_key + i + lane_;
      const Reg mask = exist(keys, granule_);
      const Number is_masked = number(of_query.at(attention_.keys(), keys, mask).value(attention_.is_masked));
      seen.push_back(code_.widen(code_.both(mask, (~is_masked).reg), first_.lanes));
    }
    return code_.combine_lanes(ScalarOp::Or, code_.combine_all(ScalarOp::Or, seen));
  }

  /// How many of the block's keys, at most, the strip sees.
  Expr reach_of(const Expr& strip) {
    if (attention_.is_masked == kNoTerm) return pitch_;
    return code_.name(code_.load(reaches_, strip), pitch_ / granule_ + 1) * granule_;
  }

  PanelReader packed(const Blocking& blocking, const Span& columns, const Depth& depth) {
    const Panels panels{local(code_, blocking.word_dtype(), blocking.packed_elements()), 0};
    pack_columns(code_, blocking, blocking.gemm.products[0], outer_, columns, depth, panels);
    return read_panels(code_, blocking, panels);
  }

  void take_block(const Span& keys) {
    const Block of_values{outer_, queries_, features_};
    const Depth of_block = second_.depth(keys.number);
    const PanelReader values =
        how_.packs_values != 0 || second_.atom.elements() > 1
            ? packed(second_, features_, of_block)
            : read_columns_in_place(code_, second_, second_.gemm.products[0], of_values, of_block);
    for_each_vector(has_one_depth_block() ? 0 : queries_.block() * pitch_, queries_.block() * pitch_,
                    [&](const Expr& at) { code_.store(scores_, at, real(0)); });
    const Block block{outer_, queries_, keys};
    code_.loop(0, first_.depth_blocks(), [&](const Expr& number) {
      const Depth depth = first_.depth(number);
      const PanelReader columns = packed(first_, keys, depth);
      const auto take_strip = [&](const Expr& strip, const StripReader& rows) {
        const Expr reach = reach_of(strip);
        const Expr scores = has_one_depth_block() ? 0 : strip * how_.height * pitch_;
        multiply(first_, depth, rows, columns, min(keys.used, reach), scores_, scores);
        code_.when(code_.both(code_.less(0, reach), code_.less(first_.depth_blocks() - 2, number)), [&] {
          Depth seen = of_block;
          seen.line.used = min(seen.line.used, floor_div(reach, second_.atom.elements()));
          for_each_row(strip, [&](const Expr& row) {
            weigh(strip * how_.height + row, keys, seen.line.used * second_.atom.elements(), scores + row * pitch_,
                  row * pitch_);
          });
          multiply(
              second_, seen, [&](const Expr& /*group*/) { return weights(); }, values, features_.used, sums_,
              strip * how_.height * features_.block());
        });
      };
      for_each_strip(code_, first_, first_.gemm.products[0], block, depth, take_strip);
    });
  }

  /// A strip by so many columns.
  void multiply(const Blocking& blocking, const Depth& depth, const StripReader& rows, const PanelReader& columns,
                const Expr& count, int sums, const Expr& first) {
    const auto take_panel = [&](const Expr& panel) {
      const auto operands = [&](const Expr& group) { return Operands{rows(group), columns(panel, group, false)}; };
      multiply_tile(code_, blocking, depth, static_cast<int>(blocking.how.vectors), operands, sums,
                    first + panel * blocking.width);
    };
    code_.loop(0, ceil_div(count, blocking.width), take_panel, 1, blocking.panels());
  }

  Lines weights() const {
    const auto read = [this](int row, const Expr& step) {
      const int count = second_.atom.elements();
      return code_.reinterpret(code_.load(weights_, row * pitch_ + step * count + CodeBuilder::lane(count)),
                               second_.word_dtype());
    };
    return {read, weights_, 0, pitch_};
  }

  /// Turns a query's first `count` products in the block into weights, and scales its sums so far to match.
  void weigh(const Expr& query, const Span& keys, const Expr& count, const Expr& scores, const Expr& weights) {
    const Emitter of_query = at_query(query);
    const Number before = load(maxima_, query);
    const Reg running = code_.variable(code_.widen(before.reg, first_.lanes));
    for_each_vector(count, pitch_, [&](const Expr& at) {
      const Reg mask = exist(keys.first + at, second_.atom.has_tiles ? 2 * kSquare : how_.lanes);
      Emitter points = of_query.at(keys.axes(), keys.first + at, mask);
      points.bind(first_.gemm.products[0].sum, code_.load(scores_, scores + at));
      Number score = number(code_.widen(points.value(attention_.score), first_.lanes));
      if (mask != kNoReg) score = select(number(mask), score, number(real(-kInfinity)));
      code_.store(scores_, scores + at, score.reg);
      // A NaN is passed over here, and shows in the weights.
      const Number most = number(code_.read(running));
      code_.write(running, select(score > most, score, most).reg);
    });
    const Number largest = number(code_.combine_lanes(ScalarOp::Max, code_.read(running)));
    code_.store(maxima_, query, largest.reg);
    const Number shift = select(largest.equals(-kInfinity), 0, largest);

    const Reg total = code_.variable(real(0, first_.lanes));
    if (!has_one_key_block()) {
      const Number scale = exp_of_negative(before - shift);
      code_.write(total, (load(totals_, query * how_.lanes + lane_) * scale).reg);
      for_each_vector(features_.block(), features_.block(), [&](const Expr& at) {
        const Expr own = query * features_.block() + at;
        code_.store(sums_, own, (load(sums_, own) * scale).reg);
      });
    }
    for_each_vector(count, pitch_, [&](const Expr& at) {
      const Number weight = exp_of_negative(load(scores_, scores + at) - shift, halvings());
      code_.write(total, (number(code_.read(total)) + weight).reg);
      code_.store(weights_, weights + at, narrowed(weight));
    });
    code_.store(totals_, query * how_.lanes + lane_, code_.read(total));
  }

  /// Weights are scaled down by about their number, so that the sums overflow no sooner than a mean of the values.
  int halvings() const {
    return static_cast<int>(std::bit_width<uint64_t>(std::min(first_.columns.extent.range().max, kManyKeys)));
  }

  /// Ties go up, and a NaN may be lost, since the total has it too.
  Reg narrowed(Number weight) const {
    if (second_.atom.element == DType::Float32) return weight.reg;
    return code_.bitcast(((weight.bits() + 0x8000) >> 16).cast(DType::Int16).reg, DType::BFloat16);
  }

  void finish(const Expr& query) {
    const Emitter of_query = at_query(query);
    const Number total = number(code_.combine_lanes(ScalarOp::Add, code_.load(totals_, query * how_.lanes + lane_)));
    Number scale = total.like(1) / total;
    if (attention_.zeroes_masked_rows) scale = select(total.equals(0), 0, scale);
    for_each_vector(features_.used, features_.block(), [&](const Expr& at) {
      // Without axes of their own, the features are one scalar.
      const Expr own = features_.axes().empty() ? 0 : at;
      const Reg mask = exact_div(second_.columns.extent, how_.lanes) ? kNoReg : code_.less(own, features_.used);
      Emitter points = of_query.at(features_.axes(), features_.first + own, mask);
      points.bind(second_.gemm.products[0].sum, (load(sums_, query * features_.block() + own) * scale).reg);
      points.store_all();
    });
  }

  CodeBuilder& code_;
  const Attention& attention_;
  const FlashAttention& how_;
  const int64_t granule_;
  const Blocking& first_;
  const Blocking& second_;
  const Emitter outer_;
  const Span queries_;
  const Span features_;
  const Expr strips_;
  const Expr lane_;
  const int64_t pitch_;  ///< the keys of a block
  // Local buffers. Scores and weights are of a strip, as [row][key], and the others are by query, or else by strip.
  const int scores_;
  const int weights_;
  const int maxima_;
  const int totals_;  ///< of the weights, a vector for each query
  const int sums_;
  const int reaches_;
};

}  // namespace

Lowered lower_attention(const Bundle& kernel, const Schedule& schedule, const CpuInfo& cpu) {
  const Attention attention = find_attention(kernel.body()).value();
  const auto how = decode<FlashAttention>(schedule);
  const Blocks blocks(attention, how, cpu);
  const Gemm& gemm = attention.of_keys;
  const Shape grid{gemm.count(gemm.outer), blocks.of_keys.rows.blocks, blocks.of_values.columns.blocks};
  // Packing a key takes about as long as several queries do.
  const Expr points = grid[0] * (gemm.count(attention.queries()) + 8) * gemm.count(attention.keys()) *
                      (gemm.count(gemm.line) + gemm.count(attention.features()));
  return {{make_launch(signature_of(attention.body(), kernel.assumptions()), element_count(grid), points,
                       [&](CodeBuilder& code, const Expr& task) {
                         AttentionTask(code, attention, how, blocks, unflatten_index(task, grid)).emit();
                       })}};
}

}  // namespace fusile::cpu
