#include "frontend/torch/host/shim_call.h"

#include <algorithm>
#include <map>

#include "frontend/torch/host/host.h"
#include "support/error.h"
#include "support/text.h"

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

/// Names a shim. Its signature is that of the arguments that it is called with, as in c_shim_cpu.h and c_shim_cuda.h.
struct Shim {
  void* address;

  template <class... Parameters>
  Status operator()(Parameters... arguments) const {
    return reinterpret_cast<Status (*)(Parameters...)>(address)(arguments...);
  }
};

double number(const aten::Argument& argument) {
  if (const auto* real = std::get_if<double>(&argument.value)) return *real;
  if (const auto* truth = std::get_if<bool>(&argument.value)) return *truth ? 1 : 0;
  return static_cast<double>(std::get<Expr>(argument.value).hint());
}

int32_t flag(const aten::Argument& argument) { return std::get<bool>(argument.value) ? 1 : 0; }

std::vector<int64_t> integers(const aten::Argument& argument) {
  std::vector<int64_t> values;
  for (const aten::Argument& item : std::get<aten::Argument::List>(argument.value)) {
    values.push_back(std::get<Expr>(item.value).hint());
  }
  return values;
}

/// A `float?`, which a shim takes by pointer.
struct OptionalNumber {
  explicit OptionalNumber(const aten::Argument& argument)
      : given(!std::holds_alternative<std::monostate>(argument.value)), value(given ? number(argument) : 0) {}
  const double* pointer() const { return given ? &value : nullptr; }
  bool given;
  double value;
};

Invoke product(Shim shim, const Arguments& /*arguments*/) {
  return [=](Frame& f) { return shim(f.out[0], f.in[0], f.in[1]); };
}

Invoke product_with_addend(Shim shim, const Arguments& a) {
  return [=, beta = number(a[3]), alpha = number(a[4])](Frame& f) {
    return shim(f.out[0], f.in[0], f.in[1], f.in[2], beta, alpha);
  };
}

Invoke convolution(Shim shim, const Arguments& a) {
  return [=, stride = integers(a[3]), padding = integers(a[4]), dilation = integers(a[5]), transposed = flag(a[6]),
          extra = integers(a[7]), groups = std::get<Expr>(a[8].value).hint()](Frame& f) {
    return shim(f.in[0], f.in[1], f.optional(2), stride.data(), stride.size(), padding.data(), padding.size(),
                dilation.data(), dilation.size(), transposed, extra.data(), extra.size(), groups, &f.out[0]);
  };
}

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

/// Calls an attention with nine results. The two lengths among them are already known from tracing.
Status with_nine_results(Shim shim, Frame& f, auto... arguments) {
  std::array<int64_t, 2> lengths{};
  return shim(f.in[0], f.in[1], f.in[2], arguments..., &f.out[0], &f.out[1], &f.out[2], &f.out[3], &lengths[0],
              &lengths[1], &f.out[6], &f.out[7], &f.out[8]);
}

Invoke flash_attention(Shim shim, const Arguments& a) {
  return [=, dropout = number(a[3]), causal = flag(a[4]), debug = flag(a[5]), scale = OptionalNumber(a[6])](Frame& f) {
    return with_nine_results(shim, f, dropout, causal, debug, scale.pointer());
  };
}

Invoke cudnn_attention(Shim shim, const Arguments& a) {
  return [=, log_sum = flag(a[4]), dropout = number(a[5]), causal = flag(a[6]), debug = flag(a[7]),
          scale = OptionalNumber(a[8])](Frame& f) {
    return with_nine_results(shim, f, f.optional(3), log_sum, dropout, causal, debug, scale.pointer());
  };
}

struct Recipe {
  Invoke (*prepare)(Shim, const Arguments&);
  size_t argument_count;  ///< a later PyTorch may add arguments that the shim cannot pass
  bool fills_result = false;
};

const std::map<std::string_view, Recipe> kRecipes{
    {"mm.default", {product, 2, true}},
    {"bmm.default", {product, 2, true}},
    {"addmm.default", {product_with_addend, 5, true}},
    {"baddbmm.default", {product_with_addend, 5, true}},
    {"convolution.default", {convolution, 9}},
    {"_scaled_dot_product_flash_attention_for_cpu.default", {cpu_attention, 7}},
    {"_scaled_dot_product_efficient_attention.default", {efficient_attention, 8}},
    {"_scaled_dot_product_flash_attention.default", {flash_attention, 7}},
    {"_scaled_dot_product_cudnn_attention.default", {cudnn_attention, 9}},
};

/// Shims skip the dispatcher's check of devices, and take their other arguments as constants.
bool suits_a_shim(const aten::Argument& argument, Device device) {
  if (const auto* tensor = std::get_if<aten::Tensor>(&argument.value)) return tensor->meta.device == device;
  if (const auto* integer = std::get_if<Expr>(&argument.value)) return integer->constant().has_value();
  const auto* list = std::get_if<aten::Argument::List>(&argument.value);
  return list == nullptr || std::ranges::all_of(*list, [&](const auto& item) { return suits_a_shim(item, device); });
}

class ShimCall final : public LibraryCall {
 public:
  ShimCall(Invoke invoke, bool fills_result, std::string event, std::shared_ptr<const LibraryCall> general)
      : invoke_(std::move(invoke)),
        fills_result_(fills_result),
        event_(std::move(event)),
        general_(std::move(general)) {}

  Traits traits() const override { return {general_->traits().result_count, fills_result_, false, event_}; }

  void run(Host& host, std::span<const Handle> operands, std::span<Handle> results,
           std::span<int64_t> sizes) const override {
    Frame frame;
    std::ranges::transform(operands, frame.in.begin(), &Handle::get);
    if (fills_result_) frame.out[0] = results[0].get();
    if (invoke_(frame) != 0) return run_again(host, operands, results, sizes);
    if (!fills_result_) std::ranges::transform(std::span(frame.out).first(results.size()), results.begin(), own_tensor);
  }

 private:
  /// A shim only says that it failed. From Python, the operator raises its real exception.
  void run_again(Host& host, std::span<const Handle> operands, std::span<Handle> results,
                 std::span<int64_t> sizes) const {
    if (!fills_result_) return general_->run(host, operands, results, sizes);
    Handle result;
    general_->run(host, operands, {&result, 1}, sizes);
    host.copy(results[0], result);
  }

  Invoke invoke_;
  bool fills_result_;
  std::string event_;  ///< shims bypass the dispatcher, which is what the profiler watches
  std::shared_ptr<const LibraryCall> general_;
};

}  // namespace

std::shared_ptr<const LibraryCall> fastest_call(const aten::Operator& op, std::shared_ptr<const LibraryCall> general) {
  const auto found = kRecipes.find(op.name);
  if (found == kRecipes.end()) return general;
  const auto& [prepare, argument_count, fills_result] = found->second;
  const aten::TensorMeta& result = op.results.front();
  const auto suits = [&](const aten::Argument& argument) { return suits_a_shim(argument, result.device); };
  // A shim's scalars are doubles, which cannot hold every int64.
  if (!is_float(result.dtype) || op.arguments.size() != argument_count || !std::ranges::all_of(op.arguments, suits)) {
    return general;
  }
  const std::string stem = op.name.substr(0, op.name.find('.'));
  const std::string name =
      text("aoti_torch_", result.device.kind == Device::Kind::Cpu ? "cpu_" : "cuda_", stem, fills_result ? "_out" : "");
  const Shim shim{find_symbol(library_of(result.device.kind), name)};
  return std::make_shared<ShimCall>(prepare(shim, op.arguments), fills_result, "aten::" + stem, std::move(general));
}

bool is_blas_slow(const TargetInfo& cpu) try {
  struct {
    std::array<int, 4> numbers;
    const char *status, *build, *processor, *platform;
  } version{};
  reinterpret_cast<void (*)(void*)>(find_symbol(library_of(Device::Kind::Cpu), "mkl_serv_get_version"))(&version);
  const std::string_view uses = version.processor;
  const bool is_narrow = uses.find("AVX2") != std::string_view::npos && cpu.register_bytes > 1024;
  return cpu.matrix_instructions[0].name == "fma" && (is_narrow || uses.find("AVX") == std::string_view::npos);
} catch (const Error&) {
  return false;
}

}  // namespace fusile::torch
