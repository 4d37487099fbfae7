#include "frontend/torch/host/dot_library.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "compile.h"
#include "frontend/torch/host/host.h"
#include "frontend/torch/python.h"
#include "support/error.h"

namespace fusile::torch {
namespace {

using namespace nb::literals;

/// Whether PyTorch's BLAS says that it leaves the CPU's widest vectors unused.
bool is_blas_slow(const TargetInfo& cpu) try {
  struct {
    std::array<int, 4> numbers;
    const char *status, *build, *processor, *platform;
  } version{};
  Symbol<void(void*)>("mkl_serv_get_version")(&version);
  const std::string_view uses = version.processor;
  const bool is_narrow = uses.find("AVX2") != std::string_view::npos && cpu.register_bytes > 1024;
  return cpu.matrix_instructions[0].name == "fma" && (is_narrow || uses.find("AVX") == std::string_view::npos);
} catch (const Error&) {
  return false;  // it is not MKL
}

/// Runs an operator from Python, where it raises its real exception. A shim only says that it failed.
Handle run_in_python(const std::string& name, std::span<const Handle> operands, const auto& call) {
  const nb::gil_scoped_acquire gil;
  return tensor_from_python(call(nb::module_::import_("torch").attr(name.c_str()),
                                 to_python(operands, std::vector(operands.size(), Kind::Tensor))));
}

class Product final : public LibraryCall {
 public:
  Product(const std::string& name, const Node& node)
      : name_(name),
        shim_(name + "_out", node.device),
        alpha_(node.as<op::Dot>()->alpha),
        beta_(node.as<op::Dot>()->beta) {}

  Traits traits() const override { return {.fills_result = true, .event = "aten::" + name_}; }

  void run(Host& host, std::span<const Handle> in, std::span<Handle> out, std::span<int64_t> /*sizes*/) const override {
    const Status status = in.size() == 2 ? shim_(out[0].get(), in[0].get(), in[1].get())
                                         : shim_(out[0].get(), in[2].get(), in[0].get(), in[1].get(), beta_, alpha_);
    if (status == 0) return;
    host.copy(out[0], run_in_python(name_, in, [&](nb::handle product, const auto& x) {
                return x.size() == 2 ? product(x[0], x[1])
                                     : product(x[2], x[0], x[1], "beta"_a = beta_, "alpha"_a = alpha_);
              }));
  }

 private:
  std::string name_;
  Shim shim_;
  double alpha_;
  double beta_;
};

/// The strides, the padding, the dilation and the output's padding, then the groups.
Shape numbers_of(const op::Dot::Window& window) {
  Shape all;
  for (const Shape& part : {window.strides, window.padding, window.dilation,
                            window.output_padding.value_or(Shape(window.strides.size())), Shape{window.groups}})
    all.insert(all.end(), part.begin(), part.end());
  return all;
}

class Convolution final : public LibraryCall {
 public:
  Convolution(const op::Dot::Window& window, Device device)
      : shim_("convolution", device), numbers_(numbers_of(window)), is_transposed_(window.output_padding) {}

  Traits traits() const override { return {.event = "aten::convolution"}; }

  void run(Host& /*host*/, std::span<const Handle> in, std::span<Handle> out, std::span<int64_t> sizes) const override {
    std::vector<int64_t> room;
    const std::span<const int64_t> numbers = numbers_.get(sizes, room);
    const size_t dims = numbers.size() / 4;
    const auto at = [&](size_t part) { return &numbers[part * dims]; };
    RawTensor bias = in.back().get();
    RawTensor result = nullptr;
    if (shim_(in[0].get(), in[1].get(), in.size() > 2 ? &bias : nullptr, at(0), dims, at(1), dims, at(2), dims,
              int32_t{is_transposed_}, at(3), dims, numbers.back(), &result) == 0) {
      out[0] = own_tensor(result);
      return;
    }
    out[0] = run_in_python("convolution", in, [&](nb::handle convolve, const auto& x) {
      const auto list = [&](size_t part) { return std::vector(at(part), at(part + 1)); };
      return convolve(x[0], x[1], x.size() > 2 ? x[2] : nb::none(), list(0), list(1), list(2), is_transposed_, list(3),
                      numbers.back());
    });
  }

 private:
  Shim shim_;
  Numbers numbers_;
  bool is_transposed_;
};

/// A function of `fusile._pytorch.onednn`, which takes the operands and then lists of constants.
class OneDnn final : public LibraryCall {
 public:
  OneDnn(const char* function, std::vector<Kind> operands, Kind result, const Graph& graph, const Node& dot)
      : function_(function), operands_(std::move(operands)), result_(result) {
    const op::Dot::Window& window = dot.as<op::Dot>()->window.value();
    for (const Shape& list :
         {window.padding, window.strides, window.dilation, Shape{window.groups}, graph[dot.operands[0]].sizes})
      std::ranges::transform(list, std::back_inserter(lists_.emplace_back()), &Expr::hint);
  }

  Traits traits() const override { return {}; }

  void run(Host& /*host*/, std::span<const Handle> in, std::span<Handle> out,
           std::span<int64_t> /*sizes*/) const override {
    const nb::gil_scoped_acquire gil;
    const nb::object result =
        pytorch_helper("onednn", function_)(*nb::cast(to_python(in, operands_)), *nb::cast(lists_));
    out[0] = std::move(from_python({&result, 1}, {&result_, 1})[0]);
  }

 private:
  const char* function_;
  std::vector<Kind> operands_;
  Kind result_;
  std::vector<std::vector<int64_t>> lists_;
};

/// ATen's own depthwise kernels for a GPU start from the bias, and round once. All others go to cuDNN.
bool goes_to_cudnn(const Graph& graph, const Node& node) {
  const op::Dot& dot = *node.as<op::Dot>();
  const bool is_depthwise = dot.window.value().groups != 1 && !known_at_most(2, graph[node.operands[1]].sizes[1]);
  return !is_depthwise || (node.sizes.size() > 3 && dot.fallback.value().strides[1] == 1);
}

class PyTorchDots final : public DotLibrary {
 public:
  Habits habits(const Graph& graph, const Node& dot) const override {
    const bool is_2d = is_convolution(dot) && dot.sizes.size() == 4;
    // Most CPUs leave 16-bit convolutions to PyTorch's own loops, whose rounding follows the layout.
    if (dot.device == kHost)
      return {.is_slow = is_blas_slow_, .works_in_channels_last = is_2d && dot.dtype == DType::Float32};
    // Tensor cores load 16 bytes at a time.
    return {
        .row_alignment = is_half(dot.dtype) && !is_convolution(dot) ? 8 : 1,
        .works_in_channels_last = is_convolution(dot) && dot.sizes.size() >= 4 && has_tensor_core_kernel(graph, dot),
        .adds_bias_apart = is_convolution(dot) && goes_to_cudnn(graph, dot)};
  }

  op::Call call(const Graph& graph, const Node& dot) const override {
    if (!is_convolution(dot)) {
      const bool is_batched = dot.sizes.size() > 2;
      const std::string name =
          dot.operands.size() > 2 ? (is_batched ? "baddbmm" : "addmm") : (is_batched ? "bmm" : "mm");
      return {.name = text("aten.", name, ".default"),
              .callee = std::make_shared<Product>(name, dot),
              .fills_result = true,
              .only_queues_work = true};
    }
    if (graph[dot.operands[1]].dtype == DType::Opaque) {
      return {.name = "mkldnn._convolution_pointwise.default",
              .callee = std::make_shared<OneDnn>("convolve", std::vector{Kind::Tensor, Kind::Object}, Kind::Tensor,
                                                 graph, dot),
              .needs_exact_strides = true};
    }
    const op::Dot::Window& window = dot.as<op::Dot>()->window.value();
    return {.name = "aten.convolution.default",
            .callee = std::make_shared<Convolution>(window, dot.device),
            .sizes_read = symbolic(numbers_of(window)),
            .only_queues_work = true};
  }

  std::optional<op::Call> packing(const Graph& graph, const Node& dot) const override {
    // The best packing depends on the image's sizes.
    const Shape& image = graph[dot.operands[0]].sizes;
    const bool is_static = symbolic(image).empty() && symbolic(numbers_of(dot.as<op::Dot>()->window.value())).empty();
    if (!has_onednn_ || dot.device != kHost || dot.dtype != DType::Float32 || !is_static || is_empty(image)) return {};
    return op::Call{"pack", std::make_shared<OneDnn>("pack", std::vector{Kind::Tensor}, Kind::Object, graph, dot)};
  }

 private:
  /// In float32, cuDNN is left to its own choice for channels that fill no vector.
  bool has_tensor_core_kernel(const Graph& graph, const Node& convolution) const {
    const Shape& filters = graph[convolution.operands[1]].sizes;
    const bool fills_vectors = filters[0].hint() % 4 == 0 && filters[1].hint() % 4 == 0;
    if (convolution.sizes.size() > 4 && (!fills_vectors || convolution.as<op::Dot>()->window.value().groups != 1))
      return false;
    return is_half(convolution.dtype) || (convolution.dtype == DType::Float32 && convolves_in_tf32_ && fills_vectors);
  }

  static Shape symbolic(Shape numbers) {
    std::erase_if(numbers, [](const Expr& number) { return number.constant(); });
    return numbers;
  }

  bool is_blas_slow_ = is_blas_slow(native_target(kHost)->info());
  bool convolves_in_tf32_ =
      nb::cast<std::string>(nb::module_::import_("torch.backends.cudnn").attr("conv").attr("fp32_precision")) == "tf32";
  bool has_onednn_ = nb::cast<bool>(pytorch_helper("onednn", "is_usable")());
};

}  // namespace

std::shared_ptr<const DotLibrary> pytorch_dots() { return std::make_shared<PyTorchDots>(); }

}  // namespace fusile::torch
