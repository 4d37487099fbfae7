#pragma once

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "graph/builder.h"
#include "kernel/target.h"
#include "reference/tensor.h"

namespace fusile::gpu {

constexpr Device kGpu{Device::Kind::Cuda, 0};

/// One kernel to test, built node by node.
struct Case {
  std::string name;
  GraphBuilder graph = {};
  std::vector<Group::Output> outputs = {};
  std::vector<Expr> symbols = {};
  /// The values of the symbols, for each run.
  std::vector<reference::Numbers> runs = {{}};
  /// Whether the kernel may assume aligned buffers and 32-bit indices.
  bool favourable = true;
  /// Replaces the random contents of the inputs.
  std::function<void(std::span<const reference::Tensor>)> fill = {};
  int input_count = 0;

  ValueId input(DType dtype, const Shape& sizes, std::optional<Shape> strides = {});
  ValueId constant(Scalar value, ValueId like);
  /// The reduction, broadcast back to the operand's sizes.
  ValueId spread(ScalarOp combine, ValueId value, std::vector<int> dims);
  void output(ValueId value);
  /// Stores `value` over the contiguous input at `position`.
  void overwrite(int position, ValueId value);

  Group group() const;
  /// Specialised to its assumptions.
  Bundle kernel(const Target& target) const;
};

enum class Schedules { Chosen, All };
enum class Backend { Emulator, RealGpu };

/// Runs its tests on the emulator, and again on a GPU if there is one.
class KernelTest : public testing::TestWithParam<Backend> {
 protected:
  void SetUp() override;
  /// Compiles all the cases, and then holds each run to the reference evaluator.
  void check(const std::vector<Case>& cases, Schedules schedules = Schedules::All) const;
  void check(const std::vector<Case>& cases, const std::vector<Schedule>& schedules) const;
  const Target& target() const { return *target_; }

 private:
  using Chooser = std::function<std::vector<Schedule>(const Bundle&)>;
  void check_each(const std::vector<Case>& cases, const Chooser& choose) const;

  std::shared_ptr<const Target> target_;
};

inline const auto kBackends = testing::Values(Backend::Emulator, Backend::RealGpu);
inline std::string backend_name(const testing::TestParamInfo<Backend>& test) {
  return test.param == Backend::Emulator ? "Emulator" : "RealGpu";
}

}  // namespace fusile::gpu
