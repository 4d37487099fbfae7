#include "programs/check.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <utility>

#include "reference/evaluator.h"
#include "support/text.h"

namespace fusile {
namespace {

using reference::Tensor;

CompileOptions only(const std::shared_ptr<const Target>& target, Matmul matmul) {
  return {.targets = [target](Device) { return target; }, .matmul = matmul};
}

Tensor borrow(Host& host, const Handle& handle) {
  const auto [dtype, sizes, strides] = host.geometry(handle);
  return {dtype,
          {sizes.begin(), sizes.end()},
          {strides.begin(), strides.end()},
          static_cast<std::byte*>(host.data(handle, false))};
}

/// The bytes that lie between the elements.
std::vector<std::byte> gaps_of(Tensor tensor) {
  const std::span all = tensor.bytes();
  std::vector<std::byte> bytes(all.begin(), all.end());
  tensor.data = bytes.data();
  reference::for_each_index(tensor.sizes, [&](const reference::Numbers& index) { tensor.set(index, int64_t{0}); });
  return bytes;
}

void expect_layouts(const Graph& graph, const std::vector<Tensor>& outputs, const std::vector<Tensor>& arguments,
                    const reference::Numbers& symbols) {
  std::map<int, const std::byte*> starts;
  std::map<const std::byte*, int> storages;
  for (const Tensor& argument : arguments) storages[argument.data] = -1;
  for (size_t position = 0; position < outputs.size(); ++position) {
    SCOPED_TRACE(text("output ", position));
    const GraphSignature::Output& promise = graph.signature.outputs[position];
    const Tensor& output = outputs[position];
    EXPECT_EQ(output.strides, reference::evaluate(promise.layout.strides, symbols));
    if (output.bytes().empty()) continue;
    const std::byte* start = output.data - evaluate(promise.layout.offset, symbols) * byte_size(output.dtype);
    if (promise.input) {
      EXPECT_EQ(start, arguments[graph[*promise.input].as<op::Input>()->position].data);
    } else {
      EXPECT_EQ(starts.try_emplace(promise.storage, start).first->second, start) << "its storage is not shared";
      EXPECT_EQ(storages.try_emplace(start, promise.storage).first->second, promise.storage) << "its storage is shared";
    }
  }
}

}  // namespace

CheckedProgram::CheckedProgram(Graph graph, const std::shared_ptr<const Target>& target, FusionPolicy policy,
                               Matmul matmul)
    : graph_(std::move(graph)),
      plan_(make_plan_with(policy, graph_, only(target, matmul))),
      program_(make_program(plan_, only(target, matmul))) {}

CheckedProgram::Run CheckedProgram::run(FencedHost& host, std::span<const Tensor> inputs,
                                        reference::Numbers symbols) const {
  std::vector<Handle> handles;
  std::vector<Tensor> arguments;
  for (const Tensor& input : inputs) {
    handles.push_back(host.allocate({}, {input.dtype, input.sizes, input.strides}));
    arguments.push_back(borrow(host, handles.back()));
    std::ranges::copy(input.bytes(), arguments.back().data);
  }
  const std::vector<Handle> results = program_.run(host, std::move(handles), symbols);
  std::vector<Tensor> outputs;
  for (const Handle& result : results) outputs.push_back(borrow(host, result));
  return {arguments, outputs};
}

void CheckedProgram::check(FencedHost& host, std::span<const Tensor> inputs, const reference::Numbers& symbols) const {
  const auto [arguments, outputs] = run(host, inputs, symbols);
  const reference::Outcome expected = reference::run(graph_, inputs, symbols);
  ASSERT_EQ(outputs.size(), expected.outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    ASSERT_EQ(mismatch(expected.outputs[i], outputs[i]), "") << "output " << i << description();
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    ASSERT_EQ(mismatch(expected.inputs[i], arguments[i]), "") << "input " << i << description();
    ASSERT_TRUE(gaps_of(arguments[i]) == gaps_of(inputs[i])) << "input " << i << description();
  }
  EXPECT_TRUE(std::ranges::all_of(host.blocks(), &FencedBlock::is_intact)) << description();
  expect_layouts(graph_, outputs, arguments, symbols);
}

/// The kernels, with the schedules that they have for aligned inputs of the hinted sizes.
std::string CheckedProgram::description() const {
  std::string result;
  for (size_t i = 0; i < plan_.steps.size(); ++i) {
    if (const auto* kernel = std::get_if<Plan::KernelStep>(&plan_.steps[i])) {
      result += text("\n", program_.report[i].image->schedule, "\n", plan_.kernels[kernel->kernel]);
    }
  }
  return result;
}

}  // namespace fusile
