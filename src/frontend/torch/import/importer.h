#pragma once

#include <map>
#include <memory>
#include <set>
#include <unordered_map>
#include <vector>

#include "frontend/torch/exporting.h"
#include "frontend/torch/function.h"
#include "frontend/torch/import/host_number.h"
#include "frontend/torch/import/own_storages.h"
#include "frontend/torch/import/symbols.h"
#include "frontend/torch/import/traced.h"
#include "passes/passes.h"

namespace fusile::torch {

/// Builds a Graph and its GraphSignature from the nodes of an FX graph, which it is handed in order.
///
/// A `traced` value is a TracedTensor, a TracedInteger, None if there is nothing to keep, or anything else for an
/// opaque object. Arguments are Values and Python constants, in any containers.
class Importer {
 public:
  /// `describe_size` is as for Symbols. `inputs` are the traced arguments of the graph.
  Importer(nb::object describe_size, const nb::list& inputs, bool is_backward);

  const nb::list& inputs() const { return inputs_; }
  /// A tensor that the graph holds. It becomes one more input.
  nb::object constant(nb::object tensor, nb::handle traced);
  nb::object import_integer(const TracedInteger& traced) { return wrap({integer(traced.value)}); }
  /// Reports credit the calls that follow to this number.
  void move_to(int origin) { origin_ = origin; }
  /// Has the value shown to observed calls, as the probe whose number is returned. Nothing unless kernels can hold it.
  std::optional<int> probe(const Value& value);
  /// The graph so far, in the text form.
  std::string graph_text() const;

  /// Returns a Value or None for each of the traced `results`. `bindings` pairs each data-dependent size that the
  /// call reveals with a function that reads it from what was returned.
  nb::list call(const Callee& callee, const nb::tuple& arguments, const nb::dict& keywords, const nb::list& results,
                bool returns_sequence, const nb::list& bindings);
  /// The same elements, which an output or a call is to have with the layout and the storage of `traced`. None if the
  /// two differ in dtype, device or sizes.
  nb::object laid_out_as(const Value& value, nb::handle traced);
  /// As for `Signature::Alias` and `Signature::Guarded`.
  void add_alias(size_t result, size_t source, bool is_same) {
    signature_.aliases.push_back({result, source, is_same});
  }
  void guard_against_overlap(size_t input, bool is_written) { signature_.guarded.push_back({input, is_written}); }
  /// Kernels may store over these arguments, in a call that is their only owner.
  void donate(std::set<int> inputs) { donated_inputs_ = std::move(inputs); }
  /// An output that views the new contents of an input then views that input, and is no copy.
  void return_views_of_written_inputs() { returns_views_of_written_ = true; }
  /// Makes these arguments invariant, none of which may be written, and the constants so far.
  void freeze(const std::set<size_t>& weights);
  /// A call fails with the message if the expression of sizes is positive.
  void require(nb::handle violation, std::string message);

  /// For a graph that will move to one device as a whole: the calls that follow take their operands from any.
  void ignore_devices() { ignores_devices_ = true; }
  /// Fixes the signature, for a model's file. Nothing can be added afterwards.
  Exported freeze_for(const nb::list& outputs, std::string target, int cores, nb::handle device);
  /// Fixes the signature and compiles. Nothing can be added afterwards. Tests force random schedules with
  /// `schedule_seed`. `tuner` is None, or as for `plan_with`.
  Function compile(const nb::list& outputs, Matmul matmul, nb::handle tuner, std::optional<uint64_t> schedule_seed,
                   const std::string& schedule_kind);

 private:
  /// The Values that were taken out of an ArgumentTree.
  struct Placeholders {
    std::vector<const Value*> operands;
    std::vector<Expr> integers;
  };
  static ArgumentTree make_tree(nb::handle object, Placeholders& placeholders);

  void bind_input_sizes(const nb::list& inputs, bool only_symbols);
  nb::object add_input(nb::handle traced);

  Expr integer(nb::handle traced);
  /// Nothing unless kernels can hold the tensor.
  std::optional<aten::TensorMeta> meta_of(nb::handle traced);
  std::optional<aten::TensorMeta> meta_of(const TracedTensor& tensor, DType dtype);
  Value::Tensor make_tensor(ValueId value, aten::TensorMeta meta, nb::handle traced, const Placeholders& arguments);

  std::shared_ptr<PythonCall> python_call(const Callee& callee, const nb::tuple& arguments, const nb::dict& keywords,
                                          const nb::list& results, Placeholders& placeholders);
  std::optional<aten::Operator> as_operator(const Callee& callee, const nb::tuple& arguments, const nb::dict& keywords,
                                            const nb::list& results);
  std::optional<nb::list> lower(aten::Operator op, const nb::list& results, const Placeholders& arguments);
  bool bring_numbers(aten::Argument::List& arguments, const aten::TensorMeta& result);
  bool mutate_input(const nb::tuple& arguments);
  void bind_size(PythonCall& call, nb::handle expression, nb::object read);
  /// In importer_complex.cpp. The first gives nothing unless kernels can hold the parts of the tensor.
  std::optional<aten::TensorMeta> complex_meta_of(nb::handle traced);
  Value::Object add_object(ValueId node, nb::handle traced);
  std::optional<aten::Argument> complex_argument(nb::handle object);
  std::optional<nb::list> lower_complex(const Callee& callee, const nb::tuple& arguments, const nb::dict& keywords,
                                        const nb::list& results, const std::function<nb::list()>& call_library);
  ValueId convert_view(const char* function, ValueId operand, Shape strides, Kind operand_kind);
  ValueId add_call(const Callee& callee, const PythonCall& python, std::shared_ptr<const LibraryCall> runner,
                   const Placeholders& arguments, bool has_effects);
  nb::list add_results(ValueId call, const Callee& callee, PythonCall& python, const nb::list& results,
                       const Placeholders& arguments);
  void add_output(const Value& value);
  Graph finish(const nb::list& outputs);

  GraphBuilder graph_;
  aten::Settings settings_;
  std::set<size_t> invariant_inputs_;
  Symbols symbols_;
  Signature signature_;
  OwnStorages own_storages_;
  nb::list inputs_;
  int storage_count_ = 0;
  int origin_ = -1;
  bool ignores_devices_ = false;
  bool returns_views_of_written_ = false;
  /// By the storage of an input's new contents, if they lie as the input does: that input, and they.
  std::map<int, std::pair<ValueId, aten::TensorMeta>> written_inputs_;
  /// By traced storage: an input that lies in it, or else the first tensor that `laid_out_as` put there.
  std::unordered_map<int64_t, Value::Tensor> storage_owners_;
  /// By host number and GPU, or -1 for the CPU: what `pass_as_parameters` gave.
  std::map<std::pair<ValueId, int>, PassedNumber> passed_numbers_;
  /// A complex tensor is an opaque node for libraries and for the caller, and two parts for kernels. Either is made
  /// from the other, and runs only if it is needed.
  struct Complex {
    aten::TensorMeta meta;
    std::optional<std::array<ValueId, 2>> parts = {};
  };
  std::unordered_map<ValueId, Complex> complex_;
  std::set<int> donated_inputs_;
  std::vector<std::pair<size_t, Value>> late_copies_;
  /// They hold Python objects, so the compiler, which runs without the GIL, must not drop the last reference.
  std::vector<std::shared_ptr<const LibraryCall>> callees_;
};

}  // namespace fusile::torch
