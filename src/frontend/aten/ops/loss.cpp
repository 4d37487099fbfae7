// Loss functions.

#include "frontend/aten/ops/indexing.h"
#include "frontend/aten/rules.h"

namespace fusile::aten {
namespace {

enum class Reduction : uint8_t { None, Mean, Sum };

Reduction reduction_at(const Call& call, int position) {
  const int64_t number = call.constant(position);
  decline_unless(number >= 0 && number <= static_cast<int>(Reduction::Sum));
  return static_cast<Reduction>(number);
}

Value total(Value x) {
  const Dims dims = dim_range(0, x.rank());
  return sum(x, dims).squeeze(dims);
}

Value reduced(Value losses, Reduction reduction) {
  if (reduction == Reduction::None) return losses;
  return reduction == Reduction::Sum ? total(losses) : total(losses) / count(losses, dim_range(0, losses.rank()));
}

/// Gives the loss and the total weight. An ignored target reads class 0, whose score is then dropped.
Values negative_log_likelihood(const Call& call) {
  const bool batched = call.tensor(0).rank() > 1;
  const Value scores = batched ? call.tensor(0) : call.tensor(0).unsqueeze(0);
  const Value targets = call.operand(1, DType::Int64);
  decline_unless(call.tensor(1).dtype() == DType::Int64 || call.tensor(1).dtype() == DType::UInt8);
  if (batched) targets.require_sizes(scores.squeeze({1}).sizes());
  if (call.has(2)) call.tensor(2).require_sizes({scores.size(1)});
  const Value counted = targets != call.operand(4, DType::Int64);
  const Value classes = where(counted, targets, 0);
  const Value picked = gather_along(scores, 1, batched ? classes.unsqueeze(1) : classes.reshape({1, 1})).squeeze({1});
  const Value weights = call.has(2) ? look_up(call.tensor(2), 0, classes) : call.full(1.0, scores.dtype());
  const Value losses = where(counted, -picked * weights, 0);

  const Reduction reduction = reduction_at(call, 3);
  if (reduction == Reduction::None && batched) return {losses, call.full(0.0, call.dtype())};
  const Value total_weight = total(where(counted, weights, 0));
  return {reduction == Reduction::Mean ? total(losses) / total_weight : total(losses), total_weight};
}

/// Every class is compared with the target, which fuses where writing into zeros would not.
Value negative_log_likelihood_backward(const Call& call) {
  const Value targets = call.operand(2, DType::Int64);
  const Value counted = targets != call.operand(5, DType::Int64);
  const int dim = call.rank() > 1 ? 1 : 0;
  // Looking the classes up checks them, which the loss does not if only its gradient is wanted.
  const Shape all_classes{call.sizes()[dim]};
  const Value wanted = look_up(call.iota(index_of(all_classes)[0], all_classes), 0, where(counted, targets, 0));
  Value gradient = -call.operand(0);
  if (reduction_at(call, 4) == Reduction::Mean) gradient = gradient / call.operand(6);
  if (call.has(3)) gradient = gradient * look_up(call.tensor(3), 0, wanted);
  const auto by_class = [&](Value x) { return dim == 0 ? x : x.broadcast(targets.sizes()).unsqueeze(dim); };
  const Value classes = call.iota(index_of(call.sizes())[dim], call.sizes());
  return where(classes == by_class(wanted), by_class(where(counted, gradient, 0)), 0);
}

/// The gradient of a loss that depends on the error alone, and has this `slope`.
auto error_backward(Value (*slope)(const Call& call, Value error)) {
  return [=](const Call& call) {
    const Value slopes = slope(call, call.operand(1) - call.operand(2));
    const Value gradient = call.operand(0);
    const bool averaged = reduction_at(call, 3) == Reduction::Mean;
    return slopes * (averaged ? gradient / count(slopes, dim_range(0, slopes.rank())) : gradient);
  };
}

Value mse_slope(const Call& /*call*/, Value error) { return 2 * error; }

Value huber_slope(const Call& call, Value error) {
  decline_unless(call.real(4) > 0);
  return minimum(maximum(error, -call.real(4)), call.real(4));
}

Value smooth_l1_slope(const Call& call, Value error) { return huber_slope(call, error) / call.real(4); }

Value error_of(const Call& call) { return call.operand(0) - call.operand(1); }

Value huber(const Call& call) {
  const Value distance = abs(error_of(call));
  const double delta = call.real(3);
  decline_unless(delta > 0);
  const Value losses = where(distance < delta, 0.5 * square(distance), delta * (distance - delta / 2));
  return reduced(losses, reduction_at(call, 2));
}

Value smooth_l1(const Call& call) {
  const Value distance = abs(error_of(call));
  const double beta = call.real(3);
  decline_unless(beta >= 0);
  return reduced(where(distance < beta, 0.5 * square(distance) / beta, distance - beta / 2), reduction_at(call, 2));
}

Value binary_cross_entropy_with_logits(const Call& call) {
  const Value x = call.operand(0);
  const Value target = call.operand(1);
  x.require_sizes(target.sizes());
  Value log_sigmoid = minimum(x, 0) - log1p(exp(-abs(x)));
  if (call.has(3)) log_sigmoid = log_sigmoid * fma(call.operand(3) - 1, target, 1);
  const Value losses = (1 - target) * x - log_sigmoid;
  const Value weighted = call.has(2) ? losses * call.operand(2) : losses;
  weighted.require_sizes(x.sizes());
  return reduced(weighted, reduction_at(call, 4));
}

}  // namespace

Rules loss_rules() {
  return {
      {"nll_loss_forward nll_loss2d_forward", negative_log_likelihood},
      {"mse_loss", [](const Call& call) { return reduced(square(error_of(call)), reduction_at(call, 2)); }},
      {"huber_loss", huber},
      {"smooth_l1_loss", smooth_l1},
      {"nll_loss_backward nll_loss2d_backward", negative_log_likelihood_backward},
      {"mse_loss_backward", error_backward(mse_slope)},
      {"huber_loss_backward", error_backward(huber_slope)},
      {"smooth_l1_loss_backward", error_backward(smooth_l1_slope)},
      {"binary_cross_entropy_with_logits", binary_cross_entropy_with_logits},
  };
}

}  // namespace fusile::aten
