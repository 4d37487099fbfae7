#pragma once

#include <memory>
#include <vector>

#include "backend/cpu/target.h"
#include "graph/builder.h"
#include "reference/tensor.h"

namespace fusile::cpu {

/// Pretends to have several threads, and runs their shares last to first.
class SerialLauncher final : public Launcher {
 public:
  explicit SerialLauncher(int threads) : threads_(threads) {}
  int thread_count() override { return threads_; }
  void parallel_for(int64_t count, const std::function<void(int64_t, int64_t)>& work) override;
  void* stream(Device /*device*/) override { return nullptr; }
  void* scratch(Device device, int64_t bytes) override;

 private:
  int threads_;
  std::vector<reference::Tensor> scratch_;
};

/// This processor, and the older ones whose code it can run.
std::vector<CpuInfo> processors();

/// Builds one group, and runs it as a kernel.
class TestGroup : public GraphBuilder {
 public:
  /// A new input, contiguous unless it has strides.
  ValueId argument(DType dtype, const Shape& sizes, const std::optional<Shape>& strides = {});
  /// A new symbolic size that may be anything from 0 to `most`.
  Expr symbol(int64_t hint, int64_t most = Range().max);
  /// A reduction, broadcast back to the sizes of its operand.
  ValueId spread(ScalarOp combine, ValueId value, const std::vector<int>& dims);
  /// Ends the building. The outputs are contiguous.
  void store(const std::vector<ValueId>& outputs);

  Bundle kernel() const { return {{{body_, 1, assumptions_}}}; }
  Schedule chosen() const;
  /// The heuristic's choice, and every sample.
  std::vector<Schedule> schedules() const;
  std::unique_ptr<Kernel> compile(const Schedule& schedule, const CpuInfo& processor = host_cpu()) const;

  std::vector<reference::Tensor> random_inputs(const reference::Numbers& symbols = {}) const;
  std::vector<reference::Tensor> run(const Kernel& kernel, const std::vector<reference::Tensor>& inputs,
                                     const reference::Numbers& symbols = {}, int threads = 3) const;
  std::vector<reference::Values> expected(const std::vector<reference::Tensor>& inputs,
                                          const reference::Numbers& symbols) const;
  /// Compares a kernel with the reference evaluator.
  void expect_right(const Kernel& kernel, const std::vector<reference::Tensor>& inputs,
                    const reference::Numbers& symbols = {}) const;
  /// The same for every schedule, on random inputs, with each of the given values of the symbolic sizes.
  void expect_all_schedules_right(const std::vector<reference::Numbers>& symbol_sets = {{}}) const;

 private:
  int arguments_ = 0;
  Group group_;
  Body body_;
  Assumptions assumptions_;
};

}  // namespace fusile::cpu
