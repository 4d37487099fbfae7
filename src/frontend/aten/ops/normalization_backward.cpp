// The gradients of softmax and the norms. Argument 0 is the gradient of the result.

#include "frontend/aten/ops/normalization.h"
#include "frontend/aten/rules.h"

namespace fusile::aten {
namespace {

Value softmax_backward(const Call& call) {
  const Value gradient = call.tensor(0);
  const Value y = call.tensor(1);
  return y * (gradient - sum(gradient * y, softmax_dims(call, 2)));
}

/// The sum along `dims`. That of a loss's gradient, which is zero but at each row's label, takes no pass over the rows.
Value total_of(Value gradient, const Dims& dims) {
  GraphBuilder& graph = gradient.graph();
  const Node choice = graph[gradient.id()];
  if (dims.size() != 1 || !choice.applies(ScalarOp::Select) || !graph[choice.operands[0]].applies(ScalarOp::Eq))
    return sum(gradient, dims);
  const Expr along = index_of(choice.sizes)[dims[0]];
  const auto is_of_row = [&](ValueId value) {
    return graph[value].is<op::View>() && !mentions(graph[value].as<op::View>()->map, along);
  };
  const std::vector<ValueId> compared = graph[choice.operands[0]].operands;
  const auto* positions = graph[compared[0]].as<op::Iota>();
  const bool is_one_hot = positions != nullptr && positions->value == along && is_of_row(compared[1]) &&
                          is_of_row(choice.operands[1]) && gradient.with(choice.operands[2]).literal() == 0;
  if (!is_one_hot || !known_at_most(1, choice.sizes[dims[0]])) return sum(gradient, dims);
  const Value last = gradient.with(compared[0]).slice(dims[0], choice.sizes[dims[0]] - 1, 1);
  const Value label = gradient.with(compared[1]).slice(dims[0], 0, 1);
  return where((label >= 0) & (label <= last), gradient.with(choice.operands[1]).slice(dims[0], 0, 1), 0) + 0;
}

Value log_softmax_backward(const Call& call) {
  const Value gradient = call.tensor(0);
  return gradient -
         exp(call.tensor(1), allows_approximation(call.tensor(1))) * total_of(gradient, softmax_dims(call, 2));
}

Values weight_norm_backward(const Call& call) {
  const Value gradient = call.tensor(0);
  const Value direction = call.tensor(1);
  const Value norms = call.tensor(3);
  const Value of_length = sum(gradient * direction, dims_of_weight_norm(call, 4, direction, call.tensor(2))) / norms;
  return {call.tensor(2) / norms * (gradient - direction * (of_length / norms)), of_length};
}

/// Those of the gradients for the input, weight and bias that argument `mask` asks for. The others are None.
Values requested(const Call& call, int mask, const Values& gradients) {
  if (call.results().size() == gradients.size()) return gradients;
  const std::vector<bool> wanted = call.flags(mask);
  Values results;
  for (size_t k = 0; k < gradients.size(); ++k) {
    if (wanted.at(k)) results.push_back(gradients[k]);
  }
  decline_unless(results.size() == call.results().size());
  return results;
}

Value total(Value x, const Dims& dims) { return sum(x, dims).squeeze(dims); }

/// The input's gradient, given that of `normal`: the input less its mean, times `scale`.
Value through_moments(Value gradient, Value normal, Value scale, const Dims& dims) {
  return scale * (gradient - fma(normal, mean(gradient * normal, dims), mean(gradient, dims)));
}

Values layer_norm_backward(const Call& call) {
  const Value gradient = call.tensor(0);
  const Value x = call.tensor(1);
  const Dims dims = normalized_dims(call, x, 2);
  const Dims rows = dim_range(0, dims.at(0));
  Shape statistics = x.sizes();
  for (const int dim : dims) statistics[dim] = 1;
  const Value scale = parameter(call, 4, 1).reshape(statistics);
  const Value normal = (x - parameter(call, 3, 0).reshape(statistics)) * scale;
  return requested(call, 7,
                   {through_moments(gradient * parameter(call, 5, 1), normal, scale, dims),
                    total(gradient * normal, rows), total(gradient, rows)});
}

Values rms_norm_backward(const Call& call) {
  const Value gradient = call.tensor(0);
  const Value x = call.tensor(1);
  const Dims dims = normalized_dims(call, x, 2);
  const Value scale = parameter(call, 3, 1);
  const Value normal = x * scale;
  const Value weighted = gradient * parameter(call, 4, 1);
  return requested(call, 5,
                   {scale * (weighted - normal * mean(weighted * normal, dims)),
                    total(gradient * normal, dim_range(0, dims.at(0)))});
}

/// The pixels are summed once, for each channel of each sample. All else follows from those sums.
Values group_norm_backward(const Call& call) {
  const Value gradient = in_groups(call.tensor(0), call.integer(8));
  const Value x = in_groups(call.tensor(1), call.integer(8));
  const Dims pixels = dim_range(3, x.rank());
  const auto spread = [&](Value values, Shape sizes) {
    sizes.resize(x.rank(), 1);
    return values.reshape(sizes);
  };
  const Value scale = spread(parameter(call, 3, 1), {x.size(0), x.size(1)});
  const Value normal = (x - spread(parameter(call, 2, 0), {x.size(0), x.size(1)})) * scale;
  const Value weight = spread(parameter(call, 4, 1).broadcast({call.tensor(1).size(1)}), {1, x.size(1), x.size(2)});
  const Value for_weight = sum(gradient * normal, pixels);
  const Value for_bias = sum(gradient, pixels);
  const auto group_mean = [&](Value sums) { return sum(sums * weight, {2}) / count(x, dim_range(2, x.rank())); };
  const Value for_input = scale * (gradient * weight - fma(normal, group_mean(for_weight), group_mean(for_bias)));
  const auto by_channel = [&](Value sums) { return sum(sums, {0}).reshape({call.tensor(1).size(1)}); };
  return requested(call, 9, {for_input.reshape(call.tensor(1).sizes()), by_channel(for_weight), by_channel(for_bias)});
}

Values batch_norm_backward(const Call& call) {
  const Value gradient = call.tensor(0);
  const Value x = call.tensor(1);
  const Dims dims = batch_dims(x);
  const bool training = call.flag(7);
  const auto channels = [&](int position) { return along_channels(parameter(call, position, 1), x); };
  decline_unless(call.has(training ? 5 : 3) && call.has(training ? 6 : 4));
  const Value scale = training ? channels(6) : rsqrt(channels(4) + call.real(8));
  const Value normal = (x - channels(training ? 5 : 3)) * scale;
  const Value slope = scale * channels(2);
  return requested(call, 9,
                   {training ? through_moments(gradient, normal, slope, dims) : gradient * slope,
                    total(gradient * normal, dims), total(gradient, dims)});
}

}  // namespace

Rules softmax_backward_rules() {
  return {
      {"_softmax_backward_data", softmax_backward},
      {"_log_softmax_backward_data", log_softmax_backward},
  };
}

Rules normalization_backward_rules() {
  return {
      {"native_layer_norm_backward", layer_norm_backward},
      {"_weight_norm_interface_backward", weight_norm_backward},
      {"_fused_rms_norm_backward", rms_norm_backward},
      {"native_group_norm_backward", group_norm_backward},
      {"native_batch_norm_backward batch_norm_backward", batch_norm_backward},
  };
}

}  // namespace fusile::aten
