#include "frontend/torch/host/shim_call.h"

#include <algorithm>
#include <map>

#include "frontend/torch/host/host.h"

namespace fusile::torch {
namespace {

using Arguments = std::vector<aten::Argument>;

/// The tensors of one call. Those that an operator was not given, or has not returned, are null.
struct Frame {
  std::array<RawTensor, 4> in{};
  std::array<RawTensor, 9> out{};

  RawTensor* optional(size_t position) { return in[position] == nullptr ? nullptr : &in[position]; }
};
using Invoke = std::function<Status(Frame&)>;

double number(const aten::Argument& argument) {
  if (const auto* real = std::get_if<double>(&argument.value)) return *real;
  if (const auto* truth = std::get_if<bool>(&argument.value)) return *truth ? 1 : 0;
  return static_cast<double>(std::get<Expr>(argument.value).hint());
}

int32_t flag(const aten::Argument& argument) { return std::get<bool>(argument.value) ? 1 : 0; }

/// A `float?`, which a shim takes by pointer.
struct OptionalNumber {
  explicit OptionalNumber(const aten::Argument& argument)
      : given(!std::holds_alternative<std::monostate>(argument.value)), value(given ? number(argument) : 0) {}
  const double* pointer() const { return given ? &value : nullptr; }
  bool given;
  double value;
};

Invoke cpu_attention(Shim shim, const Arguments& a) {
  return [=, dropout = number(a[3]), causal = flag(a[4]), scale = OptionalNumber(a[6])](Frame& f) {
    return shim(f.in[0], f.in[1], f.in[2], dropout, causal, f.optional(3), scale.pointer(), &f.out[0], &f.out[1]);
  };
}

Invoke efficient_attention(Shim shim, const Arguments& a) {
  return
      [=, log_sum = flag(a[4]), dropout = number(a[5]), causal = flag(a[6]), scale = OptionalNumber(a[7])](Frame& f) {
        return shim(f.in[0], f.in[1], f.in[2], f.optional(3), log_sum, dropout, causal, scale.pointer(), &f.out[0],
                    &f.out[1], &f.out[2], &f.out[3]);
      };
}

Invoke cudnn_attention(Shim shim, const Arguments& a) {
  return [=, log_sum = flag(a[4]), dropout = number(a[5]), causal = flag(a[6]), debug = flag(a[7]),
          scale = OptionalNumber(a[8])](Frame& f) {
    std::array<int64_t, 2> lengths{};  // already known from tracing
    return shim(f.in[0], f.in[1], f.in[2], f.optional(3), log_sum, dropout, causal, debug, scale.pointer(), &f.out[0],
                &f.out[1], &f.out[2], &f.out[3], &lengths[0], &lengths[1], &f.out[6], &f.out[7], &f.out[8]);
  };
}

struct Recipe {
  Invoke (*prepare)(Shim, const Arguments&);
  size_t argument_count;  ///< a later PyTorch may add arguments that the shim cannot pass
};

const std::map<std::string_view, Recipe> kRecipes{
    {"_scaled_dot_product_flash_attention_for_cpu.default", {cpu_attention, 7}},
    {"_scaled_dot_product_efficient_attention.default", {efficient_attention, 8}},
    {"_scaled_dot_product_cudnn_attention.default", {cudnn_attention, 9}},
};

/// Shims skip the dispatcher's check of devices, and take their other arguments as constants.
bool suits_a_shim(const aten::Argument& argument, Device device) {
  if (const auto* tensor = std::get_if<aten::Tensor>(&argument.value)) return tensor->meta.device == device;
  const auto* integer = std::get_if<Expr>(&argument.value);
  return integer == nullptr || integer->constant();
}

class ShimCall final : public LibraryCall {
 public:
  ShimCall(Invoke invoke, std::string event, std::shared_ptr<const LibraryCall> general)
      : invoke_(std::move(invoke)), event_(std::move(event)), general_(std::move(general)) {}

  Traits traits() const override { return {.result_count = general_->traits().result_count, .event = event_}; }

  void run(Host& host, std::span<const Handle> operands, std::span<Handle> results,
           std::span<int64_t> sizes) const override {
    Frame frame;
    std::ranges::transform(operands, frame.in.begin(), &Handle::get);
    // A shim only says that it failed. From Python, the operator raises its real exception.
    if (invoke_(frame) != 0) return general_->run(host, operands, results, sizes);
    std::ranges::transform(std::span(frame.out).first(results.size()), results.begin(), own_tensor);
  }

 private:
  Invoke invoke_;
  std::string event_;  ///< shims bypass the dispatcher, which is what the profiler watches
  std::shared_ptr<const LibraryCall> general_;
};

}  // namespace

std::shared_ptr<const LibraryCall> fastest_call(const aten::Operator& op, std::shared_ptr<const LibraryCall> general) {
  const auto found = kRecipes.find(op.name);
  if (found == kRecipes.end()) return general;
  const auto& [prepare, argument_count] = found->second;
  const Device device = op.results.front().device;
  const auto suits = [&](const aten::Argument& argument) { return suits_a_shim(argument, device); };
  const bool exists = (device.kind == Device::Kind::Cpu) == (prepare == cpu_attention);
  if (!exists || op.arguments.size() != argument_count || !std::ranges::all_of(op.arguments, suits)) return general;
  const std::string stem = op.name.substr(0, op.name.find('.'));
  return std::make_shared<ShimCall>(prepare(Shim(stem, device), op.arguments), "aten::" + stem, std::move(general));
}

}  // namespace fusile::torch
