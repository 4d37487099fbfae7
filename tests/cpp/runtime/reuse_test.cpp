#include "fuse/plan/buffer_reuse.h"

#include <gtest/gtest.h>

#include "fuse/planning.h"
#include "runtime/host.h"

namespace fusile {
namespace {

using enum ScalarOp;

class Reuse : public testing::Test, public test::Planning {
 public:
  /// The result of a library call that is never run.
  ValueId from_library(ValueId x, bool keeps_operands = false, bool may_alias = false) {
    const Shape sizes = (*this)[x].sizes;
    const Shape strides = contiguous_strides(sizes);
    const ValueId made = call({"library", std::make_shared<Library>(keeps_operands), {strides}}, {x});
    return result(made, DType::Float32, {}, sizes, {0, strides, may_alias});
  }

  /// How many blocks of memory are saved once `value` has been handed to a library.
  size_t saved(ValueId value) {
    output(from_library(value));
    const Plan planned = plan();
    return planned.storages.size() - reuse_dead_buffers(planned).storages.size();
  }

  const ValueId argument = input({64, 64});

 private:
  struct Library final : LibraryCall {
    explicit Library(bool keeps) : keeps_operands(keeps) {}
    Traits traits() const override { return {.keeps_operands = keeps_operands}; }
    void run(Host&, std::span<const Handle>, std::span<Handle>, std::span<int64_t>) const override {}
    bool keeps_operands;
  };
};

TEST_F(Reuse, AnElementwiseResultReplacesItsOperand) { EXPECT_EQ(saved(apply(Exp, {from_library(argument)})), 1); }

TEST_F(Reuse, ASoftmaxReplacesItsScores) { EXPECT_EQ(saved(softmax(from_library(argument), 1)), 1); }

TEST_F(Reuse, NeverAnInput) { EXPECT_EQ(saved(apply(Exp, {argument})), 0); }

TEST_F(Reuse, NeverWhatIsReadElsewhereInTheKernel) {
  const ValueId x = from_library(argument);
  EXPECT_EQ(saved(apply(Add, {x, permute(x, {1, 0})})), 0);
}

TEST_F(Reuse, NeverWhatTheCallerSees) {
  const ValueId x = from_library(argument);
  output(x);
  EXPECT_EQ(saved(apply(Exp, {x})), 0);
}

TEST_F(Reuse, NeverWhatALaterStepReads) {
  const ValueId x = from_library(argument);
  const ValueId later = from_library(apply(Exp, {x}));
  output(apply(Add, {x, later}));
  EXPECT_EQ(saved(later), 0);
}

TEST_F(Reuse, NeverWhatALibraryMayStillHold) { EXPECT_EQ(saved(apply(Exp, {from_library(argument, true)})), 0); }

TEST_F(Reuse, NeverWhatMayBeAView) { EXPECT_EQ(saved(apply(Exp, {from_library(argument, false, true)})), 0); }

}  // namespace
}  // namespace fusile
