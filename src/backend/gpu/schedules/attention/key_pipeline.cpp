#include "backend/gpu/schedules/attention/key_pipeline.h"

namespace fusile::gpu {
namespace {

/// Whether the values are the keys as they lie in memory, with the features for the depth.
bool are_same(const Gemm& of_keys, const Gemm& of_values, Atom atom) {
  const Body& body = of_keys.body;
  const auto* keys = body.terms[factor_of(of_keys, 1, atom)].as<term::Load>();
  const auto* values = body.terms[factor_of(of_values, 1, atom)].as<term::Load>();
  if (keys == nullptr || values == nullptr || of_keys.line.size() != 1 || of_values.own[1].size() != 1) return false;
  const Expr feature = body.variable(of_values.own[1][0]);
  const Expr step = body.variable(of_keys.line[0]);
  const Expr moved = substitute(
      values->offset, [&](const Expr& variable) { return variable == feature ? std::optional(step) : std::nullopt; });
  return keys->buffer == values->buffer && feature.extent() == step.extent() && moved == keys->offset;
}

}  // namespace

StagingPlan::StagingPlan(const Attention& attention, const FlashAttention& how)
    : has_whole_depth(known_at_most(attention.count(attention.depth()), how.depth)) {
  const int slots = known_at_most(attention.count(attention.keys()), how.keys) ? 1 : how.stages;
  for (const Gemm& gemm : attention.of_keys) {
    const DType element = element_of(gemm, how.atom);
    factors.push_back({&gemm, false, {element, how.keys, how.depth, has_whole_depth ? slots : 1}});
    queries.emplace_back();
    if (how.atom == Atom::GroupMma && is_half(element)) queries.back() = {element, how.queries(), how.depth, 1, true};
  }
  if (attention.features.empty()) return;
  for (const Gemm& gemm : attention.of_values) {
    const auto serves = [&](const Factor& other) {
      return !other.is_of_values && has_whole_depth && how.depth == how.features &&
             are_same(*other.gemm, gemm, how.atom);
    };
    of_values.push_back(std::ranges::find_if(factors, serves) - factors.begin());
    if (of_values.back() == factors.size())
      factors.push_back({&gemm, true, {element_of(gemm, how.atom), how.keys, how.features, slots}});
  }
}

int64_t StagingPlan::bytes() const {
  int64_t total = 0;
  for (const Factor& factor : factors) total += factor.sizes.bytes();
  for (const auto& sizes : queries) total += sizes ? sizes->bytes() : 0;
  return total;
}

KeyPipeline::KeyPipeline(CodeBuilder& code, const Attention& attention, const FlashAttention& how,
                         const QueryBlock& queries, const Expr& first_feature)
    : code_(code),
      attention_(attention),
      how_(how),
      queries_(queries),
      first_feature_(first_feature),
      plan_(attention, how) {
  const auto atom_for = [&](const SharedFactor& right) {
    return is_half(right.sizes().element) ? how.atom : Atom::Fma;
  };
  for (const StagingPlan::Factor& factor : plan_.factors) shared_.emplace_back(code, factor.sizes);
  for (size_t k = 0; k < attention.of_keys.size(); ++k) {
    of_keys_.emplace_back(code, atom_for(shared_[k]), queries.thread(), shared_[k], false);
    shared_queries_.emplace_back();
    if (const auto& sizes = plan_.queries[k]) shared_queries_.back().emplace(code, *sizes);
    if (plan_.has_whole_depth) held_queries_.push_back(load_queries(k, 0));
  }
  for (const size_t factor : plan_.of_values)
    of_values_.emplace_back(code, atom_for(shared_[factor]), queries.thread(), shared_[factor], true);
}

Emitter KeyPipeline::within(const Emitter& from, std::span<const int> axes, const Expr& position) const {
  return from.at(axes, position, code_.less(position, attention_.count(axes)));
}

void KeyPipeline::fill(size_t factor, const Expr& block, const Expr& slot, const Expr& first_column) const {
  const auto& [gemm, is_of_values, sizes] = plan_.factors[factor];
  const std::vector<int>& columns = is_of_values ? attention_.features : attention_.depth();
  const auto at = [&](const Expr& key, const Expr& column) {
    return within(within(queries_.outer(), attention_.keys(), block * how_.keys + key), columns, first_column + column);
  };
  shared_[factor].fill(slot, queries_.thread(), factor_of(*gemm, 1, how_.atom), at,
                       gemm->factor(1).runs_along_line != is_of_values, {sizes.rows, sizes.columns});
}

/// Rows past the last query may hold anything, which reaches no other row.
void KeyPipeline::fill_queries(const Expr& first_step) const {
  const auto at = [&](const Expr& query, const Expr& steps) {
    return within(queries_.at_query(query), attention_.depth(), first_step + steps);
  };
  for (size_t k = 0; k < shared_queries_.size(); ++k) {
    const Gemm& gemm = attention_.of_keys[k];
    if (const std::optional<SharedFactor>& shared = shared_queries_[k])
      shared->fill(0, queries_.thread(), factor_of(gemm, 0, how_.atom), at, gemm.factor(0).runs_along_line,
                   {queries_.most_queries(), how_.depth});
  }
}

std::function<Runs()> KeyPipeline::start(size_t product, const Runs& queries, const Expr& slot,
                                         const Runs& sums) const {
  const std::optional<SharedFactor>& shared = shared_queries_[product];
  return shared ? of_keys_[product].start({*shared, false, slot}, queries_.rows().size(), slot, sums)
                : of_keys_[product].start(queries, slot, sums);
}

Runs KeyPipeline::load_queries(size_t product, const Expr& first_step) const {
  Runs runs;
  if (shared_queries_[product]) return runs;
  for (const Emitter& row : queries_.rows()) {
    runs.emplace_back();
    for (int unit = 0; unit < how_.depth; unit += kUnit) {
      const auto at = [&](const Expr& steps) { return within(row, attention_.depth(), first_step + unit + steps); };
      runs.back().push_back(of_keys_[product].left_run(factor_of(attention_.of_keys[product], 0, how_.atom), at));
    }
  }
  return runs;
}

void KeyPipeline::walk(Number turns, Reg is_first_round, const std::function<Expr(const Expr&)>& block_of,
                       const std::function<void(const Expr&, const Expr&)>& take) const {
  const auto count_bits = [&](Number bits, int most) {
    return code_.name(code_.append({ins::CountBits{}, {DType::Int32}, {bits.reg}}), most + 1);
  };
  const auto clear_lowest = [&](Reg variable) {
    const Number bits{&code_, code_.read(variable)};
    code_.write(variable, (bits & (bits - 1)).reg);
    return count_bits(~bits & (bits - 1), QueryBlock::kRound - 1);
  };
  const Reg unfetched = code_.variable(turns.reg);
  const auto fetch = [&](const Expr& slot) {
    code_.when((~Number{&code_, code_.read(unfetched)}.equals(0)).reg, [&] {
      const Expr block = block_of(clear_lowest(unfetched));
      for (size_t k = 0; k < shared_.size(); ++k) {
        if (plan_.factors[k].is_of_values || plan_.has_whole_depth)
          fill(k, block, slot, plan_.factors[k].is_of_values ? first_feature_ : 0);
      }
    });
  };

  const int ahead = how_.stages - 1;
  const bool has_one_block = known_at_most(attention_.count(attention_.keys()), how_.keys);
  code_.append({ins::Barrier{}});
  code_.loop(0, has_one_block ? 1 : ahead, [&](const Expr& slot) {
    code_.when(code_.less(0, slot), [&] { code_.append({ins::AwaitCopies{ahead}}); });
    fetch(slot);
    if (plan_.has_whole_depth) code_.when(code_.both(is_first_round, code_.less(slot, 1)), [&] { fill_queries(0); });
  });
  const Reg untaken = code_.variable(turns.reg);
  const auto step = [&](const Expr& number) {
    code_.append({ins::AwaitCopies{has_one_block ? 0 : ahead - 1}});
    // Past this, all have their copies, and none still reads the slot before.
    code_.append({ins::Barrier{}});
    if (!has_one_block) fetch(number + ahead);
    take(clear_lowest(untaken), number);
  };
  code_.loop(0, count_bits(turns, QueryBlock::kRound), step, 1, QueryBlock::kRound);
  code_.when(turns.equals(0).reg, [&] { code_.append({ins::AwaitCopies{0}}); });
}

std::function<std::vector<Runs>()> KeyPipeline::multiply_keys(const Expr& block, const Expr& slot) const {
  if (!plan_.has_whole_depth) return [products = multiply_in_blocks(block)] { return products; };
  std::vector<std::function<Runs()>> started;
  for (size_t k = 0; k < of_keys_.size(); ++k) started.push_back(start(k, held_queries_[k], slot, {}));
  return [started] {
    std::vector<Runs> products;
    for (const auto& await : started) products.push_back(await());
    return products;
  };
}

std::vector<Runs> KeyPipeline::multiply_in_blocks(const Expr& block) const {
  std::vector<RunVariables> sums;
  while (sums.size() < of_keys_.size()) sums.emplace_back(code_, queries_.rows().size(), how_.keys / kUnit);
  code_.loop(0, ceil_div(attention_.count(attention_.depth()), how_.depth), [&](const Expr& number) {
    code_.append({ins::Barrier{}});
    for (size_t k = 0; k < sums.size(); ++k) fill(k, block, 0, number * how_.depth);
    fill_queries(number * how_.depth);
    code_.append({ins::AwaitCopies{0}});
    code_.append({ins::Barrier{}});
    for (size_t k = 0; k < sums.size(); ++k)
      sums[k].write(start(k, load_queries(k, number * how_.depth), 0, sums[k].read())());
  });
  std::vector<Runs> products;
  for (const RunVariables& each : sums) products.push_back(each.read());
  return products;
}

}  // namespace fusile::gpu
