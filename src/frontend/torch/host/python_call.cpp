#include "frontend/torch/host/python_call.h"

#include <algorithm>

#include "support/error.h"
#include "support/overloaded.h"

namespace fusile::torch {
namespace {

nb::object assemble(ArgumentTree::Container::Type type, const nb::list& items) {
  using Type = ArgumentTree::Container::Type;
  if (type == Type::List) return items;
  if (type == Type::Tuple) return nb::tuple(nb::handle(items));
  if (type == Type::Slice) return nb::slice(items[0], items[1], items[2]);
  nb::dict dict;
  for (size_t i = 0; i < items.size(); i += 2) dict[items[i]] = items[i + 1];
  return dict;
}

}  // namespace

nb::object ArgumentTree::fill(std::span<const nb::object> operands, std::span<const int64_t> sizes) const {
  return std::visit(Overloaded{
                        [](const nb::object& constant) { return constant; },
                        [&](const Operand& operand) { return operands[operand.position]; },
                        [&](const Expr& integer) -> nb::object { return nb::int_(evaluate(integer, sizes)); },
                        [&](const Container& container) {
                          nb::list items;
                          for (const ArgumentTree& item : container.items) items.append(item.fill(operands, sizes));
                          return assemble(container.type, items);
                        },
                    },
                    value);
}

void PythonCall::run(Host& /*host*/, std::span<const Handle> operands, std::span<Handle> results,
                     std::span<int64_t> sizes) const {
  const nb::gil_scoped_acquire gil;
  const std::vector<nb::object> objects = to_python(operands, operand_kinds);
  const nb::object returned = nb::steal(
      PyObject_Call(function.ptr(), arguments.fill(objects, sizes).ptr(), keywords.fill(objects, sizes).ptr()));
  if (!returned.is_valid()) nb::raise_python_error();

  for (const auto& [size, read, defines] : bindings) {
    // Kernels rely on the range, and may run before the graph's own assertions do.
    const auto value = nb::cast<int64_t>(read(returned));
    const auto [least, most] = (defines ? size : Expr(evaluate(size, sizes))).range();
    if (value < least) throw Error(text(name, " gave a size of ", value, ", but it must be at least ", least));
    if (value > most) throw Error(text(name, " gave a size of ", value, ", but it must be at most ", most));
    if (defines) sizes[size.id()] = value;
  }

  std::vector<nb::object> items;
  if (returns_sequence) {
    for (const nb::handle item : returned) items.push_back(nb::borrow(item));
  } else {
    items.push_back(returned);
  }
  if (items.size() != result_kinds.size()) {
    throw Error(text(name, " returned ", items.size(), " values, but was traced as returning ", result_kinds.size()));
  }
  for (size_t i = 0; i < items.size(); ++i) {
    if (result_kinds[i] == Kind::Tensor) items[i] = without_negation(std::move(items[i]));
  }
  std::ranges::move(from_python(items, result_kinds), results.begin());
}

void DrawSeeds::run(Host& /*host*/, std::span<const Handle> /*operands*/, std::span<Handle> results,
                    std::span<int64_t> /*sizes*/) const {
  const nb::gil_scoped_acquire gil;
  to_python(results, std::array{Kind::Tensor})[0].attr("random_")(INT64_MIN, INT64_MAX);
}

}  // namespace fusile::torch
