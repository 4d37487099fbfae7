#include "kernel/schedule/attention_parts.h"

namespace fusile {

void bind_extremes(CodeBuilder& code, const Attention& attention, Emitter& proof, const Edge& edge) {
  const Body& body = attention.body();
  const std::vector<int>& axes = edge.is_of_keys ? attention.keys() : attention.queries();
  struct Extreme {
    TermId id;
    ScalarOp combine;
    Reg identity;
    Reg variable;
  };
  std::vector<Extreme> extremes;
  for (const TermId id : attention.mask.for_block.extremes) {
    if (((body.terms[body.terms[id].operands[0]].axes & body.key_axes()) != 0) != edge.is_of_keys) continue;
    const ScalarOp combine = body.terms[id].as<term::Reduce>()->combine;
    const Reg identity = code.constant(identity_of(combine, DType::Int64), {DType::Int64, edge.lanes});
    extremes.push_back({id, combine, identity, code.variable(identity)});
  }
  const Expr extent = attention.count(axes);
  const auto take = [&](const Expr& step) {
    const Expr positions = edge.first + step * edge.lanes + CodeBuilder::lane(edge.lanes);
    const Reg mask = exact_div(extent, edge.lanes) ? kNoReg : code.less(positions, extent);
    Emitter points = proof.at(axes, positions, mask);
    for (const auto& [id, combine, identity, variable] : extremes) {
      Reg value = points.value(body.terms[id].operands[0]);
      if (mask != kNoReg) value = code.apply(ScalarOp::Select, {mask, value, identity});
      code.write(variable, code.apply(combine, {code.read(variable), value}));
    }
  };
  const Expr steps = ceil_div(min(edge.most, extent - edge.first), edge.lanes);
  code.loop(0, extremes.empty() ? 0 : steps, take, 1, edge.most / edge.lanes);
  for (const Extreme& each : extremes) proof.bind(each.id, code.combine_lanes(each.combine, code.read(each.variable)));
}

Number value_or(CodeBuilder& code, Emitter& points, TermId id, double absent, int lanes) {
  const Number value{&code, code.widen(points.value(id), lanes)};
  const Reg mask = points.mask();
  return mask == kNoReg ? value : select({&code, mask}, value, value.like(absent));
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
