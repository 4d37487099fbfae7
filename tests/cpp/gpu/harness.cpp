#include "gpu/harness.h"

#include "backend/gpu/gpu_info.h"
#include "gpu/emulator/emulator.h"
#include "gpu/real_gpu.h"
#include "gpu/serial_launcher.h"
#include "reference/evaluator.h"
#include "reference/random_graph.h"
#include "support/error.h"
#include "testing/sample_schedules.h"

namespace fusile::gpu {
namespace {

using reference::Numbers;
using reference::Tensor;

struct Compiled {
  Schedule schedule;
  std::unique_ptr<Kernel> kernel;
};

Tensor allocate(const Case& test, const Node& node, const Shape& strides, const Numbers& symbols) {
  return Tensor::allocate(node.dtype, reference::evaluate(node.sizes, symbols), reference::evaluate(strides, symbols),
                          test.favourable ? 0 : 1);
}

/// The same on every call.
std::vector<Tensor> make_inputs(const Case& test, const Group& group, const Numbers& symbols) {
  reference::Dice dice(1);
  std::vector<Tensor> inputs;
  for (const Node& node : group.graph.nodes) {
    if (const auto* input = node.as<op::Input>()) {
      reference::fill_randomly(inputs.emplace_back(allocate(test, node, input->strides, symbols)), dice);
    }
  }
  if (test.fill) test.fill(inputs);
  return inputs;
}

void check_run(const Case& test, std::span<const Compiled> kernels, const Numbers& symbols) {
  const Group group = test.group();
  std::vector<ValueId> wanted;
  for (const Group::Output& output : group.outputs) wanted.push_back(output.value);
  const auto expected = reference::evaluate(group.graph, wanted, make_inputs(test, group, symbols), symbols);

  for (const auto& [schedule, kernel] : kernels) {
    std::vector<Tensor> tensors = make_inputs(test, group, symbols);
    for (const Group::Output& output : group.outputs) {
      tensors.push_back(output.overlaps.empty() ? allocate(test, group.graph[output.value], output.strides, symbols)
                                                : tensors[output.overlaps[0].input]);
    }
    std::vector<void*> buffers;
    for (const Tensor& tensor : tensors) buffers.push_back(tensor.data);
    SerialLauncher launcher;
    kernel->run(buffers, symbols, launcher);
    for (size_t i = 0; i < expected.size(); ++i) {
      EXPECT_EQ(reference::mismatch(expected[i], tensors[test.input_count + i]), "")
          << text(test.name, ", output ", i, ", sizes [", join(symbols), "], ", schedule);
    }
  }
}

}  // namespace

ValueId Case::input(DType dtype, const Shape& sizes, std::optional<Shape> strides) {
  return graph.input(input_count++, dtype, kGpu, sizes, strides ? *strides : contiguous_strides(sizes));
}

ValueId Case::constant(Scalar value, ValueId like) {
  return graph.constant(value, graph[like].dtype, kGpu, graph[like].sizes);
}

ValueId Case::spread(ScalarOp combine, ValueId value, std::vector<int> dims) {
  const Shape sizes = graph[value].sizes;
  return graph.broadcast(graph.reduce(combine, value, std::move(dims)), sizes);
}

void Case::output(ValueId value) { outputs.push_back({value, contiguous_strides(graph[value].sizes)}); }

void Case::overwrite(int position, ValueId value) {
  output(value);
  outputs.back().overlaps.push_back({position, 0});
}

Group Case::group() const { return {GraphBuilder(graph).finish(), outputs, symbols}; }

Bundle Case::kernel(const Target& target) const {
  const std::variant<Body, Refusal> analysis = analyse(group(), target.shared_info());
  if (const auto* refusal = std::get_if<Refusal>(&analysis)) FUSILE_FAIL(name, " is no kernel: ", refusal->reason);
  const Body& body = std::get<Body>(analysis);
  Assumptions assumptions{.narrow_indices = favourable};
  for (const Body::Buffer& buffer : body.buffers) {
    assumptions.alignments.push_back(favourable ? kWidestAccess : byte_size(buffer.dtype));
  }
  for (const Expr& symbol : symbols) assumptions.sizes.push_back({1, symbol.range()});
  return {{{specialise(body, assumptions, reference::hints_of(symbols)), 1, assumptions}}};
}

void KernelTest::SetUp() {
  try {
    target_ = GetParam() == Backend::Emulator ? make_emulator() : make_real_gpu();
  } catch (const Error& error) {
    GTEST_SKIP() << error.what();
  }
}

void KernelTest::check(const std::vector<Case>& cases, Schedules schedules) const {
  check_each(cases, [&](const Bundle& kernel) {
    std::vector<Schedule> all =
        schedules == Schedules::All ? sample_schedules(*target_, kernel) : std::vector<Schedule>{};
    all.push_back(target_->choose(kernel));
    return all;
  });
}

void KernelTest::check(const std::vector<Case>& cases, const std::vector<Schedule>& schedules) const {
  check_each(cases, [&](const Bundle& /*kernel*/) { return schedules; });
}

void KernelTest::check_each(const std::vector<Case>& cases, const Chooser& choose) const {
  std::vector<std::vector<Compiled>> kernels;
  for (const Case& test : cases) {
    const Bundle kernel = test.kernel(*target_);
    kernels.emplace_back();
    for (const Schedule& schedule : choose(kernel))
      kernels.back().push_back({schedule, target_->load(target_->compile(kernel, schedule))});
  }
  for (size_t i = 0; i < cases.size(); ++i) {
    for (const Numbers& symbols : cases[i].runs) check_run(cases[i], kernels[i], symbols);
  }
}

}  // namespace fusile::gpu
