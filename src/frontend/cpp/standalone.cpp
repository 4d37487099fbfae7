#include "frontend/cpp/standalone.h"

#include <algorithm>
#include <utility>

#include "compile.h"
#include "graph/text/text_form.h"
#include "graph/text/verify.h"
#include "support/error.h"
#include "support/fork.h"

namespace fusile {
namespace {

constexpr size_t kMaxVerified = 4096;

class AbsentLibrary final : public LibraryCall {
 public:
  explicit AbsentLibrary(const op::Call& call) : name_(call.name), fills_result_(call.fills_result) {}

  Traits traits() const override { return {.fills_result = fills_result_}; }
  void run(Host& /*host*/, std::span<const Handle> /*operands*/, std::span<Handle> /*results*/,
           std::span<int64_t> /*sizes*/) const override {
    throw Error(text("the graph calls ", name_, ", which only PyTorch can run"));
  }

 private:
  std::string name_;
  bool fills_result_;
};

/// Gives each call a callee, and notes the one GPU that the graph may use.
void make_standalone(Graph& graph, std::optional<Device>& gpu) {
  for (Node& node : graph.nodes) {
    if (auto* call = std::get_if<op::Call>(&node.op)) call->callee = std::make_shared<AbsentLibrary>(*call);
    for (auto& region : node.regions) {
      Graph inner = *region;
      make_standalone(inner, gpu);
      region = std::make_shared<const Graph>(std::move(inner));
    }
    if (node.device == kHost) continue;
    if (node.is<op::Updates>() && node.as<op::Updates>()->combine && byte_size(node.dtype) < 4)
      throw Error(text("a GPU cannot combine updates of ", node.dtype, "; cast them to a wider type"));
    if (gpu.value_or(node.device) != node.device) throw Error("without PyTorch, a graph can use only one GPU");
    gpu = node.device;
  }
}

}  // namespace

Standalone::Standalone(Graph graph) : sizes_(sizes_in(graph)) {
  std::optional<Device> gpu;
  make_standalone(graph, gpu);
  for (const Node& node : graph.nodes) {
    if (const auto* input = node.as<op::Input>()) {
      arguments_.resize(std::max<size_t>(arguments_.size(), input->position + 1));
      arguments_[input->position] = node;
    }
  }
  input_count_ = arguments_.size();

  // Each output becomes one more input, which the program overwrites.
  for (const GraphSignature::Output& output : std::exchange(graph.signature.outputs, {})) {
    const Node& value = graph[output.value];
    arguments_.push_back({op::Input{static_cast<int>(arguments_.size()), output.layout.strides}, value.dtype,
                          value.device, value.sizes});
    if (value.dtype != DType::Opaque) graph.signature.mutations.push_back({graph.size(), output.value});
    graph.nodes.push_back(arguments_.back());
  }
  if (gpu) gpu_ = std::make_unique<const gpu::Context>(gpu->index);
  program_.emplace(compile(graph));
  if (!sizes_.empty()) graph_ = std::move(graph);
}

Standalone::~Standalone() try {
  std::optional<gpu::CurrentContext> current;
  if (gpu_ && hoisted_results_) current.emplace(*gpu_);
  hoisted_results_.reset();
} catch (const Error&) {
  return;  // the driver has shut down, and has freed them
}

void Standalone::add_hoisted(StandaloneHost& host, std::vector<Handle>& tensors) const {
  const std::lock_guard lock(hoisting_);
  if (!hoisted_results_) {
    // The results outlive this run, so they come from neither its allocator nor its stream.
    const Environment defaults{.threads = host.thread_count()};
    StandaloneHost keeper(defaults, gpu_.get());
    const auto& hoisted = program_->hoisted.value();
    std::vector<Handle> weights;
    for (const int position : hoisted.operands)
      weights.push_back(host.share(tensors[position], arguments_[position].dtype));
    for (const Device device : hoisted.program->devices()) host.wait_for(device);
    std::vector<Handle> results = hoisted.program->run(keeper, std::move(weights), {});
    for (const Device device : hoisted.program->devices()) keeper.wait_for(device);
    hoisted_results_ = std::move(results);
  }
  for (const Handle& result : *hoisted_results_) tensors.push_back(host.share(result, host.geometry(result).dtype));
}

void Standalone::check(std::span<const int64_t> sizes) const {
  for (const auto& [id, size] : sizes_) {
    if (id >= std::ssize(sizes))
      throw Error(text("the graph needs ", sizes_.rbegin()->first + 1, " sizes, but was given ", sizes.size()));
    if (sizes[id] < size.range().min)
      throw Error(text("size ", id, " is ", sizes[id], ", but must be at least ", size.range().min));
    if (sizes[id] > size.range().max)
      throw Error(text("size ", id, " is ", sizes[id], ", but must be at most ", size.range().max));
  }
  if (sizes_.empty()) return;
  const std::vector<int64_t> key(sizes.begin(), sizes.end());
  const auto no_fork = delay_fork();
  const std::lock_guard lock(mutex_);
  if (verified_.contains(key)) return;
  verify_at_sizes(graph_, sizes);
  if (verified_.size() == kMaxVerified) verified_.clear();
  verified_.insert(key);
}

void Standalone::run(StandaloneHost& host, std::span<void* const> arguments, std::vector<int64_t> sizes) const {
  check(sizes);
  std::vector<Handle> tensors;
  for (size_t i = 0; i < arguments_.size(); ++i) {
    const Node& node = arguments_[i];
    if (node.dtype == DType::Opaque) {
      tensors.emplace_back();
      continue;
    }
    std::vector<int64_t> numbers;
    for (const Shape* shape : {&node.sizes, &node.as<op::Input>()->strides}) {
      for (const Expr& entry : *shape) numbers.push_back(evaluate(entry, sizes));
    }
    const Geometry geometry{node.dtype, std::span(numbers).first(node.sizes.size()),
                            std::span(numbers).last(node.sizes.size())};
    if (std::ranges::any_of(numbers, [](int64_t number) { return number < 0; }))
      throw Error(text("these sizes give argument ", i, " a negative size or stride"));
    const bool is_empty = std::ranges::count(geometry.sizes, 0) > 0;
    if ((arguments[i] == nullptr && !is_empty) ||
        reinterpret_cast<uintptr_t>(arguments[i]) % byte_size(node.dtype) != 0) {
      throw Error(text(i < input_count_ ? text("input ", i) : text("output ", i - input_count_),
                       " is null, or not aligned for ", node.dtype));
    }
    tensors.push_back(host.wrap(arguments[i], geometry));
  }
  if (program_->hoisted) add_hoisted(host, tensors);
  program_->run(host, std::move(tensors), sizes);
}

}  // namespace fusile
