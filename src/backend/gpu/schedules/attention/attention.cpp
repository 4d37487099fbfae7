#include "backend/gpu/schedules/attention/attention.h"

#include "backend/gpu/schedules/attention/key_pipeline.h"
#include "backend/gpu/schedules/attention/running_sums.h"

namespace fusile::gpu {
namespace {

using enum ScalarOp;

/// A block saves the same run of all its queries side by side.
int64_t saved_pitch(const Attention& attention, const FlashAttention& how) {
  return std::min<int64_t>(attention.count(attention.queries()).range().max, how.queries()) * kUnit;
}

/// What it saves of a part of the keys.
int64_t saved_elements(const Attention& attention, const FlashAttention& how) {
  return saved_pitch(attention, how) * RunningSums::saved_runs(attention, how);
}

/// What a launch does where the keys are in parts.
struct Duties {
  bool walks;
  bool combines;
};

class AttentionBlock {
 public:
  /// `place` has the head, the block of features and that of queries.
  AttentionBlock(CodeBuilder& code, const Attention& attention, const FlashAttention& how, const Shape& place)
      : code_(code),
        attention_(attention),
        body_(attention.body()),
        how_(how),
        key_blocks_(ceil_div(attention.count(attention.keys()), how.keys)),
        first_feature_(place[1] * how.features),
        queries_(code, attention, how, place[0], place[2] * how.queries()),
        pipeline_(code, attention, how, queries_, first_feature_),
        sums_(code, attention, how),
        has_skipped_(code.variable(truth(how.parts > 1))) {}

  /// `saved` is where the first part of these queries starts in the scratch memory.
  void run(const Duties& duties, const Expr& part, const Expr& saved) {
    const bool may_start_again = duties.combines && attention_.score != kNoTerm && attention_.mask.holds != kNoTerm;
    const Reg finishes = code_.less(part, 1);
    const Reg goes_on = code_.variable(truth(true));
    code_.loop(0, may_start_again ? 2 : 1, [&](const Expr& attempt) {
      code_.when(code_.read(goes_on), [&] {
        const Reg is_second = code_.less(0, attempt);
        if (duties.walks || may_start_again) {
          const Expr parts = how_.parts == 1 || !may_start_again
                                 ? how_.parts
                                 : named(how_.parts - attempt * (how_.parts - 1), how_.parts + 1);
          code_.when(duties.walks ? kNoReg : is_second, [&] { walk_keys(is_second, part, parts); });
        }
        if (how_.parts > 1) code_.when(code_.less(attempt, 1), [&] { exchange(duties, part, saved); });
        if (!may_start_again) return;
        const Reg is_unsure = code_.both(finishes, code_.both(code_.read(has_skipped_), has_masked_query()));
        code_.write(goes_on, (queries_.in_any_thread(number(is_unsure).cast(DType::Int32)) > 0).reg);
      });
    });
    if (duties.combines) code_.when(finishes, [&] { finish(); });
  }

 private:
  Reg truth(bool value) const { return code_.constant(int64_t{value}, {DType::Bool}); }
  Number number(Reg reg) const { return {&code_, reg}; }
  Expr named(const Expr& value, const Expr& extent) const { return code_.name(code_.index(value), extent); }
  size_t rows() const { return queries_.rows().size(); }

  Reg has_masked_query() const {
    std::vector<Reg> are_masked;
    for (size_t row = 0; row < rows(); ++row)
      are_masked.push_back(code_.both(queries_.exists(row), sums_.is_masked(row)));
    return code_.combine_all(Or, are_masked);
  }

  void exchange(const Duties& duties, const Expr& part, const Expr& saved) {
    const auto scratch = static_cast<int>(body_.buffers.size());
    const int64_t pitch = saved_pitch(attention_, how_);
    const auto start = [&](const Expr& of_part, size_t row, bool is_clamped) {
      return saved + of_part * saved_elements(attention_, how_) + queries_.query_of(row, is_clamped) * kUnit +
             queries_.quarter() * kRun;
    };
    for (size_t row = 0; duties.walks && row < rows(); ++row)
      code_.when(queries_.exists(row), [&] { sums_.save(row, scratch, start(part, row, false), pitch); });
    if (!duties.combines) return;
    if (duties.walks) code_.append({ins::Barrier{.whole_cluster = true}});
    code_.when(code_.less(part, 1), [&] {
      sums_.clear();
      for (size_t row = 0; row < rows(); ++row)
        sums_.merge(
            row, scratch, how_.parts, [&](const Expr& other) { return start(other, row, true); }, pitch);
    });
  }

  /// A part has every so many blocks, so that all parts are as busy where only the first keys are seen.
  void walk_keys(Reg sees_all, const Expr& part, const Expr& parts) {
    sums_.clear();
    const Expr turns = ceil_div(key_blocks_ - part, parts);
    const auto take_round = [&](const Expr& round) {
      const Expr count = min(QueryBlock::kRound, turns - round * QueryBlock::kRound);
      const auto block_of = [&](const Expr& turn) {
        return named((round * QueryBlock::kRound + turn) * parts + part, key_blocks_);
      };
      const QueryBlock::Survey survey = queries_.survey(count, block_of);
      code_.write(has_skipped_, (number(code_.read(has_skipped_)) | ~survey.are_seen.equals(survey.all)).reg);
      pipeline_.walk(select(number(sees_all), survey.all, survey.are_seen), code_.less(round, 1), block_of,
                     [&](const Expr& turn, const Expr& slot) {
                       const Number is_edge =
                           survey.are_edges.apply(Shr, number(code_.index(turn)).cast(DType::Int32)) & 1;
                       take_block(block_of(turn), slot, is_edge > 0);
                     });
    };
    const bool has_one_round = known_at_most(key_blocks_, QueryBlock::kRound) && known_at_most(1, turns);
    code_.loop(0, has_one_round ? 1 : ceil_div(turns, QueryBlock::kRound), take_round, 1,
               ceil_div(key_blocks_, QueryBlock::kRound));
  }

  void take_block(const Expr& block, const Expr& slot, Number is_edge) {
    const auto await_products = pipeline_.multiply_keys(block, slot);
    const Bindings of_keys = load_along_keys(block);
    const std::vector<Runs> products = await_products();
    const auto take = [&](bool as_edge) {
      std::vector<std::vector<Emitter>> points(rows());
      for (size_t row = 0; row < rows(); ++row) {
        for (int unit = 0; unit < how_.keys / kUnit; ++unit) {
          Emitter& run = points[row].emplace_back(queries_.at_keys(queries_.rows()[row], block, unit, as_edge));
          for (size_t k = 0; k < products.size(); ++k)
            run.bind(attention_.of_keys[k].products[0].sum, products[k][row][unit]);
          for (const auto& [term, runs] : of_keys) run.bind(term, runs[unit]);
          if (as_edge || !queries_.has_proof()) continue;
          for (const auto& [condition, value] : attention_.mask.conditions) run.bind(condition, truth(value));
        }
      }
      add_weighted(points, slot);
    };
    // Beside FMAs the mask costs little, and a second copy of them would take long to compile.
    if (!queries_.has_plain_blocks() || !is_half(element_of(attention_.of_keys[0], how_.atom))) return take(true);
    code_.when(is_edge.reg, [&] { take(true); });
    code_.when((~is_edge).reg, [&] { take(false); });
  }

  /// By term, its runs.
  using Bindings = std::map<TermId, std::vector<Reg>>;

  /// The statistics that the backward reads for each key, while the tensor cores are busy.
  Bindings load_along_keys(const Expr& block) const {
    Bindings loaded;
    const AxisSet allowed = set_of(attention_.outer()) | body_.key_axes();
    for (TermId id = 0; attention_.score == kNoTerm && id < std::ssize(body_.terms); ++id) {
      const Term& term = body_.terms[id];
      const bool is_statistic = term.as<term::Load>() != nullptr && term.dtype == DType::Float32 &&
                                term.operands.empty() && term.guard == kNoTerm;
      if (!is_statistic || (term.axes & ~allowed) != 0 || (term.axes & body_.key_axes()) == 0) continue;
      for (int unit = 0; unit < how_.keys / kUnit; ++unit)
        loaded[id].push_back(queries_.at_keys(queries_.outer(), block, unit).value(id));
    }
    return loaded;
  }

  void add_weighted(std::vector<std::vector<Emitter>>& points, const Expr& slot) {
    const auto runs_of = [&](TermId term, double absent) {
      Runs runs(rows());
      for (size_t row = 0; row < rows(); ++row) {
        for (Emitter& run : points[row]) runs[row].push_back(run.value_or(term, absent, kRun));
      }
      return runs;
    };
    std::vector<Runs> weights;
    if (attention_.score != kNoTerm) weights = {sums_.weigh(runs_of(attention_.score, -kInfinity))};
    for (std::vector<Emitter>& row : points) std::ranges::for_each(row, [&](Emitter& run) { bind_powers(run); });
    for (size_t row = 0; body_.scatters() && row < rows(); ++row)
      code_.when(queries_.exists(row),
                 [&] { std::ranges::for_each(points[row], [](Emitter& run) { run.store_all(); }); });
    for (size_t k = weights.size(); k < attention_.of_values.size(); ++k)
      weights.push_back(runs_of(factor_of(attention_.of_values[k], 0, how_.atom), 0));

    std::vector<std::function<Runs()>> started;
    for (size_t k = 0; k < attention_.of_values.size(); ++k) {
      Runs sums = sums_.sums()[k].read();
      if (!attention_.features.empty()) {
        started.push_back(pipeline_.of_values()[k].start(weights[k], slot, sums));
        continue;
      }
      const Runs values = runs_of(attention_.of_values[k].factor(1).value, 0);
      for (size_t row = 0; row < rows(); ++row) {
        for (size_t unit = 0; unit < values[row].size(); ++unit)
          sums[row][0] =
              code_.apply(Fma, {code_.cast(weights[k][row][unit], DType::Float32), values[row][unit], sums[row][0]});
      }
      sums_.sums()[k].write(sums);
    }
    for (size_t k = 0; k < started.size(); ++k) sums_.sums()[k].write(started[k]());
  }

  /// Plain weights have the exponential of the forward's softmax, and get it as roughly.
  void bind_powers(Emitter& run) const {
    for (const TermId id : attention_.powers)
      run.bind(id, sums_.exp(number(run.value(body_.terms[id].operands[0]))).reg);
  }

  void finish() {
    const Expr features = attention_.count(attention_.features);
    for (size_t row = 0; row < rows(); ++row) {
      const std::optional<SoftmaxResults> softmax = sums_.finish_softmax(row);
      Runs results(attention_.of_values.size());
      for (size_t k = 0; k < results.size(); ++k) {
        for (const Reg variable : sums_.sums()[k].of_row(row)) {
          const Reg run = code_.read(variable);
          results[k].push_back(attention_.features.empty() ? sums_.across_quarters(Add, run).reg
                                                           : pipeline_.of_values()[k].consecutive(run));
        }
      }
      code_.when(queries_.exists(row), [&] {
        Emitter of_query = queries_.rows()[row];
        const std::optional<Number> scale = bind_statistics(attention_, of_query, softmax);
        code_.when(code_.less(first_feature_ + queries_.quarter(), 1),
                   [&] { Emitter(of_query).store(attention_.of_queries); });
        for (int unit = 0; !attention_.of_features.empty() && unit < std::ssize(results[0]); ++unit) {
          const Expr at = first_feature_ + unit * kUnit + queries_.quarter() * kRun +
                          (attention_.features.empty() ? 0 : CodeBuilder::lane(kRun));
          Emitter points = of_query.at(attention_.features, at, code_.less(at, features));
          for (size_t k = 0; k < results.size(); ++k)
            points.bind(attention_.of_values[k].products[0].sum,
                        scale ? (number(results[k][unit]) * *scale).reg : results[k][unit]);
          points.store(attention_.of_features);
        }
      });
    }
  }

  CodeBuilder& code_;
  const Attention& attention_;
  const Body& body_;
  const FlashAttention& how_;
  const Expr key_blocks_;
  const Expr first_feature_;
  const QueryBlock queries_;
  const KeyPipeline pipeline_;
  const RunningSums sums_;
  const Reg has_skipped_;
};

}  // namespace

Lowered lower_attention(const Bundle& kernel, const Schedule& schedule, const GpuInfo& gpu) {
  const Attention attention = find_attention(kernel.body()).value();
  auto how = decode<FlashAttention>(schedule);
  if (attention.score == kNoTerm) how.parts = 1;
  const Expr queries = attention.count(attention.queries());
  const Shape grid{attention.count(attention.outer()), ceil_div(attention.count(attention.features), how.features),
                   ceil_div(queries, how.queries())};
  const int64_t saved = how.parts * saved_elements(attention, how);

  Code signature =
      signature_of(attention.body(), kernel.assumptions(), std::vector(how.parts > 1 ? 1 : 0, DType::Float32));
  // Other blocks of the cluster write it.
  if (how.parts > 1) signature.buffers.back().shares_memory = true;
  if (how.parts > 1 && !known_at_most(element_count(grid) * saved, std::numeric_limits<int32_t>::max()))
    signature.index_dtype = DType::Int64;

  const bool is_in_chain = gpu.starts_kernels_early && known_at_most(queries, kTileRows);
  Lowered lowered;
  const auto add_launch = [&](const char* name, const Duties& duties) {
    CodeBuilder code(signature);
    const int parts = duties.walks ? how.parts : 1;
    const Expr blocks = element_count(grid) * parts;
    const Division number = divide(code.coordinate(ins::Coordinate::Kind::Block, blocks), parts);
    Shape place = unflatten_index(number.quotient, grid);
    // Under a causal mask the last queries take longest, so they start first. For the keys' gradients, the first do.
    if (attention.of_values.size() < 2) place[2] = code.name(code.index(grid[2] - 1 - place[2]), grid[2]);
    AttentionBlock(code, attention, how, place).run(duties, number.remainder, number.quotient * saved);
    lowered.launches.push_back({.name = name,
                                .code = std::move(code).finish(),
                                .blocks = blocks,
                                .threads = how.threads(),
                                .cluster = duties.combines ? parts : 1,
                                .has_dynamic_shared = true,
                                .resident_blocks = how.resident,
                                .packs_lanes = true,
                                .awaits_first = is_in_chain});
  };
  const bool has_one_launch = how.parts == 1 || how.has_cluster;
  if (!has_one_launch) add_launch("fusile_attention_part", {.walks = true, .combines = false});
  add_launch("fusile_attention", {.walks = has_one_launch, .combines = true});
  if (how.parts > 1) lowered.scratch_bytes = {element_count(grid) * saved * byte_size(DType::Float32)};
  return lowered;
}

}  // namespace fusile::gpu
