#pragma once

#include <string>
#include <variant>
#include <vector>

#include "frontend/torch/python.h"
#include "index/expr.h"

namespace fusile::torch {

/// A Python value with holes, which a running program fills from its operands and sizes.
struct ArgumentTree {
  struct Operand {
    size_t position;
  };
  struct Container {
    enum class Type : uint8_t { List, Tuple, Dict, Slice } type;
    std::vector<ArgumentTree> items;  ///< of a dict, keys and values in turn
  };
  std::variant<nb::object, Operand, Expr, Container> value;

  nb::object fill(std::span<const nb::object> operands, std::span<const int64_t> sizes) const;
};

/// Runs anything callable, with the GIL. Its exceptions reach the caller as they are.
struct PythonCall final : LibraryCall {
  /// Reads a size from what the call returned.
  struct Binding {
    Expr size;
    nb::object read;
    bool defines;  ///< otherwise it must be equal to the size
  };

  Traits traits() const override { return {static_cast<int>(result_kinds.size()), false, keeps_operands}; }
  void run(Host& host, std::span<const Handle> operands, std::span<Handle> results,
           std::span<int64_t> sizes) const override;

  std::string name;
  nb::object function;
  ArgumentTree arguments;  ///< a tuple
  ArgumentTree keywords;   ///< a dict
  std::vector<Kind> operand_kinds;
  std::vector<Kind> result_kinds;
  bool returns_sequence = false;
  bool keeps_operands = false;
  bool is_reported = true;  ///< false for the program's own bookkeeping, which is no fallback
  bool only_queues_work = false;
  std::vector<Binding> bindings;
};

/// Fills a tensor with seeds from PyTorch's generator.
struct DrawSeeds final : LibraryCall {
  Traits traits() const override { return {.fills_result = true}; }
  void run(Host& host, std::span<const Handle> operands, std::span<Handle> results,
           std::span<int64_t> sizes) const override;
};

}  // namespace fusile::torch
