// Leaving a call to ATen is always right, so where devices or releases differ, a condition is the stricter of the two.
// tests/python/support/sweep.py finds the conditions that are missing.
#include "frontend/aten/domains.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <sstream>

#include "frontend/aten/value.h"

namespace fusile::aten {
namespace {

using Condition = bool (*)(const Operator&);

const TensorMeta* tensor_at(const Operator& call, size_t position) {
  const auto* tensor =
      position < call.arguments.size() ? std::get_if<Tensor>(&call.arguments[position].value) : nullptr;
  return tensor != nullptr && !tensor->is_number ? &tensor->meta : nullptr;
}

bool all_tensors(const Operator& call, const auto& holds) {
  for (size_t position = 0; position < call.arguments.size(); ++position) {
    if (const TensorMeta* tensor = tensor_at(call, position); tensor != nullptr && !holds(*tensor)) return false;
  }
  return true;
}

bool all_reals(const Operator& call, const auto& holds) {
  return std::ranges::all_of(call.arguments, [&](const Argument& argument) {
    const auto* number = std::get_if<double>(&argument.value);
    return number == nullptr || holds(*number);
  });
}

DType dtype_of(const Operator& call) { return call.results[0].dtype; }
bool on_cpu(const Operator& call) { return call.results[0].device.kind == Device::Kind::Cpu; }

bool gives_floats(const Operator& call) { return is_float(dtype_of(call)); }
bool gives_numbers(const Operator& call) { return dtype_of(call) != DType::Bool; }
bool gives_elements(const Operator& call) { return !is_empty(call.results[0].sizes); }

bool takes_floats(const Operator& call) {
  return all_tensors(call, [](const TensorMeta& tensor) { return is_float(tensor.dtype); });
}
bool takes_one_dtype(const Operator& call) {
  return all_tensors(call, [&](const TensorMeta& tensor) { return tensor.dtype == dtype_of(call); });
}
bool takes_no_float8(const Operator& call) {
  return all_tensors(call, [](const TensorMeta& tensor) { return !is_float8(tensor.dtype); });
}
bool takes_no_bool(const Operator& call) {
  const auto is_bool = [](const Argument& argument) { return std::holds_alternative<bool>(argument.value); };
  return std::ranges::none_of(call.arguments, is_bool) &&
         all_tensors(call, [](const TensorMeta& tensor) { return tensor.dtype != DType::Bool; });
}
bool takes_no_nan(const Operator& call) {
  return all_reals(call, [](double number) { return !std::isnan(number); });
}
bool takes_a_number(const Operator& call) {
  return !std::ranges::all_of(call.arguments, [](const Argument& argument) {
    const auto* tensor = std::get_if<Tensor>(&argument.value);
    return tensor != nullptr ? tensor->meta.dtype == DType::Bool : std::holds_alternative<bool>(argument.value);
  });
}
bool starts_with_floats(const Operator& call) { return is_float(tensor_at(call, 0)->dtype); }
bool divides_floats(const Operator& call) {
  return is_float(tensor_at(call, 1)->dtype) || is_float(tensor_at(call, 2)->dtype);
}
/// Only a GPU has the backward of a softmax that widens its input.
bool gives_dtype_of_gradient(const Operator& call) {
  return tensor_at(call, 0)->dtype == dtype_of(call) || (!on_cpu(call) && dtype_of(call) == DType::Float16);
}
bool takes_elements(const Operator& call) { return !is_empty(tensor_at(call, 0)->sizes); }
bool takes_no_empty_sample(const Operator& call) {
  const Shape& sizes = tensor_at(call, 0)->sizes;
  return !sizes.empty() && !is_empty({sizes.begin() + 1, sizes.end()});
}
bool has_long_index(const Operator& call) { return tensor_at(call, 2)->dtype == DType::Int64; }

bool has_weights_like_scores(const Operator& call) {
  const TensorMeta* weights = tensor_at(call, 2);
  return weights == nullptr || weights->dtype == tensor_at(call, 0)->dtype;
}

/// `alpha` is the last argument.
bool has_alpha_of_its_kind(const Operator& call) {
  const auto& alpha = call.arguments.back().value;
  if (std::holds_alternative<bool>(alpha)) return dtype_of(call) == DType::Bool;
  return is_float(dtype_of(call)) || std::holds_alternative<Expr>(alpha);
}

/// The parameters of a norm have one dtype: the input's or, for batch norm of 16 bits, float32.
bool has_uniform_parameters(const Operator& call) {
  std::optional<DType> common;
  for (size_t position = 1; position < call.arguments.size(); ++position) {
    const TensorMeta* parameter = tensor_at(call, position);
    if (parameter != nullptr && parameter->dtype != common.value_or(parameter->dtype)) return false;
    if (parameter != nullptr) common = parameter->dtype;
  }
  const DType dtype = tensor_at(call, 0)->dtype;
  const bool may_be_wide = call.name.find("batch") != std::string::npos;
  return is_float(dtype) && (common.value_or(dtype) == dtype || (may_be_wide && common == math_dtype(dtype)));
}

bool can_average(const Operator& call) {
  if (dtype_of(call) == DType::Int64) return on_cpu(call);
  return gives_floats(call) && !(on_cpu(call) && is_half(dtype_of(call)) && call.name.starts_with("avg_pool3d"));
}

/// The name gives the number of dimensions that the list in argument 1 must have sizes for.
bool has_size_for_each_dim(const Operator& call) {
  const auto count = static_cast<size_t>(call.name[call.name.find('.') - 2] - '0');
  const size_t rank = tensor_at(call, 0)->sizes.size();
  const bool may_lack_batch = call.name.find("pool") != std::string::npos;
  const auto* sizes = std::get_if<Argument::List>(&call.arguments[1].value);
  return sizes != nullptr && sizes->size() == count && (rank == count + 2 || (may_lack_batch && rank == count + 1));
}

bool can_repeat(const Operator& call) { return gives_floats(call) || dtype_of(call) == DType::UInt8; }

/// The strides follow the sizes, and those the tensor, if there is one.
bool has_no_negative_stride(const Operator& call) {
  const auto& strides = std::get<Argument::List>(call.arguments[tensor_at(call, 0) != nullptr ? 2 : 1].value);
  return std::ranges::all_of(strides,
                             [](const Argument& stride) { return std::get<Expr>(stride.value).range().max >= 0; });
}

struct Domain {
  std::vector<Condition> conditions;
  std::string_view operators;  ///< separated by spaces, each for all its overloads
};

std::vector<Domain> domains() {
  return {
      {{gives_floats, takes_floats},
       "hardshrink hardsigmoid hardswish leaky_relu lerp mse_loss smooth_l1_loss binary_cross_entropy_with_logits "
       "adaptive_max_pool2d adaptive_max_pool3d hardshrink_backward hardsigmoid_backward hardswish_backward "
       "hardtanh_backward leaky_relu_backward sigmoid_backward tanh_backward huber_loss_backward mse_loss_backward "
       "smooth_l1_loss_backward _softmax_backward_data _log_softmax_backward_data native_batch_norm_backward "
       "native_group_norm_backward native_layer_norm_backward softshrink_backward"},
      {{gives_floats, takes_one_dtype},
       "huber_loss _prelu_kernel _prelu_kernel_backward _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward"},
      {{takes_no_nan}, "hardshrink_backward hardtanh_backward softshrink_backward"},
      {{starts_with_floats},
       "nll_loss_backward nll_loss2d_backward max_pool2d_with_indices_backward max_pool3d_with_indices_backward "
       "adaptive_max_pool2d_backward adaptive_max_pool3d_backward"},
      {{gives_dtype_of_gradient}, "_softmax_backward_data _log_softmax_backward_data"},
      {{divides_floats}, "addcdiv"},
      {{takes_no_bool}, "threshold_backward"},
      {{starts_with_floats, has_weights_like_scores}, "nll_loss_forward nll_loss2d_forward"},
      {{gives_numbers},
       "abs addcdiv addcmul arange ceil clamp clamp_max clamp_min div floor floor_divide fmod max_pool2d_with_indices "
       "max_pool3d_with_indices pow reflection_pad1d reflection_pad2d reflection_pad3d relu remainder round threshold "
       "trunc"},
      {{takes_no_float8},
       "_safe_softmax ceil channel_shuffle count_nonzero flip floor gather index_copy index_fill isneginf isposinf "
       "logical_not logical_xor nan_to_num pixel_shuffle pixel_unshuffle put reflection_pad1d "
       "reflection_pad2d reflection_pad3d "
       "replication_pad1d replication_pad2d replication_pad3d round scatter take trunc"},
      {{takes_one_dtype}, "heaviside _safe_softmax"},
      {{takes_a_number}, "pow"},
      {{has_alpha_of_its_kind}, "add"},
      {{has_alpha_of_its_kind, takes_no_bool}, "sub rsub"},
      {{has_long_index}, "index_copy index_fill"},
      {{can_average}, "avg_pool2d avg_pool3d avg_pool2d_backward avg_pool3d_backward"},
      {{gives_floats, has_size_for_each_dim}, "_adaptive_avg_pool2d _adaptive_avg_pool3d"},
      {{takes_no_empty_sample}, "_adaptive_avg_pool3d"},
      {{has_uniform_parameters}, "native_layer_norm native_group_norm"},
      {{has_uniform_parameters, takes_elements},
       "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional"},
      {{has_uniform_parameters}, "_native_batch_norm_legit_no_training"},
      {{can_repeat, has_size_for_each_dim, gives_elements, takes_elements},
       "upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d "
       "_upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d"},
      // No formula runs for a result without elements, and so none checks its arguments.
      {{gives_elements},
       "as_strided_scatter convolution diagonal_scatter fill full full_like index_add index_copy index_fill index_put "
       "index_reduce new_full put scatter scatter_add scatter_reduce select_scatter"},
      {{has_no_negative_stride}, "empty_strided new_empty_strided"},
  };
}

/// Eager converts nearly every number to float32 with a check.
bool has_numbers_in_range(const Operator& call) {
  if (dtype_of(call) == DType::Float64 || !gives_floats(call)) return true;
  return all_reals(call, [](double number) {
    return !std::isfinite(number) || std::abs(number) <= std::numeric_limits<float>::max();
  });
}

}  // namespace

bool is_in_domain(const Operator& call) {
  static const auto table = [] {
    std::multimap<std::string, Condition> all;
    for (const auto& [conditions, operators] : domains()) {
      std::istringstream names{std::string(operators)};
      for (std::string name; names >> name;) {
        for (const Condition condition : conditions) all.emplace(name, condition);
      }
    }
    return all;
  }();
  if (call.results.empty()) return true;
  const auto [first, last] = table.equal_range(call.name.substr(0, call.name.rfind('.')));
  return has_numbers_in_range(call) && std::all_of(first, last, [&](const auto& entry) { return entry.second(call); });
}

}  // namespace fusile::aten
