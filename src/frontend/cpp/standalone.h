#pragma once

#include <mutex>
#include <set>

#include "codegen/compiled_program.h"
#include "runtime/standalone_host.h"

namespace fusile {

/// A program that runs without PyTorch, and writes its outputs into the caller's memory. A graph with library calls can
/// be compiled, but not run.
class Standalone {
 public:
  explicit Standalone(Graph graph);
  ~Standalone();

  /// The Input nodes of the graph by position, then one for each of its outputs.
  const std::vector<Node>& arguments() const { return arguments_; }
  size_t input_count() const { return input_count_; }
  /// The symbolic sizes, by id.
  const std::map<int, Expr>& sizes() const { return sizes_; }
  const CompiledProgram& program() const { return *program_; }
  /// For the host that is to run it.
  const gpu::Context* gpu() const { return gpu_.get(); }

  /// `sizes` are by id.
  void run(StandaloneHost& host, std::span<void* const> arguments, std::vector<int64_t> sizes) const;

 private:
  void check(std::span<const int64_t> sizes) const;
  /// Runs the hoisted program, if this is the first call, and appends its results.
  void add_hoisted(StandaloneHost& host, std::vector<Handle>& tensors) const;

  std::vector<Node> arguments_;
  size_t input_count_ = 0;
  std::map<int, Expr> sizes_;
  std::unique_ptr<const gpu::Context> gpu_;
  std::optional<CompiledProgram> program_;

  /// Nothing proves a graph's maps to be in bounds for all sizes, so it is verified for each that a run brings.
  Graph graph_;
  mutable std::mutex mutex_;
  mutable std::set<std::vector<int64_t>> verified_;
  mutable std::mutex hoisting_;
  mutable std::optional<std::vector<Handle>> hoisted_results_;
};

}  // namespace fusile
