#include "kernel/schedule/attention_parts.h"

namespace fusile {

namespace {

/// Those of the mask's proof that lie along the edge.
std::vector<TermId> extremes_along(const Attention& attention, const Edge& edge) {
  const Body& body = attention.body();
  std::vector<TermId> extremes = attention.mask.for_block.extremes;
  std::erase_if(extremes, [&](TermId id) {
    return ((body.terms[body.terms[id].operands[0]].axes & body.key_axes()) != 0) != edge.is_of_keys;
  });
  return extremes;
}

ScalarOp combine_of(const Term& extreme) { return extreme.as<term::Reduce>()->combine; }

/// Visits one point in each cell that the walks touch.
void walk_cells(CodeBuilder& code, const Body& body, Emitter& proof, Emitter at, std::span<const Lookup::Walk> walks,
                const std::function<void(Emitter&)>& visit) {
  if (walks.empty()) return visit(at);
  const Lookup::Walk& walk = walks[0];
  const Expr cells = ceil_div(body.axes[walk.axis].extent, walk.step);
  const auto cell = [&](TermId id) { return code.name(code.cast(proof.value(id), code.index_dtype()), cells); };
  const auto take = [&](const Expr& number) {
    walk_cells(code, body, proof, at.at(std::span(&walk.axis, 1), number * walk.step), walks.subspan(1), visit);
  };
  const Expr first = cell(walk.first);
  code.loop(first, cell(walk.last) + 1, take, 1, cells);
}

}  // namespace

void bind_extremes(CodeBuilder& code, const Attention& attention, Emitter& proof, const Edge& edge) {
  const std::vector<Term>& terms = attention.body().terms;
  const std::vector<int>& axes = edge.is_of_keys ? attention.keys() : attention.queries();
  const auto identity = [&](TermId id) {
    return code.constant(identity_of(combine_of(terms[id]), DType::Int64), {DType::Int64, edge.lanes});
  };
  std::map<TermId, Reg> variables;
  for (const TermId id : extremes_along(attention, edge)) variables[id] = code.variable(identity(id));
  const Expr extent = attention.count(axes);
  const auto take = [&](const Expr& step) {
    const Expr positions = edge.first + step * edge.lanes + CodeBuilder::lane(edge.lanes);
    const Reg mask = exact_div(extent, edge.lanes) ? kNoReg : code.less(positions, extent);
    Emitter points = proof.at(axes, positions, mask);
    for (const auto& [id, variable] : variables) {
      Reg value = points.value(terms[id].operands[0]);
      if (mask != kNoReg) value = code.apply(ScalarOp::Select, {mask, value, identity(id)});
      code.write(variable, code.apply(combine_of(terms[id]), {code.read(variable), value}));
    }
  };
  const Expr steps = ceil_div(min(edge.most, extent - edge.first), edge.lanes);
  code.loop(0, variables.empty() ? 0 : steps, take, 1, edge.most / edge.lanes);
  for (const auto& [id, variable] : variables)
    proof.bind(id, code.combine_lanes(combine_of(terms[id]), code.read(variable)));
}

void bind_extremes_together(CodeBuilder& code, const Attention& attention, Emitter& proof, const Edge& edge,
                            int threads, const Expr& thread) {
  const std::vector<Term>& terms = attention.body().terms;
  const std::vector<int>& axes = edge.is_of_keys ? attention.keys() : attention.queries();
  std::vector<Emitter> steps;
  for (int64_t first = 0; first < edge.most; first += int64_t{edge.lanes} * threads) {
    const Expr step = min(first / edge.lanes + thread, edge.most / edge.lanes - 1);
    steps.push_back(proof.clamped(axes, edge.first + step * edge.lanes + CodeBuilder::lane(edge.lanes), edge.most));
  }
  for (const TermId id : extremes_along(attention, edge)) {
    std::vector<Reg> values;
    for (Emitter& points : steps) values.push_back(points.value(terms[id].operands[0]));
    const bool are_narrow = std::ranges::all_of(values, [&](Reg value) { return code.is_narrow(value); });
    for (Reg& value : values) value = code.cast(value, are_narrow ? DType::Int32 : DType::Int64);
    const ScalarOp combine = combine_of(terms[id]);
    const Reg own = code.combine_lanes(combine, code.combine_all(combine, values));
    proof.bind(id, code.cast(code.combine_threads(combine, own, threads), DType::Int64));
  }
}

void bind_lookups(CodeBuilder& code, const Attention& attention, Emitter& proof) {
  const std::vector<Term>& terms = attention.body().terms;
  for (const Lookup& lookup : attention.mask.for_block.lookups) {
    std::map<TermId, Reg> variables;
    for (const TermId id : lookup.extremes)
      variables[id] = code.variable(code.constant(identity_of(combine_of(terms[id]), DType::Int64), {DType::Int64}));
    walk_cells(code, attention.body(), proof, proof, lookup.walks, [&](Emitter& cell) {
      for (const auto& [id, variable] : variables) {
        const Reg value = cell.value(terms[id].operands[0]);
        code.write(variable, code.apply(combine_of(terms[id]), {code.read(variable), value}));
      }
    });
    for (const auto& [id, variable] : variables) proof.bind(id, code.read(variable));
  }
}

std::optional<Number> bind_statistics(const Attention& attention, Emitter& of_query,
                                      const std::optional<SoftmaxResults>& softmax) {
  if (!softmax) return {};
  const Number total = softmax->total;
  for (const TermId id : attention.statistics) {
    const auto [part, zeroes] = *attention.body().terms[id].as<term::Softmax>();
    const Number whole = select(total.equals(0), zeroes ? 0 : kNaN, total * (1 / softmax->weight_scale));
    of_query.bind(id, (part == op::Attention::Kind::Total ? whole : softmax->largest).reg);
  }
  const Number scale = total.like(1) / total;
  return attention.zeroes_masked_rows ? select(total.equals(0), 0, scale) : scale;
}

}  // namespace fusile
