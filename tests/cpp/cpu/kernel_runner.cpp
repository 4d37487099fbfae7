#include "cpu/kernel_runner.h"

#include <gtest/gtest.h>

#include "reference/evaluator.h"
#include "reference/random_graph.h"
#include "support/error.h"
#include "testing/sample_schedules.h"

namespace fusile::cpu {

using reference::Numbers;
using reference::Tensor;

void SerialLauncher::parallel_for(int64_t count, const std::function<void(int64_t, int64_t)>& work) {
  for (int64_t end = count; end > 0; --end) work(end - 1, end);
}

void* SerialLauncher::scratch(Device /*device*/, int64_t bytes) {
  return scratch_.emplace_back(Tensor::allocate(DType::UInt8, {bytes}, {1})).data;
}

std::vector<CpuInfo> processors() {
  const CpuInfo host = host_cpu();
  std::vector<CpuInfo> all{host};
  if (host.has("avx512f")) all.push_back({"haswell", "+avx,+avx2,+fma,+f16c"});
  all.push_back({"x86-64", ""});
  return all;
}

ValueId TestGroup::argument(DType dtype, const Shape& sizes, const std::optional<Shape>& strides) {
  return input(arguments_++, dtype, {}, sizes, strides.value_or(contiguous_strides(sizes)));
}

Expr TestGroup::symbol(int64_t hint, int64_t most) {
  assumptions_.sizes.push_back({.range = {0, most}});
  return group_.sizes.emplace_back(Expr::size(static_cast<int>(group_.sizes.size()), {0, most}, hint));
}

ValueId TestGroup::spread(ScalarOp combine, ValueId value, const std::vector<int>& dims) {
  const Shape sizes = (*this)[value].sizes;
  return broadcast(reduce(combine, value, dims), sizes);
}

void TestGroup::store(const std::vector<ValueId>& outputs) {
  for (const ValueId value : outputs) group_.outputs.push_back({value, contiguous_strides((*this)[value].sizes)});
  group_.graph = std::move(*this).finish();
  // The same caches and cores on every machine.
  const auto analysed = analyse(group_, make_target({"x86-64"})->shared_info());
  if (const auto* refusal = std::get_if<Refusal>(&analysed)) throw Error(refusal->reason);
  body_ = specialise(std::get<Body>(analysed), assumptions_, reference::hints_of(group_.sizes));
  assumptions_.alignments.assign(body_.buffers.size(), 64);
}

Schedule TestGroup::chosen() const { return make_target()->choose(kernel()); }

std::vector<Schedule> TestGroup::schedules() const {
  std::vector<Schedule> all = sample_schedules(*make_target(), kernel());
  all.push_back(chosen());
  return all;
}

std::unique_ptr<Kernel> TestGroup::compile(const Schedule& schedule, const CpuInfo& processor) const {
  return load_kernel(make_target(processor)->compile(kernel(), schedule));
}

std::vector<Tensor> TestGroup::random_inputs(const Numbers& symbols) const {
  reference::Dice dice(group_.graph.size());
  return reference::random_inputs(group_.graph, symbols, dice);
}

std::vector<Tensor> TestGroup::run(const Kernel& kernel, const std::vector<Tensor>& inputs, const Numbers& symbols,
                                   int threads) const {
  std::vector<Tensor> outputs;
  for (const Group::Output& output : group_.outputs) {
    const Node& node = group_.graph[output.value];
    outputs.push_back(Tensor::allocate(node.dtype, reference::evaluate(node.sizes, symbols),
                                       reference::evaluate(output.strides, symbols)));
  }
  std::vector<void*> buffers;
  for (const auto& tensors : {inputs, outputs}) {
    for (const Tensor& tensor : tensors) buffers.push_back(tensor.data);
  }
  SerialLauncher launcher(threads);
  kernel.run(buffers, symbols, launcher);
  return outputs;
}

std::vector<reference::Values> TestGroup::expected(const std::vector<Tensor>& inputs, const Numbers& symbols) const {
  std::vector<ValueId> wanted;
  for (const Group::Output& output : group_.outputs) wanted.push_back(output.value);
  return reference::evaluate(group_.graph, wanted, inputs, symbols);
}

void TestGroup::expect_right(const Kernel& kernel, const std::vector<Tensor>& inputs, const Numbers& symbols) const {
  const std::vector<reference::Values> values = expected(inputs, symbols);
  const std::vector<Tensor> outputs = run(kernel, inputs, symbols);
  for (size_t i = 0; i < outputs.size(); ++i) {
    EXPECT_EQ(reference::mismatch(values[i], outputs[i]), "")
        << describe(group_.graph[group_.outputs[i].value]) << " with sizes " << join(symbols);
  }
}

void TestGroup::expect_all_schedules_right(const std::vector<Numbers>& symbol_sets) const {
  for (const Schedule& schedule : schedules()) {
    SCOPED_TRACE(to_text(schedule));
    const auto kernel = compile(schedule);
    for (const Numbers& symbols : symbol_sets) expect_right(*kernel, random_inputs(symbols), symbols);
  }
}

}  // namespace fusile::cpu
