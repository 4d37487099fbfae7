#include "runtime/program.h"

#include <gmock/gmock.h>

#include <thread>

#include <fstream>

#include "compile.h"
#include "graph/builder.h"
#include "graph/text/text_form.h"
#include "runtime/plain_host.h"
#include "support/error.h"

namespace fusile {
namespace {

using testing::ElementsAre;
using Floats = std::vector<float>;

/// A library call that is a function of its one operand.
class Library final : public LibraryCall {
 public:
  using Function = std::function<void(Host&, const Handle& operand, Handle& result, std::span<int64_t> sizes)>;
  explicit Library(Function function, Traits traits = {})
      : function_(std::move(function)), traits_(std::move(traits)) {}

  Traits traits() const override { return traits_; }
  void run(Host& host, std::span<const Handle> operands, std::span<Handle> results,
           std::span<int64_t> sizes) const override {
    function_(host, operands[0], results[0], sizes);
  }

 private:
  Function function_;
  Traits traits_;
};

float* elements(Host& host, const Handle& tensor) { return static_cast<float*>(host.data(tensor, true)); }

Handle vector_of(Host& host, const Floats& values) {
  Handle tensor = host.allocate({}, {DType::Float32, std::array{std::ssize(values)}, std::array<int64_t, 1>{1}});
  std::ranges::copy(values, elements(host, tensor));
  return tensor;
}

Floats values_of(Host& host, const Handle& tensor) {
  return {elements(host, tensor), elements(host, tensor) + host.geometry(tensor).sizes[0]};
}

void copy_into_result(Host& host, const Handle& operand, Handle& result, std::span<int64_t> /*sizes*/) {
  host.copy(result, operand);
}

/// Compiles `-library(-x)`, for a vector of four.
CompiledProgram around(Library library, const Expr& result_size = 4) {
  GraphBuilder graph;
  const ValueId input = graph.input(0, DType::Float32, {}, {4}, {1});
  op::Call call{"library", std::make_shared<Library>(std::move(library)), {{1}}};
  if (!result_size.constant()) call.sizes_bound = {result_size.id()};
  const ValueId called = graph.call(std::move(call), {graph.apply(ScalarOp::Neg, {input})});
  const ValueId result = graph.result(called, DType::Float32, {}, {result_size}, {0, {1}});
  graph.signature().outputs.push_back({graph.apply(ScalarOp::Neg, {result}), 0, {{1}, 0}});
  return compile(std::move(graph).finish());
}

Floats run(const Program& program, Handle input) {
  PlainHost host;
  std::vector<Handle> inputs;
  inputs.push_back(std::move(input));
  std::array<int64_t, 1> sizes{};
  return values_of(host, program.run(host, std::move(inputs), sizes).at(0));
}

Floats run(const Program& program, const Floats& input) {
  PlainHost host;
  return run(program, vector_of(host, input));
}

TEST(Program, AnInternalErrorLeavesAGraphThatCanBeCompiled) {
  GraphBuilder graph;
  const ValueId x = graph.input(0, DType::Float32, {}, {4}, {1});
  graph.signature().outputs.push_back({graph.apply(ScalarOp::Exp, {x}), 0, {{1}, 0}});
  std::string message;
  try {
    compile(graph.graph(), {[](Device) -> std::shared_ptr<const Target> { FUSILE_FAIL("planted"); }});
  } catch (const InternalError& error) {
    message = error.what();
  }
  ASSERT_THAT(message, testing::ContainsRegex("planted\nThis reproduces it: fusile compile .*graph$"));
  const std::string path = message.substr(message.rfind(' ') + 1);
  std::ifstream file(path);
  EXPECT_EQ(compile(read_graph(std::string(std::istreambuf_iterator<char>(file), {}), path)).report.size(), 1);
  EXPECT_EQ(std::remove(path.c_str()), 0);
}

TEST(Program, ALibraryWritesIntoPlannedMemory) {
  const CompiledProgram program = around(Library(copy_into_result, {.fills_result = true}));
  EXPECT_THAT(run(program, {1, 2, 3, 4}), ElementsAre(1, 2, 3, 4));
  ASSERT_EQ(program.report.size(), 3);
  EXPECT_THAT(program.report[1].ops, ElementsAre("library"));
  EXPECT_THAT(program.report[2].follows, ElementsAre(1));
}

TEST(Program, AResultInAnotherLayoutIsCopied) {
  const CompiledProgram program = around(Library([](Host& host, const Handle& operand, Handle& result, auto) {
    result = host.allocate({}, {DType::Float32, std::array<int64_t, 1>{4}, std::array<int64_t, 1>{3}});
    host.copy(result, operand);
  }));
  EXPECT_THAT(run(program, {1, 2, 3, 4}), ElementsAre(1, 2, 3, 4));
}

TEST(Program, AResultOfAnotherSizeIsAnError) {
  const CompiledProgram program =
      around(Library([](Host& host, const Handle&, Handle& result, auto) { result = vector_of(host, {1}); }));
  EXPECT_THROW(run(program, {1, 2, 3, 4}), Error);
}

TEST(Program, ASizeIsBoundInTheMiddle) {
  const auto keep_negatives = [](Host& host, const Handle& operand, Handle& result, std::span<int64_t> sizes) {
    Floats kept = values_of(host, operand);
    std::erase_if(kept, [](float value) { return value >= 0; });
    sizes[0] = std::ssize(kept);
    result = vector_of(host, kept);
  };
  const CompiledProgram program = around(Library(keep_negatives), Expr::size(0, {0, 4}, 2));
  EXPECT_THAT(run(program, {1, -2, 3, 4}), ElementsAre(1, 3, 4));
  EXPECT_THAT(run(program, {0, 0, 7, 0}), ElementsAre(7));
  EXPECT_THAT(run(program, {0, 0, 0, 0}), ElementsAre());
}

TEST(Program, AnOperandThatIsKeptIsNotReused) {
  std::vector<Handle> kept;
  const auto keep = [&](Host& host, const Handle& operand, Handle& result, auto) {
    kept.push_back(host.share(operand, DType::Float32));
    result = vector_of(host, values_of(host, operand));
  };
  const CompiledProgram program = around(Library(keep, {.keeps_operands = true}));
  run(program, {1, 2, 3, 4});
  run(program, {5, 6, 7, 8});
  PlainHost host;
  EXPECT_THAT(values_of(host, kept.at(0)), ElementsAre(-1, -2, -3, -4));
}

TEST(Program, AnInputIsDroppedAfterItsLastUse) {
  static bool dropped = false;
  const auto expect_dropped = [](Host& host, const Handle& operand, Handle& result, auto) {
    EXPECT_TRUE(dropped);
    host.copy(result, operand);
  };
  const CompiledProgram program = around(Library(expect_dropped, {.fills_result = true}));
  PlainHost host;
  const Handle input = vector_of(host, {1, 2, 3, 4});
  dropped = false;
  EXPECT_THAT(run(program, Handle(input.get(), [](void*) { dropped = true; })), ElementsAre(1, 2, 3, 4));
}

TEST(Program, RunsOnManyThreadsAtOnce) {
  const CompiledProgram program = around(Library(copy_into_result, {.fills_result = true}));
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < 8; ++thread) {
    threads.emplace_back([&, input = Floats(4, static_cast<float>(thread))] {
      for (int repeat = 0; repeat < 500; ++repeat) ASSERT_EQ(run(program, input), input);
    });
  }
}

}  // namespace
}  // namespace fusile
