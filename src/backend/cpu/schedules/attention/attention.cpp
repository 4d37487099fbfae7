#include "backend/cpu/schedules/attention/attention.h"

#include "backend/cpu/schedules/attention/reaches.h"
#include "backend/cpu/schedules/attention/running_sums.h"
#include "backend/cpu/schedules/matmul/micro_kernel.h"

namespace fusile::cpu {
namespace {

class AttentionTask {
 public:
  /// `place` has the head, the block of queries and that of features.
  AttentionTask(CodeBuilder& code, const Blocks& blocks, const Shape& place)
      : code_(code),
        blocks_(blocks),
        attention_(blocks.attention),
        height_(blocks.how.height),
        pitch_(blocks.keys.block),
        outer_(Emitter(attention_.body(), code).at(attention_.outer(), place[0])),
        queries_(blocks.queries, place[1]),
        features_(blocks.features, place[2]),
        sums_(code, blocks, queries_) {
    while (scores_.size() < blocks.of_keys.size())
      scores_.push_back(local(code, DType::Float32, (has_one_depth_block() ? height_ : queries_.block()) * pitch_));
    for (const Blocking& blocking : blocks.of_values)
      weights_.push_back(local(code, blocking.atom.element, height_ * pitch_));
  }

  void take_all() {
    Reaches reaches(code_, blocks_, outer_, queries_);
    if (may_start_again()) {
      const Reg is_unsure = code_.variable(truth(true));
      code_.loop(0, 2, [&](const Expr& attempt) {
        code_.when(code_.read(is_unsure), [&] {
          walk_keys(reaches, code_.less(0, attempt));
          code_.write(is_unsure, code_.both(reaches.has_skipped(), sums_.has_masked_query()));
        });
      });
    } else {
      walk_keys(reaches, truth(false));
    }
    sums_.finish(outer_, features_);
  }

  void take_part(const Expr& part, int scratch, const Expr& start) {
    Reaches reaches(code_, blocks_, outer_, queries_);
    walk_keys(reaches, truth(false), part, blocks_.how.parts);
    sums_.save(scratch, start);
  }

  void combine_parts(int scratch, const Expr& start) {
    sums_.clear();
    code_.loop(0, blocks_.how.parts,
               [&](const Expr& part) { sums_.merge(scratch, start + part * RunningSums::saved_elements(blocks_)); });
    if (may_start_again()) {
      code_.when(sums_.has_masked_query(), [&] {
        sums_.clear();
        code_.loop(0, blocks_.keys.blocks, [&](const Expr& block) {
          take_block({blocks_.keys, block}, pitch_, nullptr);
        });
      });
    }
    sums_.finish(outer_, features_);
  }

 private:
  Reg truth(bool value) const { return code_.constant(int64_t{value}, {DType::Bool}); }
  bool has_one_depth_block() const { return blocks_.of_keys[0].depth_blocks() == 1; }
  bool may_start_again() const { return attention_.score != kNoTerm && attention_.mask.holds != kNoTerm; }

  void walk_keys(Reaches& reaches, Reg sees_all, const Expr& part = 0, int64_t parts = 1) {
    sums_.clear();
    const auto take_turn = [&](const Expr& turn) {
      const Expr number = turn * parts + part;
      const Span keys(blocks_.keys, parts == 1 ? number : code_.name(code_.index(number), blocks_.keys.blocks));
      const Expr end = reaches.find(keys, sees_all);
      code_.when(code_.less(0, end), [&] { take_block(keys, end, &reaches); });
    };
    code_.loop(0, ceil_div(blocks_.keys.blocks - part, parts), take_turn, 1, ceil_div(blocks_.keys.blocks, parts));
  }

  PanelReader packed(const Blocking& blocking, const Span& columns, const Depth& depth) {
    const Panels panels{local(code_, blocking.word_dtype(), blocking.packed_elements()), 0};
    pack_columns(code_, blocking, blocking.gemm.products[0], outer_, columns, depth, panels);
    return read_panels(code_, blocking, panels);
  }

  /// A block of keys, ready for the tiles.
  struct KeyBlock {
    const Span& span;
    std::vector<PanelReader> keys = {};
    std::vector<PanelReader> values = {};
  };

  /// No key from `end` on is packed. Without `reaches`, all are seen.
  void take_block(const Span& keys, const Expr& end, const Reaches* reaches) {
    Span seen = keys;
    seen.used = min(keys.used, end);
    KeyBlock block{keys};
    const Block of_values{outer_, queries_, features_};
    std::optional<Depth> line;
    for (const Blocking& blocking : blocks_.of_values) {
      line = blocking.depth(keys.number);
      line->line.used = min(line->line.used, floor_div(end, blocking.atom.elements()));
      block.values.push_back(blocks_.how.packs_values != 0 || blocking.atom.elements() > 1
                                 ? packed(blocking, features_, *line)
                                 : read_columns_in_place(code_, blocking, blocking.gemm.products[0], of_values, *line));
    }
    const int64_t summed = has_one_depth_block() ? 0 : queries_.block() * pitch_;
    for_each_vector(code_, blocks_.lanes(), summed, summed, [&](const Expr& at) {
      for (const int scores : scores_) code_.store(scores, at, code_.constant(0.0, {DType::Float32}));
    });
    code_.loop(0, blocks_.of_keys[0].depth_blocks(), [&](const Expr& number) {
      const Depth depth = blocks_.of_keys[0].depth(number);
      for (const Blocking& blocking : blocks_.of_keys) block.keys.push_back(packed(blocking, seen, depth));
      const auto one = [&](const Expr& strip) {
        const Reach reach = reaches != nullptr ? reaches->of(strip) : Reach{0, pitch_};
        code_.when(code_.less(0, reach.count), [&] {
          const Expr scores = has_one_depth_block() ? 0 : strip * height_ * pitch_;
          multiply_keys(block, depth, strip, reach, scores);
          code_.when(code_.less(blocks_.of_keys[0].depth_blocks() - 2, number),
                     [&] { multiply_values(block, strip, reach, scores); });
        });
      };
      code_.loop(0, ceil_div(queries_.used, height_), one, 1, blocks_.strips());
    });
  }

  /// Scores and weights are stored from the first key that the strip sees.
  void multiply_keys(const KeyBlock& block, const Depth& depth, const Expr& strip, const Reach& reach,
                     const Expr& scores) {
    for (size_t k = 0; k < scores_.size(); ++k) {
      const Blocking& blocking = blocks_.of_keys[k];
      const Expr number = code_.name(code_.index(queries_.number * blocks_.strips() + strip), blocking.rows.blocks);
      const auto take = [&](const Expr& /*strip*/, const StripReader& rows) {
        const auto operands = [&](const Expr& panel) {
          return Operands{rows(0), block.keys[k](floor_div(reach.first, blocking.width) + panel, 0, false)};
        };
        multiply(blocking, depth, operands, min(block.span.used - reach.first, reach.count), scores_[k], scores);
      };
      for_each_strip(code_, blocking, blocking.gemm.products[0], {outer_, {blocking.rows, number}, block.span}, depth,
                     take);
    }
  }

  void multiply_values(const KeyBlock& block, const Expr& strip, const Reach& reach, const Expr& scores) {
    const auto weigh_rows = [&](const Expr& count) {
      const auto one = [&](const Expr& row) {
        weigh(strip * height_ + row, block.span.first + reach.first, count, scores + row * pitch_, row * pitch_);
      };
      code_.loop(0, min(height_, queries_.used - strip * height_), one, 1, height_);
    };
    if (weights_.empty()) return weigh_rows(min(block.span.used - reach.first, reach.count));

    const int elements = blocks_.of_values[0].atom.elements();
    const Expr skipped = floor_div(reach.first, elements);
    Depth seen = blocks_.of_values[0].depth(block.span.number);
    seen.line.used = min(seen.line.used - skipped, floor_div(reach.count, elements));
    weigh_rows(seen.line.used * elements);
    for (size_t k = 0; k < weights_.size(); ++k) {
      const Blocking& blocking = blocks_.of_values[k];
      const auto read_weight = [&](int row, const Expr& step) {
        const Expr offset = row * pitch_ + step * elements + CodeBuilder::lane(elements);
        return code_.reinterpret(code_.load(weights_[k], offset), blocking.word_dtype());
      };
      const auto operands = [&](const Expr& panel) {
        Lines values = block.values[k](panel, 0, false);
        values.start += skipped * values.pitch;
        values.read = [&, read = values.read](int vector, const Expr& step) { return read(vector, skipped + step); };
        return Operands{{read_weight, weights_[k], 0, pitch_}, values};
      };
      multiply(blocking, seen, operands, features_.used, sums_.buffer(k), strip * height_ * features_.block());
    }
  }

  /// A strip by so many columns.
  void multiply(const Blocking& blocking, const Depth& depth,
                const std::function<Operands(const Expr& panel)>& operands, const Expr& count, int sums,
                const Expr& first) {
    const auto take_panel = [&](const Expr& panel) {
      multiply_tile(
          code_, blocking, depth, static_cast<int>(blocking.how.vectors),
          [&](const Expr& /*group*/) { return operands(panel); }, sums, first + panel * blocking.width);
    };
    code_.append({ins::FreeRegisters{}});
    code_.loop(0, ceil_div(count, blocking.width), take_panel, 1, blocking.panels());
    code_.append({ins::FreeRegisters{}});
  }

  /// Turns a query's products with `count` keys into weights. A key past the last has none.
  void weigh(const Expr& query, const Expr& first_key, const Expr& count, const Expr& scores, const Expr& weights) {
    Emitter of_query = outer_.at(queries_.axes(), queries_.first + query);
    of_query.hoist();
    const Atom& atom = kAtoms[blocks_.how.value_atom];
    const auto points_at = [&](const Expr& at) {
      const Reg mask = blocks_.exist(code_, first_key + at, atom.has_tiles ? 2 * kSquare : blocks_.lanes());
      Emitter points = of_query.at(attention_.keys(), first_key + at, mask);
      for (size_t k = 0; k < scores_.size(); ++k)
        points.bind(attention_.of_keys[k].products[0].sum, code_.load(scores_[k], scores + at));
      return points;
    };
    if (attention_.body().scatters() && !attention_.body().stores[0].combine)
      return for_each_vector(code_, blocks_.lanes(), count, pitch_, [&](const Expr& at) { points_at(at).store_all(); });
    if (attention_.body().scatters()) {
      // Lanes may meet, so only the weights are computed as vectors.
      const TermId weight = attention_.body().terms[attention_.body().stores[0].value].operands[0];
      for_each_vector(code_, blocks_.lanes(), count, pitch_, [&](const Expr& at) {
        code_.store(scores_[0], scores + at, code_.cast(points_at(at).value(weight), DType::Float32));
      });
      const auto add = [&](const Expr& key) {
        Emitter point = of_query.at(attention_.keys(), code_.name(code_.index(first_key + key), blocks_.keys.extent));
        point.bind(weight, code_.cast(code_.load(scores_[0], scores + key), DType::Float64));
        point.store_all();
      };
      return code_.loop(0, count, add, 1, pitch_);
    }
    if (attention_.score == kNoTerm) {
      return for_each_vector(code_, blocks_.lanes(), count, pitch_, [&](const Expr& at) {
        Emitter points = points_at(at);
        for (size_t k = 0; k < weights_.size(); ++k) {
          const Gemm::Factor& weight = attention_.of_values[k].factor(0);
          code_.store(weights_[k], weights + at,
                      points.value_or(atom.elements() == 1 ? weight.value : weight.narrow, 0, blocks_.lanes()));
        }
      });
    }
    const auto score_at = [&](const Expr& at) {
      Emitter points = points_at(at);
      return Number{&code_, points.value_or(attention_.score, -kInfinity, blocks_.lanes())};
    };
    sums_.weigh(query, count, score_at, scores_[0], scores, [&](const Expr& at, Number weight) {
      // Ties go up, and a NaN may be lost, since the total has it too.
      const auto narrowed = [&] { return ((weight.bits() + 0x8000) >> 16).cast(DType::Int16).reg; };
      for (const int buffer : weights_)
        code_.store(buffer, weights + at, atom.elements() == 1 ? weight.reg : code_.bitcast(narrowed(), atom.element));
    });
  }

  CodeBuilder& code_;
  const Blocks& blocks_;
  const Attention& attention_;
  const int64_t height_;
  const int64_t pitch_;  ///< the keys of a block
  const Emitter outer_;
  const Span queries_;
  const Span features_;
  RunningSums sums_;
  // For each product, a local buffer of a strip, as [row][key].
  std::vector<int> scores_;
  std::vector<int> weights_;
};

/// Only heads that have their own parts of the table run side by side.
Lowered lower_scattering(const Bundle& kernel, const Blocks& blocks, const Expr& points) {
  const Body& body = blocks.attention.body();
  const std::vector<int>& outer = blocks.attention.outer();
  const Shape all = extents(body, outer);
  Shape apart = all;
  Shape together = all;
  for (size_t k = 0; k < outer.size(); ++k)
    ((axes_in(body.stores[0].offset) >> outer[k] & 1) != 0 ? together : apart)[k] = 1;
  const auto take_task = [&](CodeBuilder& code, const Expr& task) {
    code.loop(0, element_count(together) * blocks.queries.blocks, [&](const Expr& turn) {
      const auto [others, queries] = divide(turn, blocks.queries.blocks);
      const Expr head =
          flatten_index(unflatten_index(task, apart), all) + flatten_index(unflatten_index(others, together), all);
      AttentionTask(code, blocks, {head, queries, 0}).take_all();
    });
  };
  return {{make_launch(signature_of(body, kernel.assumptions()), element_count(apart), points, take_task)}};
}

}  // namespace

Lowered lower_attention(const Bundle& kernel, const Schedule& schedule, const CpuInfo& cpu) {
  const Attention attention = find_attention(kernel.body()).value();
  const auto how = decode<FlashAttention>(schedule);
  const Blocks blocks(attention, how, cpu);
  const Shape grid{attention.count(attention.outer()), blocks.queries.blocks, blocks.features.blocks};
  const Expr tasks = element_count(grid);
  // Packing a key takes about as long as several queries do.
  const Expr points = grid[0] * (blocks.queries.extent + 8) * blocks.keys.extent *
                      (attention.count(attention.depth()) * std::ssize(blocks.of_keys) +
                       blocks.features.extent * std::ssize(blocks.of_values));
  if (attention.body().scatters()) return lower_scattering(kernel, blocks, points);
  if (how.parts == 1 || attention.score == kNoTerm || blocks.keys.blocks == 1) {
    return {{make_launch(signature_of(attention.body(), kernel.assumptions()), tasks, points,
                         [&](CodeBuilder& code, const Expr& task) {
                           AttentionTask(code, blocks, unflatten_index(task, grid)).take_all();
                         })}};
  }
  const Code signature = signature_of(attention.body(), kernel.assumptions(), std::array{DType::Float32});
  const auto scratch = static_cast<int>(attention.body().buffers.size());
  const int64_t saved = RunningSums::saved_elements(blocks);
  const auto take_part = [&](CodeBuilder& code, const Expr& task) {
    const auto [whole, part] = divide(task, how.parts);
    AttentionTask(code, blocks, unflatten_index(whole, grid)).take_part(part, scratch, task * saved);
  };
  const auto combine_parts = [&](CodeBuilder& code, const Expr& task) {
    AttentionTask(code, blocks, unflatten_index(task, grid)).combine_parts(scratch, task * how.parts * saved);
  };
  return {{make_launch(signature, tasks * how.parts, points, take_part),
           make_launch(signature, tasks, tasks * how.parts * saved, combine_parts)},
          {{DType::Float32, tasks * how.parts * saved}}};
}

}  // namespace fusile::cpu
