#include "frontend/aten/foreach.h"

#include <map>
#include <sstream>

#include "support/text.h"

namespace fusile::aten {
namespace {

/// An ordinary operator, and the arguments that it takes past those of its `_foreach_` form.
struct Item {
  std::string name;
  std::vector<Argument> more = {};
};

const std::map<std::string, Item, std::less<>>& items() {
  static const auto table = [] {
    std::map<std::string, Item, std::less<>> all;
    const auto add = [&](std::string_view name, const std::string& overloads, const Item& item) {
      std::istringstream words(overloads);
      for (std::string overload; words >> overload;) all.emplace(text("_foreach_", name, '.', overload), item);
    };
    std::istringstream same_name(
        "abs acos asin atan ceil clone copy cos cosh erf erfc exp expm1 floor frac log log10 log1p log2 neg "
        "reciprocal round rsqrt sigmoid sign sin sinh sqrt tan tanh trunc zero");
    for (std::string name; same_name >> name;) add(name, "default", {name + ".default"});
    const Argument one{Expr(1)};
    for (const std::string name : {"add", "sub"}) {
      add(name, "List", {name + ".Tensor"});
      add(name, "Scalar ScalarList", {name + ".Tensor", {one}});
    }
    add("add", "Tensor", {"add.Tensor"});
    add("mul", "List Scalar ScalarList Tensor", {"mul.Tensor"});
    add("div", "List Scalar ScalarList Tensor", {"div.Tensor"});
    add("addcmul", "Scalar ScalarList", {"addcmul.default"});
    add("addcdiv", "Scalar ScalarList", {"addcdiv.default"});
    add("lerp", "List", {"lerp.Tensor"});
    add("lerp", "Scalar ScalarList", {"lerp.Scalar"});
    add("pow", "List", {"pow.Tensor_Tensor"});
    add("pow", "Scalar ScalarList", {"pow.Tensor_Scalar"});
    add("pow", "ScalarAndTensor", {"pow.Scalar"});
    for (const auto& [name, clamp] : std::map<std::string, std::string>{{"clamp_min", "clamp_min"},
                                                                        {"maximum", "clamp_min"},
                                                                        {"clamp_max", "clamp_max"},
                                                                        {"minimum", "clamp_max"}}) {
      add(name, "List", {clamp + ".Tensor"});
      add(name, "Scalar ScalarList", {clamp + ".default"});
    }
    add("norm", "Scalar", {"linalg_vector_norm.default"});
    return all;
  }();
  return table;
}

}  // namespace

bool is_foreach(std::string_view name) { return items().contains(name); }

std::vector<std::string> foreach_operators() {
  std::vector<std::string> names;
  for (const auto& [name, item] : items()) names.push_back(name);
  return names;
}

Operator item_of(const Operator& call, size_t position) {
  const Item& item = items().at(call.name);
  Operator result{item.name, {}, {call.results[position]}, call.settings};
  for (const Argument& argument : call.arguments) {
    const auto* list = std::get_if<Argument::List>(&argument.value);
    result.arguments.push_back(list != nullptr ? list->at(position) : argument);
  }
  result.arguments.insert(result.arguments.end(), item.more.begin(), item.more.end());
  // All dimensions are reduced, and none is kept.
  if (call.name == "_foreach_norm.Scalar") result.arguments.insert(result.arguments.end() - 1, {{}, {false}});
  result.settings.divides_by_reciprocal = call.name != "_foreach_div.ScalarList";
  return result;
}

}  // namespace fusile::aten
