#pragma once

#include <functional>
#include <string_view>
#include <variant>
#include <vector>

#include "frontend/aten/call.h"

namespace fusile::aten {

using Values = std::vector<Value>;

/// How to compute some operators. `lower` rounds each value that `compute` returns to the dtype of its result, and
/// broadcasts it to that result's sizes. A rule may leave out trailing results that have no elements.
struct Rule {
  std::string_view operators;  ///< separated by spaces; "relu" stands for "relu.default"
  std::function<std::variant<Value, Values>(const Call&)> compute;
  Recomputation recomputation = Recomputation::Cheap;  ///< set for a whole family
};
using Rules = std::vector<Rule>;

// One table per family, each in the file of that name.
Rules activation_rules();
Rules activation_backward_rules();
Rules arithmetic_rules();
Rules concat_rules();
Rules factory_rules();
Rules indexing_rules();
Rules logic_rules();
Rules loss_rules();
Rules math_rules();
Rules matmul_rules();
Rules normalization_rules();
Rules normalization_backward_rules();
Rules pooling_rules();
Rules pooling_backward_rules();
Rules random_rules();
Rules reduction_rules();
Rules scan_rules();
Rules scatter_rules();
Rules softmax_rules();           // in normalization.cpp
Rules softmax_backward_rules();  // in normalization_backward.cpp
Rules sorting_rules();
Rules upsampling_rules();
Rules view_rules();

}  // namespace fusile::aten
