#pragma once

#include "export.h"
#include "frontend/torch/host/python_call.h"

namespace fusile::torch {

/// A frozen graph as Python writes it to a model's file.
class Exported {
 public:
  /// `constants` are the graph's last inputs. `callees` are those of its calls, which must be dropped with the GIL.
  Exported(ExportTarget target, Graph graph, std::vector<nb::object> constants,
           std::vector<std::shared_ptr<const LibraryCall>> callees);

  /// What only a library can compute: each operator's name, its origin, and why.
  std::vector<std::tuple<std::string, int, std::string>> obstacles() const;
  const std::vector<nb::object>& constants() const { return constants_; }
  /// The positions of the inputs that calls read, and of those that `hoist` does.
  std::set<int> inputs_read() const;
  std::vector<int> inputs_hoisted() const;
  /// The inputs that follow the constants, from a tensor for each of `inputs_hoisted`.
  std::vector<nb::object> hoist(const std::vector<nb::object>& operands) const;
  std::string text() const;
  /// The fields of a `model::Kernels`.
  nb::dict kernels_for(const std::string& target) const;

 private:
  std::vector<std::shared_ptr<const LibraryCall>> callees_;
  std::vector<nb::object> constants_;
  ExportTarget target_;
  FrozenGraph frozen_;
};

/// Adds the classes that write and run a model's file.
void define_models(nb::module_& module);

}  // namespace fusile::torch
