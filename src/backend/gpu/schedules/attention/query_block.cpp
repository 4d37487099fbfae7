#include "backend/gpu/schedules/attention/query_block.h"

#include <bit>

#include "backend/gpu/schedules/gemv/layout.h"
#include "kernel/schedule/attention_parts.h"

namespace fusile::gpu {

int rows_of_thread(const Attention& attention, const FlashAttention& how) {
  return known_at_most(attention.count(attention.queries()), kGroups) ? 1 : 2 * how.tiles;
}

QueryBlock::QueryBlock(CodeBuilder& code, const Attention& attention, const FlashAttention& how, const Expr& head,
                       const Expr& first_query)
    : code_(code),
      attention_(attention),
      how_(how),
      queries_(attention.count(attention.queries())),
      keys_(attention.count(attention.keys())),
      thread_(code.coordinate(ins::Coordinate::Kind::Thread, how.threads())),
      quarter_(mod(thread_, kQuarters)),
      first_query_(first_query),
      outer_(Emitter(attention.body(), code).at(attention.outer(), head)) {
  for (int row = 0; row < rows_of_thread(attention, how); ++row) rows_.push_back(at_query(query_of(row)));
}

Expr QueryBlock::query_of(size_t row, bool is_clamped) const {
  const Division place = divide(floor_div(thread_, kQuarters), kGroups);
  const Expr query = (place.quotient + static_cast<int64_t>(row / 2) * how_.warps) * kTileRows +
                     static_cast<int64_t>(row % 2) * kGroups + place.remainder;
  return is_clamped ? min(query, queries_ - first_query_ - 1) : query;
}

Reg QueryBlock::exists(size_t row) const {
  return exact_div(queries_, how_.queries()) ? kNoReg : code_.less(first_query_ + query_of(row), queries_);
}

int64_t QueryBlock::most_queries() const { return std::clamp<int64_t>(queries_.range().max, 1, how_.queries()); }

Emitter QueryBlock::at_query(const Expr& query) const {
  return outer_.clamped(attention_.queries(), first_query_ + query, how_.queries());
}

Emitter QueryBlock::at_keys(const Emitter& from, const Expr& block, int unit, bool may_end) const {
  const Expr keys = block * how_.keys + unit * kUnit + quarter_ * kRun + CodeBuilder::lane(kRun);
  return from.at(attention_.keys(), keys, !may_end || exact_div(keys_, how_.keys) ? kNoReg : code_.less(keys, keys_));
}

Number QueryBlock::in_any_thread(Number bits) const {
  const int of_warps = code_.allocate(Code::Buffer::Space::Shared, bits.dtype(), how_.warps);
  bits.reg = code_.combine_threads(ScalarOp::Or, bits.reg, kWarpThreads);
  code_.append({ins::Barrier{}});
  code_.store(of_warps, floor_div(thread_, kWarpThreads), bits.reg, code_.less(mod(thread_, kWarpThreads), 1));
  code_.append({ins::Barrier{}});
  // Without this thread's own, the compiler can tell that a whole warp takes each branch on the result.
  bits = bits.like(0);
  for (int warp = 0; warp < how_.warps; ++warp) bits = bits | Number{&code_, code_.load(of_warps, warp)};
  return bits;
}

bool QueryBlock::has_proof() const {
  return attention_.mask.for_block.holds != kNoTerm && attention_.mask.for_block.is_sharp;
}

bool QueryBlock::has_plain_blocks() const {
  // Few queries wait for memory and for their code, and not for arithmetic.
  if (known_at_most(queries_, kTileRows)) return false;
  if (has_proof() && !attention_.mask.conditions.empty()) return true;
  return !exact_div(keys_, how_.keys) && !known_at_most(keys_, how_.keys);
}

Number QueryBlock::bit(Reg is_set, const Expr& position) const {
  return Number{&code_, is_set}.cast(DType::Int64).apply(ScalarOp::Shl, Number{&code_, code_.data(position)});
}

Reg QueryBlock::sees(Emitter run) const {
  return code_.combine_lanes(ScalarOp::Or,
                             code_.both(run.mask(), (~Number{&code_, run.value(attention_.mask.holds)}).reg));
}

Reg QueryBlock::sees_any(const Expr& block) const {
  std::vector<Reg> seen;
  for (const Emitter& row : rows_) {
    for (int unit = 0; unit < how_.keys / kUnit; ++unit) seen.push_back(sees(at_keys(row, block, unit)));
  }
  return code_.combine_all(ScalarOp::Or, seen);
}

Emitter QueryBlock::proof_for(const Expr& block, int helpers) const {
  Emitter proof = outer_;
  const auto bind = [&](bool is_of_keys, const Expr& first, int most) {
    const int lanes = std::clamp(static_cast<int>(std::bit_floor<unsigned>(most / helpers)), 1, kRun);
    bind_extremes_together(code_, attention_, proof, {is_of_keys, first, most, lanes}, helpers, mod(thread_, helpers));
  };
  bind(false, first_query_, static_cast<int>(std::min<int64_t>(how_.queries(), round_up(most_queries(), kRun))));
  bind(true, block * how_.keys, how_.keys);
  bind_lookups(code_, attention_, proof);
  return proof;
}

QueryBlock::Survey QueryBlock::survey(const Expr& count, const std::function<Expr(const Expr&)>& block_of) const {
  const Mask& mask = attention_.mask;
  const Number one{&code_, code_.constant(int64_t{1}, {DType::Int64})};
  const Number all = one.apply(ScalarOp::Shl, Number{&code_, code_.data(count)}) - 1;
  Number bits = all;
  // A few neighbouring threads look at each block.
  const auto helpers = static_cast<int>(std::bit_floor<unsigned>(how_.warps));
  const Expr own = code_.name(code_.index(min(floor_div(thread_, helpers), count - 1)), kRound);
  if (has_proof()) {
    Emitter proof = proof_for(block_of(own), helpers);
    const auto fails = [&](TermId holds) { return (~Number{&code_, proof.value(holds)}).reg; };
    bits = bit(fails(mask.for_block.holds), own);
    if (has_plain_blocks() && !mask.conditions.empty())
      bits = bits | bit(fails(mask.for_block.other_holds), own + kRound);
    bits = in_any_thread(bits);
  } else if (mask.holds != kNoTerm) {
    // A sample shows most of the blocks that are seen. Only the others are read whole.
    const Emitter row = at_query(mod(thread_, helpers) * (how_.queries() / helpers));
    const Number sampled = in_any_thread(bit(sees(at_keys(row, block_of(own), 0)), own));
    const Reg seen = code_.variable(sampled.reg);
    const auto look = [&](const Expr& turn) {
      const Number is_known = sampled.apply(ScalarOp::Shr, Number{&code_, code_.data(turn)}) & 1;
      code_.when(is_known.equals(0).reg, [&] {
        code_.write(seen, (bit(sees_any(block_of(turn)), turn) | Number{&code_, code_.read(seen)}).reg);
      });
    };
    code_.when((~sampled.equals(all)).reg, [&] {
      code_.loop(0, count, look, 1, kRound);
      code_.write(seen, in_any_thread({&code_, code_.read(seen)}).reg);
    });
    bits.reg = code_.read(seen);
  }
  if (has_plain_blocks() && !exact_div(keys_, how_.keys)) {
    const Number keys{&code_, code_.data(keys_)};
    bits =
        bits | bit((keys < Number{&code_, code_.data((block_of(count - 1) + 1) * how_.keys)}).reg, count - 1 + kRound);
  }
  return {all.cast(DType::Int32), bits.cast(DType::Int32), (bits >> kRound).cast(DType::Int32)};
}

}  // namespace fusile::gpu
