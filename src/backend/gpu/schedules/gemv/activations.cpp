#include "backend/gpu/schedules/gemv/activations.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "backend/gpu/schedules/reduction/thread_group.h"

namespace fusile::gpu {
namespace {

constexpr int kNormLanes = 8;

}  // namespace

GemvActivations::GemvActivations(const Gemv& gemv, const GemvLayout& layout, CodeBuilder& code, Emitter outer,
                                 Expr first_row)
    : gemv_(gemv), layout_(layout), code_(code), outer_(std::move(outer)), first_row_(std::move(first_row)) {}

void GemvActivations::prepare() {
  for (const std::vector<TermId>& pass : gemv_.norms) emit_norms(pass);
  if (layout_.how.staged) stage();
}

Emitter GemvActivations::at_row(const Expr& row) const {
  Emitter result = outer_.clamped(gemv_.rows, first_row_ + row, layout_.how.rows);
  for (const auto& [norm, buffer] : totals_) result.bind(norm, code_.load(buffer, min(row, layout_.live_rows - 1)));
  return result;
}

/// The block's threads form a team for each row. Any other teams idle.
void GemvActivations::emit_norms(std::span<const TermId> pass) {
  const int64_t rows = layout_.live_rows;
  const int size = std::gcd(layout_.threads(), static_cast<int>(std::bit_floor<uint64_t>(layout_.threads() / rows)));
  const int teams = layout_.threads() / size;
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
    code_.when(code_.less(team.number(), rows), [&] { code_.loop(0, ceil_div(depth, size * kNormLanes), add, 4); });
    const Reg combined = team.combine(op, code_.combine_lanes(op, code_.read(total)));
    const int buffer = totals_[norm] = code_.allocate(Code::Buffer::Space::Shared, term.dtype, teams);
    code_.when(code_.less(team.member(), 1), [&] { code_.store(buffer, team.number(), combined); });
  }
  code_.append({ins::Barrier{}});
}

Fragment GemvActivations::compute(TermId activation, const GemvLayout::Piece& piece, const Emitter& of_row) const {
  const int lanes = layout_.depth_lanes;
  Fragment fragment;
  for (const Reg vector :
       gemv_.by_code(code_, of_row.at(gemv_.groups, piece.group), activation, piece.first, lanes, piece.in_line))
    std::ranges::copy(scalars_of(code_, vector, lanes), std::back_inserter(fragment));
  return layout_.masked(code_, fragment, piece);
}

int GemvActivations::staged_lanes(TermId activation) const {
  return std::gcd(layout_.fragment_size(), kWidestAccess / byte_size(gemv_.body.terms[activation].dtype));
}

/// The threads of a warp read consecutive vectors, so no banks conflict.
Expr GemvActivations::staged_at(TermId activation, const Expr& unit, int vector, const Expr& row,
                                const Expr& quarter) const {
  const int lanes = staged_lanes(activation);
  const Expr vectors = (unit * (layout_.fragment_size() / lanes) + vector) * layout_.live_rows + row;
  return (vectors * kQuarters + quarter) * lanes + CodeBuilder::lane(lanes);
}

void GemvActivations::stage() {
  for (const Gemv::Product& product : gemv_.products) {
    const TermId activation = layout_.factors(product)[0];
    const DType dtype = gemv_.body.terms[activation].dtype;
    if (!staged_.contains(activation))
      staged_[activation] = code_.allocate(Code::Buffer::Space::Shared, dtype, layout_.staged_elements());
  }
  const Shape places{layout_.units(), layout_.live_rows, kQuarters};
  const auto stage_piece = [&](const Shape& place) {
    const GemvLayout::Piece piece = layout_.piece(code_, place[0], place[2], true);
    const Emitter of_row = at_row(place[1]);
    for (const auto& [activation, buffer] : staged_) {
      const Fragment fragment = compute(activation, piece, of_row);
      std::vector<int> lanes(staged_lanes(activation));
      for (int vector = 0; vector * lanes.size() < fragment.size(); ++vector) {
        std::iota(lanes.begin(), lanes.end(), vector * lanes.size());
        code_.store(buffer, staged_at(activation, place[0], vector, place[1], place[2]),
                    code_.shuffle(fragment, lanes));
      }
    }
  };
  const Expr thread = code_.coordinate(ins::Coordinate::Kind::Thread, layout_.threads());
  const Expr count = element_count(places);
  const auto take_step = [&](const Expr& step) {
    const Expr position = step * layout_.threads() + thread;
    code_.when(code_.less(position, count),
               [&] { stage_piece(unflatten_index(code_.name(code_.index(position), count), places)); });
  };
  code_.loop(0, ceil_div(count, layout_.threads()), take_step, 2);
  code_.append({ins::Barrier{}});
}

Fragment GemvActivations::load(TermId activation, const Expr& unit, const Expr& row, const Expr& quarter) const {
  const int lanes = staged_lanes(activation);
  Fragment fragment;
  for (int vector = 0; vector * lanes < layout_.fragment_size(); ++vector) {
    const Expr offset = staged_at(activation, unit, vector, min(row, layout_.live_rows - 1), quarter);
    std::ranges::copy(scalars_of(code_, code_.load(staged_.at(activation), offset), lanes),
                      std::back_inserter(fragment));
  }
  return fragment;
}

}  // namespace fusile::gpu
