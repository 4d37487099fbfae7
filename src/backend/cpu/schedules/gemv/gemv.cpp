#include "backend/cpu/schedules/gemv/gemv.h"

#include <algorithm>
#include <numeric>

#include "backend/cpu/schedules/gemv/byte_tables.h"
#include "backend/cpu/schedules/reduction/reduction.h"
#include "kernel/patterns/small_integers.h"
#include "runtime/cpu/kernel.h"

namespace fusile::cpu {
namespace {

/// Across the features, a tile's sums stay in registers for so many steps of the depth. Each step is a stream to the
/// prefetchers, unless it follows the last in memory.
int64_t steps_across(const Gemv& gemv) {
  const double bytes = typical_stride(gemv.body, gemv.products[0].load, gemv.line[0]) * gemv.weight_bytes();
  return bytes <= 4 * kCacheLineBytes ? 128 : 16;
}

/// `is_fast` if one instruction looks up a vector.
std::optional<SmallCode> small_code_of(const Gemv& gemv, const Gemv::Product& product, bool is_fast) {
  if (gemv.dtype() != DType::Float32) return {};
  return find_small_code(gemv.body, product.factors[1], gemv.line[0], is_fast ? 2 : 5);
}

/// The products share their staged activations, whose order follows the lookup, so it is all or none.
bool suits_byte_tables(const Gemv& gemv, const GemvKnobs& how, const CpuInfo& cpu) {
  const auto has_table = [&](const Gemv::Product& product) {
    return gemv.body.terms[product.narrow_factors[1]].dtype == DType::BFloat16 && small_code_of(gemv, product, true);
  };
  return cpu.has("avx2") && how.lanes * kVectorsOfBytes == kByteLanes && !gemv.across &&
         exact_div(gemv.count(gemv.line), kByteLanes) && std::ranges::all_of(gemv.products, has_table);
}

/// One task. The depth is walked in *segments*: a group's line, or a piece of it if the line is longer than a chunk.
class GemvTask {
 public:
  GemvTask(const Gemv& gemv, const GemvKnobs& how, const CpuInfo& cpu, CodeBuilder& code)
      : gemv_(gemv),
        how_(how),
        code_(code),
        has_byte_tables_(suits_byte_tables(gemv, how, cpu)),
        visit_vectors_(has_byte_tables_ ? kVectorsOfBytes : 1),
        lane_(CodeBuilder::lane(how.lanes)),
        rows_(gemv.count(gemv.rows)),
        row_tiles_(ceil_div(rows_, how.height)),
        most_rows_(round_up(std::max<int64_t>(rows_.range().max, 1), how.height)),
        features_(gemv.count(gemv.features)),
        tile_features_(how.width * (gemv.across ? how.lanes : 1)),
        block_(block_of(gemv, how)),
        line_(gemv.count(gemv.line)),
        codes_(gemv.count(gemv.unrolled).hint()),
        segment_(round_up(std::clamp<int64_t>(line_.range().max, 1, divide_up(how.chunk, codes_)),
                          visit_vectors_ * how.lanes)),
        pieces_(ceil_div(line_, segment_)),
        segments_(gemv.count(gemv.groups) * pieces_),
        chunk_(std::clamp<int64_t>(segments_.range().max, 1, std::max<int64_t>(how.chunk / (segment_ * codes_), 1))),
        steps_(std::min(steps_across(gemv), segment_)),
        outer_(gemv.body, code) {}

  static int64_t block_of(const Gemv& gemv, const GemvKnobs& how) {
    return round_up(how.features, gemv.across ? how.width * how.lanes : std::lcm(how.width, how.lanes));
  }

  void emit(const Expr& outer, const Expr& block) {
    outer_ = outer_.at(gemv_.outer, outer);
    outer_.hoist();
    first_feature_ = block * block_;
    used_features_ = exact_div(features_, block_) ? block_ : min(block_, features_ - first_feature_);
    for (const std::vector<TermId>& pass : gemv_.norms) emit_norms(pass);

    const int64_t sum_count = std::ssize(gemv_.products) * most_rows_ * block_;
    sums_ = local(gemv_.dtype(), sum_count);
    code_.loop(0, sum_count / how_.lanes,
               [&](const Expr& step) { code_.store(sums_, step * how_.lanes + lane_, zero()); });
    staged_ = local(gemv_.dtype(), chunk_ * segment_ * codes_ * most_rows_);
    code_.loop(0, ceil_div(segments_, chunk_), [&](const Expr& chunk) {
      for (size_t product = 0; product < gemv_.products.size(); ++product) {
        const TermId activation = gemv_.products[product].factors[0];
        if (product == 0 || activation != gemv_.products[product - 1].factors[0]) stage(activation, chunk);
        gemv_.across ? sweep_across(product, chunk) : sweep_along(product, chunk);
      }
    });
    code_.loop(0, rows_, [&](const Expr& row) { emit_epilogue(row); });
  }

 private:
  struct Segment {
    Expr number;  ///< within its chunk
    Expr group;
    Expr first;  ///< along the line
    Expr length;
  };
  /// The variables of a tile's sums, as [row][feature].
  using Tile = std::vector<std::vector<Reg>>;

  int local(DType dtype, int64_t elements) { return code_.allocate(Code::Buffer::Space::Local, dtype, elements); }
  Reg zero() { return code_.constant(int64_t{0}, {gemv_.dtype(), how_.lanes}); }

  Expr sum_at(size_t product, const Expr& row) const {
    return (static_cast<int64_t>(product) * most_rows_ + row) * block_;
  }

  /// A tile's rows lie together, so that its sweep reads one stream.
  Expr staged_at(const Segment& segment, const Expr& row_tile, const Expr& row, const Expr& vector,
                 int64_t code) const {
    const Expr vectors = (row_tile * chunk_ + segment.number) * (segment_ / how_.lanes) + vector;
    return ((vectors * codes_ + code) * how_.height + row) * how_.lanes;
  }

  /// Features that share a word of codes take turns a vector at a time, so that the word comes from memory once.
  Emitter at_features(const Emitter& from, const Expr& position, Reg mask = kNoReg) const {
    const Expr words = gemv_.count(listed(set_of(gemv_.features) & gemv_.products[0].load.axes));
    const std::optional<Expr> codes = exact_div(features_, words);
    if (!gemv_.across || !codes || !exact_div(words, how_.lanes)) return from.at(gemv_.features, position, mask);
    const auto [vector, lane] = divide(position, how_.lanes);
    const auto [word, code] = divide(vector, *codes);
    return from.at(gemv_.features, code * words + word * how_.lanes + lane, mask);
  }

  Emitter at_row(const Expr& row, int step) {
    Emitter result = outer_.clamped(gemv_.rows, row, step);
    for (const auto& [norm, buffer] : totals_)
      result.bind(norm, code_.load(buffer, step == 1 ? row : min(row, rows_ - 1)));
    result.hoist();
    return result;
  }

  void emit_norms(std::span<const TermId> pass) {
    std::map<TermId, int> buffers;
    for (const TermId norm : pass) buffers[norm] = local(gemv_.body.terms[norm].dtype, most_rows_);
    const Expr depth = gemv_.count(gemv_.depth);
    code_.loop(0, rows_, [&](const Expr& row) {
      const Emitter of_row = at_row(row, 1);
      for (const TermId norm : pass) {
        const Combiner combiner(gemv_.body, norm);
        const Reg total = code_.variable(combiner.identity(code_, {combiner.total_dtype, how_.lanes}));
        code_.loop(0, ceil_div(depth, how_.lanes), [&](const Expr& step) {
          const Reg mask = code_.less(step * how_.lanes + lane_, depth);
          combiner.accumulate(code_, total,
                              of_row.at(gemv_.depth, step * how_.lanes + lane_, mask).value(combiner.operand), mask);
        });
        code_.store(buffers[norm], row,
                    code_.cast(code_.combine_lanes(combiner.op, code_.read(total)), combiner.dtype));
      }
    });
    totals_.merge(buffers);
  }

  void for_each_segment(const Expr& chunk, const std::function<void(const Segment&)>& visit) {
    const auto one = [&](const Expr& number) {
      const auto [group, piece] = divide(chunk * chunk_ + number, pieces_);
      const Expr first = piece * segment_;
      visit({number, group, first,
             pieces_ == 1                 ? line_
             : exact_div(line_, segment_) ? segment_
                                          : min(segment_, line_ - first)});
    };
    code_.loop(0, exact_div(segments_, chunk_) ? chunk_ : min(chunk_, segments_ - chunk * chunk_), one, 1, chunk_);
  }

  /// Each visit is for `visit_vectors_` from this one on. Only a last, partial vector has a mask.
  void for_each_vector(const Segment& segment, const std::function<void(const Expr& vector, Reg mask)>& visit) {
    const int lanes = visit_vectors_ * how_.lanes;
    const Expr whole = floor_div(segment.length, lanes);
    code_.loop(
        0, whole, [&](const Expr& trip) { visit(trip * visit_vectors_, kNoReg); }, 1, segment_ / lanes);
    if (exact_div(line_, how_.lanes)) return;
    code_.when(code_.less(whole * how_.lanes, segment.length),
               [&] { visit(whole, code_.less(whole * how_.lanes + lane_, segment.length)); });
  }

  void stage(TermId activation, const Expr& chunk) {
    code_.loop(0, row_tiles_ * how_.height, [&](const Expr& row) {
      const Emitter of_row = at_row(row, how_.height);
      for_each_segment(chunk, [&](const Segment& segment) {
        const Emitter of_group = of_row.at(gemv_.groups, segment.group);
        for_each_vector(segment, [&](const Expr& vector, Reg mask) {
          const std::vector<Reg> values = gemv_.by_code(
              code_, of_group, activation, segment.first + vector * how_.lanes, visit_vectors_ * how_.lanes, mask);
          const auto [tile, within] = divide(row, how_.height);
          for (int64_t code = 0; code < codes_; ++code) {
            for (int part = 0; part < visit_vectors_; ++part) {
              code_.store(staged_, staged_at(segment, tile, within, vector + part, code) + lane_,
                          has_byte_tables_ ? code_.shuffle({values[code]}, codes_in_vector(part))
                                           : or_zero(code_, mask, values[code]));
            }
          }
        });
      });
    });
  }

  /// What the weight would be for each value of the code, by its low bits.
  Reg table_of(Emitter of_group, const SmallCode& small, TermId weight) {
    const Expr value =
        min(small.range.min + mod(CodeBuilder::lane(SmallCode::kValues) - small.range.min, SmallCode::kValues),
            small.range.max);
    of_group.bind(small.term, code_.cast(code_.index(value), gemv_.body.terms[small.term].dtype));
    return code_.widen(of_group.value(weight), SmallCode::kValues);
  }

  void prefetch(const Access& load, const Emitter& points, int64_t bytes_ahead) {
    if (how_.prefetch == 0 || load.offset.mentions(Role::Data)) return;
    const Expr offset = points.at(gemv_.unrolled, 0).locate(load.offset) + bytes_ahead / gemv_.weight_bytes();
    code_.append({ins::Prefetch{load.buffer}, {}, {code_.index(offset)}});
  }

  void multiply(const Tile& tile, std::span<const Reg> weights, const Expr& staged) {
    for (size_t row = 0; row < tile.size(); ++row) {
      const Reg activation = code_.load(staged_, staged + static_cast<int64_t>(row) * how_.lanes);
      for (size_t i = 0; i < weights.size(); ++i) multiply_add(code_, tile[row][i], activation, weights[i]);
    }
  }

  Tile make_tile() {
    Tile tile(how_.height);
    for (std::vector<Reg>& row : tile) {
      for (int i = 0; i < how_.width; ++i) row.push_back(code_.variable(zero()));
    }
    return tile;
  }

  void add_to_sums(const Expr& at, Reg value) {
    code_.store(sums_, at, code_.apply(ScalarOp::Add, {code_.load(sums_, at), value}));
  }

  Expr tile_count() const { return ceil_div(used_features_, tile_features_); }

  void for_each_tile(const std::function<void(const Expr& number, const Expr& row_tile)>& visit) {
    const auto each_row_tile = [&](const Expr& number) {
      code_.loop(0, row_tiles_, [&](const Expr& row_tile) { visit(number, row_tile); });
    };
    code_.loop(0, tile_count(), each_row_tile, 1, block_ / tile_features_);
  }

  /// A tile's features lie far apart, and the next tile's follow them. So each is one long stream to the prefetchers.
  void sweep_along(size_t product, const Expr& chunk) {
    for_each_tile([&](const Expr& number, const Expr& row_tile) {
      const Tile tile = make_tile();
      for_each_segment(chunk, [&](const Segment& segment) {
        multiply_segment(gemv_.products[product], tile, first_feature_ + number, row_tile, segment);
      });
      for (int row = 0; row < how_.height; ++row) {
        for (int i = 0; i < how_.width; ++i) {
          add_to_sums(sum_at(product, row_tile * how_.height + row) + number + i * tile_count(),
                      code_.combine_lanes(ScalarOp::Add, code_.read(tile[row][i])));
        }
      }
    });
  }

  void multiply_segment(const Gemv::Product& product, const Tile& tile, const Expr& feature, const Expr& row_tile,
                        const Segment& segment) {
    const TermId weight = product.factors[1];
    const std::optional<SmallCode> small =
        small_code_of(gemv_, product, has_byte_tables_ || how_.lanes >= SmallCode::kValues);
    const Emitter of_group = outer_.at(gemv_.groups, segment.group);
    std::vector<Emitter> of_feature;
    std::vector<Reg> tables;
    for (int i = 0; i < how_.width; ++i) {
      of_feature.push_back(of_group.clamped(gemv_.features, feature + i * tile_count(), how_.width));
      of_feature[i].hoist();
      for (int64_t code = 0; small && code < codes_; ++code)
        tables.push_back(table_of(of_feature[i].at(gemv_.unrolled, code), *small, weight));
    }
    if (has_byte_tables_)
      return multiply_bytes(product, tile, row_tile, segment, of_feature, small.value().term, tables);
    for_each_vector(segment, [&](const Expr& vector, Reg mask) {
      const Expr first = segment.first + vector * how_.lanes;
      for (const Emitter& each : of_feature) prefetch(product.load, each.at(gemv_.line, first), how_.prefetch);
      for (int64_t code = 0; code < codes_; ++code) {
        std::vector<Reg> weights;
        for (int i = 0; i < how_.width; ++i) {
          Emitter points = of_feature[i].at(gemv_.line, first + lane_, mask).at(gemv_.unrolled, code);
          Reg value = points.value(small ? small->term : weight);
          if (small) {
            const Reg indices = code_.widen(code_.cast(value, DType::Int32), how_.lanes);
            value = code_.append({ins::Lookup{}, {DType::Float32, how_.lanes}, {tables[i * codes_ + code], indices}});
          }
          weights.push_back(or_zero(code_, mask, value));
        }
        multiply(tile, weights, staged_at(segment, row_tile, 0, vector, code) + lane_);
      }
    });
  }

  /// A feature at a time, since its four vectors of weights come at once.
  void multiply_bytes(const Gemv::Product& product, const Tile& tile, const Expr& row_tile, const Segment& segment,
                      std::span<const Emitter> of_feature, TermId small, std::span<const Reg> tables) {
    std::map<Reg, ByteTable> planes;
    for (const Reg table : tables) {
      if (!planes.contains(table)) planes[table] = split_table(code_, table);
    }
    for_each_vector(segment, [&](const Expr& vector, Reg /*mask*/) {
      const Expr first = segment.first + vector * how_.lanes;
      for (int i = 0; i < how_.width; ++i) {
        prefetch(product.load, of_feature[i].at(gemv_.line, first), how_.prefetch);
        Tile column;
        for (const std::vector<Reg>& row : tile) column.push_back({row[i]});
        const Emitter points = of_feature[i].at(gemv_.line, first + CodeBuilder::lane(kByteLanes));
        for (int64_t code = 0; code < codes_; ++code) {
          const auto weights = look_up(code_, planes.at(tables[i * codes_ + code]),
                                       code_.widen(points.at(gemv_.unrolled, code).value(small), kByteLanes));
          for (int part = 0; part < kVectorsOfBytes; ++part)
            multiply(column, {&weights[part], 1}, staged_at(segment, row_tile, 0, vector + part, code) + lane_);
        }
      }
    });
  }

  void sweep_across(size_t product, const Expr& chunk) {
    for_each_segment(chunk, [&](const Segment& segment) {
      const auto take_steps = [&](const Expr& round) {
        const Expr steps = exact_div(segment.length, steps_) ? steps_ : min(steps_, segment.length - round * steps_);
        for_each_tile([&](const Expr& number, const Expr& row_tile) {
          const Expr feature = number * tile_features_;
          const Tile tile = make_tile();
          multiply_steps(gemv_.products[product], tile, first_feature_ + feature, row_tile, segment, round * steps_,
                         steps);
          for (int row = 0; row < how_.height; ++row) {
            const Expr first = sum_at(product, row_tile * how_.height + row) + feature + lane_;
            for (int i = 0; i < how_.width; ++i) add_to_sums(first + i * how_.lanes, code_.read(tile[row][i]));
          }
        });
      };
      code_.loop(0, ceil_div(segment.length, steps_), take_steps, 1, divide_up(segment_, steps_));
    });
  }

  void multiply_steps(const Gemv::Product& product, const Tile& tile, const Expr& feature, const Expr& row_tile,
                      const Segment& segment, const Expr& first, const Expr& steps) {
    const Emitter of_group = outer_.at(gemv_.groups, segment.group);
    std::vector<Emitter> of_vector;
    for (int i = 0; i < how_.width; ++i) {
      const Expr position = feature + i * how_.lanes + lane_;
      const Reg mask = exact_div(features_, tile_features_) ? kNoReg : code_.less(position, features_);
      of_vector.push_back(at_features(of_group, position, mask));
      of_vector[i].hoist();
    }
    const auto take_step = [&](const Expr& step) {
      const Expr position = segment.first + first + step;
      for (int64_t i = 0; i < tile_features_; i += kCacheLineBytes / gemv_.weight_bytes())
        prefetch(product.load, at_features(of_group, feature + i).at(gemv_.line, position + steps_), 0);
      for (int64_t code = 0; code < codes_; ++code) {
        std::vector<Reg> weights;
        for (const Emitter& points : of_vector)
          weights.push_back(points.at(gemv_.line, position).at(gemv_.unrolled, code).value(product.factors[1]));
        const auto [vector, within] = divide(first + step, how_.lanes);
        multiply(tile, weights, staged_at(segment, row_tile, 0, vector, code) + within);
      }
    };
    code_.loop(0, steps, take_step, 1, steps_);
  }

  void emit_epilogue(const Expr& row) {
    const Emitter of_row = at_row(row, 1);
    const auto finish = [&](const Expr& vector) {
      const Expr within = vector * how_.lanes + lane_;
      const Reg mask = exact_div(features_, how_.lanes) ? kNoReg : code_.less(within, used_features_);
      Emitter points = at_features(of_row, first_feature_ + within, mask);
      for (size_t product = 0; product < gemv_.products.size(); ++product)
        points.bind(gemv_.products[product].sum, code_.load(sums_, sum_at(product, row) + within));
      points.store_all();
    };
    code_.loop(0, ceil_div(used_features_, how_.lanes), finish, 1, block_ / how_.lanes);
  }

  const Gemv& gemv_;
  const GemvKnobs& how_;
  CodeBuilder& code_;
  const bool has_byte_tables_;
  const int visit_vectors_;
  const Expr lane_;
  const Expr rows_;
  const Expr row_tiles_;
  const int64_t most_rows_;
  const Expr features_;
  const int64_t tile_features_;
  const int64_t block_;
  const Expr line_;
  const int64_t codes_;    ///< the points of the unrolled axes
  const int64_t segment_;  ///< its greatest length
  const Expr pieces_;      ///< of a line
  const Expr segments_;
  const int64_t chunk_;  ///< in segments
  const int64_t steps_;

  Emitter outer_;
  Expr first_feature_;
  Expr used_features_;
  /// Local buffers: each norm by row, the activations of a chunk, and the sums as [product][row][feature].
  std::map<TermId, int> totals_;
  int staged_ = -1;
  int sums_ = -1;
};

}  // namespace

Lowered lower_gemv(const Bundle& kernel, const Schedule& schedule, const CpuInfo& cpu) {
  const auto first = decode<GemvKnobs>(schedule);
  Lowered lowered;
  for (const Bundle::Family& family : kernel.families) {
    Gemv gemv = find_gemv(family.body).value();
    skip_exact_roundings(gemv.body);
    const GemvKnobs how = lowered.launches.empty() ? first : gemv_knobs(gemv, cpu);
    const Expr blocks = ceil_div(gemv.count(gemv.features), GemvTask::block_of(gemv, how));
    const Expr tasks = gemv.count(gemv.outer) * blocks * min(gemv.count(gemv.rows), 1);
    const Expr points = gemv.body.points() * std::ssize(gemv.products);
    lowered.launches.push_back(make_launch(
        signature_of(gemv.body, family.assumptions), tasks, points, [&](CodeBuilder& code, const Expr& task) {
          GemvTask(gemv, how, cpu, code).emit(floor_div(task, blocks), mod(task, blocks));
        }));
  }
  return lowered;
}

}  // namespace fusile::cpu
