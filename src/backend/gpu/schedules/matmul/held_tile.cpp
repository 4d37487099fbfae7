#include "backend/gpu/schedules/matmul/held_tile.h"

#include <algorithm>

#include "backend/gpu/schedules/steps.h"

namespace fusile::gpu {
namespace {

constexpr int kRowsOfThread = 2;
constexpr int kBytesAhead = 32;

}  // namespace

std::optional<std::vector<TermId>> find_roundings(const Tiling& tiling) {
  const Body& body = tiling.gemm.body;
  const std::vector<Gemm::Product>& products = tiling.gemm.products;
  std::vector<bool> is_unrounded(body.terms.size());
  for (const Gemm::Product& product : products) is_unrounded[product.sum] = true;
  const auto unrounded = [&](TermId term) { return term != kNoTerm && is_unrounded[term]; };
  std::vector<TermId> roundings;
  for (TermId id = 0; id < std::ssize(body.terms); ++id) {
    if (std::ranges::none_of(body.terms[id].operands, unrounded)) continue;
    is_unrounded[id] = !is_half(body.terms[id].dtype);
    if (!is_unrounded[id]) roundings.push_back(id);
  }
  if (roundings.size() > products.size() || std::ranges::any_of(body.stores, unrounded, &Body::Store::value) ||
      std::ranges::any_of(body.terms, unrounded, &Term::guard))
    return {};
  // Nothing would hide the wait for those.
  const auto is_for_each = [&](TermId load) { return tiling.loads_for_each_result(body.terms[load]); };
  if (std::ranges::any_of(loads_behind(body, roundings), is_for_each)) return {};
  return roundings;
}

HeldTile::HeldTile(CodeBuilder& code, const Tiling& tiling, const WarpProduct& product, const Expr& quarter)
    : code_(code),
      tiling_(tiling),
      body_(tiling.gemm.body),
      product_(product),
      quarter_(quarter),
      units_(tiling.how.columns / kUnit),
      scalars_(body_, code),
      roundings_(find_roundings(tiling).value()),
      loads_before_(loads_behind(body_, roundings_)),
      loads_after_(loads_behind(body_, stored_values(body_), roundings_)),
      held_(roundings_.size()) {
  // One whose index comes from the product cannot start early.
  for (std::vector<TermId>* loads : {&loads_before_, &loads_after_})
    std::erase_if(*loads, [&](TermId load) { return body_.terms[load].stage > 0; });
  scalars_.hoist();
  for (std::vector<Reg>& runs : held_) {
    while (std::ssize(runs) < kRowsOfThread * units_)
      runs.push_back(code.variable(code.constant(int64_t{0}, {DType::Int32, kPairs})));
  }
  const int runs = kRowsOfThread * units_ / tiling.how.pieces;
  for (const TermId load : loads_after_) {
    if (!tiling.loads_for_each_result(body_.terms[load]) || !is_half(body_.terms[load].dtype)) continue;
    if ((std::ssize(ahead_) + 1) * runs * kWidestAccess > kBytesAhead) break;
    while (std::ssize(ahead_[load]) < runs)
      ahead_[load].push_back(code.variable(code.constant(int64_t{0}, {DType::Int32, kPairs})));
  }
}

Emitter HeldTile::at_row(const TilePlace& place, const Expr& row, Reg exists) const {
  const Expr position = place.first_row + product_.row_in_block(0) + row * kRun;
  // The entry is one that exists, even if the tile does not.
  return scalars_.at(tiling_.gemm.outer, place.entry)
      .at(tiling_.rows.axes, position, code_.both(exists, code_.less(position, tiling_.gemm.count(tiling_.rows.axes))));
}

Emitter HeldTile::at_columns(const Emitter& row, const Expr& columns) const {
  return row.at(tiling_.columns.axes, columns, code_.less(columns, tiling_.gemm.count(tiling_.columns.axes)));
}

HeldTile::Points HeldTile::start_rounding(const TilePlace& place) const {
  std::vector<Emitter> rows;
  for (int row = 0; row < kRowsOfThread; ++row) rows.push_back(at_row(place, row));
  Points pairs(size_t{kPairs} * units_);
  for (int pair = 0; pair < std::ssize(pairs); ++pair) {
    for (Emitter& row : rows) {
      for (const TermId load : loads_before_) {
        if ((body_.terms[load].axes & set_of(tiling_.columns.axes)) == 0) row.value(load);
      }
      pairs[pair].push_back(at_columns(row, place.first_column + pair * kRun + quarter_ * 2 + CodeBuilder::lane(2)));
    }
    for (const TermId load : loads_before_) {
      const Reg value = pairs[pair][0].value(load);
      if ((body_.terms[load].axes & set_of(tiling_.rows.axes)) == 0 && body_.terms[load].guard == kNoTerm)
        pairs[pair][1].bind(load, value);
    }
  }
  return pairs;
}

void HeldTile::hold(Points pairs, const Runs& sums) const {
  const std::vector<Gemm::Product>& products = tiling_.gemm.products;
  for (int run = 0; run < kRowsOfThread * units_; ++run) {
    const auto [row, unit] = std::div(run, units_);
    std::vector<std::vector<Reg>> words(roundings_.size());
    for (int pair = 0; pair < kPairs; ++pair) {
      Emitter& points = pairs[unit * kPairs + pair][row];
      for (size_t k = 0; k < products.size(); ++k) {
        const Reg all = sums[row][tiling_.columns.of_product[k] * units_ + unit];
        points.bind(products[k].sum, code_.shuffle({all}, {2 * pair, 2 * pair + 1}));
      }
      for (size_t k = 0; k < roundings_.size(); ++k)
        words[k].push_back(code_.reinterpret(points.value(roundings_[k]), DType::Int32));
    }
    for (size_t k = 0; k < roundings_.size(); ++k) code_.write(held_[k][run], code_.shuffle(words[k], {0, 1, 2, 3}));
  }
}

std::vector<Emitter> HeldTile::runs_of(const TilePlace& place, const Expr& piece, Reg exists) const {
  const int pieces_of_row = tiling_.how.pieces / kRowsOfThread;
  const Division at = divide(piece, pieces_of_row);
  Emitter row = at_row(place, at.quotient, exists);
  std::vector<Emitter> runs;
  for (int unit = 0; unit < units_ / pieces_of_row; ++unit) {
    const Expr first = place.first_column + (at.remainder * (units_ / pieces_of_row) + unit) * kUnit;
    runs.push_back(at_columns(row, first + quarter_ * kRun + CodeBuilder::lane(kRun)));
  }
  return runs;
}

void HeldTile::load_ahead(const TilePlace& place, const Expr& piece, Reg exists) const {
  if (ahead_.empty()) return;
  std::vector<Emitter> runs = runs_of(place, piece, code_.both(exists, code_.less(piece, tiling_.how.pieces)));
  for (const auto& [load, variables] : ahead_) {
    for (size_t run = 0; run < runs.size(); ++run)
      code_.write(variables[run], code_.reinterpret(code_.widen(runs[run].value(load), kRun), DType::Int32));
  }
}

std::vector<Emitter> HeldTile::start_piece(const TilePlace& place, const Expr& piece, Reg exists) const {
  std::vector<Emitter> runs = runs_of(place, piece, exists);
  for (const auto& [load, variables] : ahead_) {
    for (size_t run = 0; run < runs.size(); ++run)
      runs[run].bind(load, code_.reinterpret(code_.read(variables[run]), body_.terms[load].dtype));
  }
  for (const TermId load : loads_after_) {
    const Term& term = body_.terms[load];
    const bool is_of_row = (term.axes & set_of(tiling_.columns.axes)) == 0;
    for (Emitter& run : runs) run.bind(load, (is_of_row ? runs[0] : run).value(load));
  }
  return runs;
}

void HeldTile::finish_piece(std::vector<Emitter> runs) const {
  for (size_t k = 0; k < roundings_.size(); ++k) {
    for (size_t run = 0; run < runs.size(); ++run) {
      const Reg words = product_.out_of_pairs(code_.read(held_[k][run]));
      runs[run].bind(roundings_[k], code_.reinterpret(words, body_.terms[roundings_[k]].dtype));
    }
    for (size_t run = runs.size(); run < held_[k].size(); ++run)
      code_.write(held_[k][run - runs.size()], code_.read(held_[k][run]));
  }
  for (Emitter& run : runs) run.store_all();
}

}  // namespace fusile::gpu
