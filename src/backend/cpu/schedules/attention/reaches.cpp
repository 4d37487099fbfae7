#include "backend/cpu/schedules/attention/reaches.h"

#include "kernel/schedule/attention_parts.h"

namespace fusile::cpu {
namespace {

Reg truth(CodeBuilder& code, bool value) { return code.constant(int64_t{value}, {DType::Bool}); }

void set_if(Reg variable, Number condition) {
  condition.code->write(variable, (condition | Number{condition.code, condition.code->read(variable)}).reg);
}

}  // namespace

Reaches::Reaches(CodeBuilder& code, const Blocks& blocks, const Emitter& outer, const Span& queries)
    : code_(code),
      blocks_(blocks),
      mask_(blocks.attention.mask),
      outer_(outer),
      queries_(queries),
      with_extremes_(outer),
      ends_(local(code, code.index_dtype(), 2 * blocks.strips())),
      has_skipped_(code.variable(truth(code, false))) {
  // They may have several axes, so they are not walked in vectors.
  bind_extremes(code, blocks.attention, with_extremes_, {.first = queries.first, .most = queries.block()});
}

Expr Reaches::find(const Span& keys, Reg sees_all) {
  if (mask_.holds == kNoTerm) return keys.block();
  Reg may_be_seen = kNoReg;
  if (mask_.for_block.holds != kNoTerm) {
    Emitter proof = with_extremes_;
    bind_extremes(code_, blocks_.attention, proof, {true, keys.first, keys.block(), blocks_.lanes()});
    bind_lookups(code_, blocks_.attention, proof);
    const Number is_hidden = Number{&code_, proof.value(mask_.for_block.holds)} & ~Number{&code_, sees_all};
    set_if(has_skipped_, is_hidden);
    may_be_seen = (~is_hidden).reg;
  }
  const Reg end = code_.variable(code_.index(0));
  code_.when(may_be_seen, [&] {
    const auto one = [&](const Expr& strip) { find_in_strip(strip, keys, sees_all, end); };
    code_.loop(0, ceil_div(queries_.used, blocks_.how.height), one, 1, blocks_.strips());
  });
  return code_.name(code_.read(end), keys.block() / blocks_.granule + 1) * blocks_.granule;
}

void Reaches::find_in_strip(const Expr& strip, const Span& keys, Reg sees_all, Reg end) {
  const Number all{&code_, code_.index(ceil_div(keys.used, blocks_.granule))};
  const Number at_once = select({&code_, sees_all}, 1, all.like(0));
  const Number from_end{&code_, search(strip, keys, true, at_once.reg)};
  const Number is_blind = from_end.equals(0);
  const Number first = Number{&code_, search(strip, keys, false, select(is_blind, 1, at_once).reg)} - 1;
  const Number count = select(is_blind, 0, all + 1 - from_end - first);
  code_.store(ends_, 2 * strip, first.reg);
  code_.store(ends_, 2 * strip + 1, count.reg);
  code_.write(end, code_.apply(ScalarOp::Max, {code_.read(end), (first + count).reg}));
  set_if(has_skipped_, count < all);
}

Reg Reaches::search(const Expr& strip, const Span& keys, bool is_from_end, Reg given) {
  const int64_t height = blocks_.how.height;
  const Expr granules = ceil_div(keys.used, blocks_.granule);
  const bool varies = (blocks_.attention.body().terms[mask_.holds].axes & set_of(queries_.axes())) != 0;
  const Reg found = code_.variable(given);
  const auto while_blind = [&](const std::function<void()>& look) {
    code_.when(Number{&code_, code_.read(found)}.equals(0).reg, look);
  };
  const auto take_step = [&](const Expr& step) {
    const Expr first_key = keys.first + (is_from_end ? granules - 1 - step : step) * blocks_.granule;
    const auto look = [&](const Expr& row) {
      while_blind([&] {
        code_.when(sees_any(strip * height + row, first_key), [&] { code_.write(found, code_.index(step + 1)); });
      });
    };
    while_blind([&] { code_.loop(0, varies ? min(height, queries_.used - strip * height) : 1, look, 1, height); });
  };
  code_.loop(0, granules, take_step, 1, blocks_.keys.block / blocks_.granule);
  return code_.read(found);
}

Reg Reaches::sees_any(const Expr& query, const Expr& first_key) {
  const Emitter of_query = outer_.at(queries_.axes(), queries_.first + query);
  const int lanes = blocks_.lanes();
  const Reg seen = code_.variable(code_.widen(truth(code_, false), lanes));
  code_.loop(0, blocks_.granule / lanes, [&](const Expr& vector) {
    const Expr keys = first_key + vector * lanes + CodeBuilder::lane(lanes);
    const Reg mask = blocks_.exist(code_, keys, blocks_.granule);
    const Number is_masked{&code_, of_query.at(blocks_.keys.axes, keys, mask).value(mask_.holds)};
    set_if(seen, {&code_, code_.both(mask, (~is_masked).reg)});
  });
  return code_.combine_lanes(ScalarOp::Or, code_.read(seen));
}

Reach Reaches::of(const Expr& strip) const {
  if (mask_.holds == kNoTerm) return {0, blocks_.keys.block};
  const int64_t granules = blocks_.keys.block / blocks_.granule;
  const Expr first = code_.name(code_.load(ends_, 2 * strip), granules);
  return {first * blocks_.granule, code_.name(code_.load(ends_, 2 * strip + 1), granules + 1) * blocks_.granule};
}

}  // namespace fusile::cpu
