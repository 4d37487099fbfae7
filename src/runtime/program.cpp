#include "runtime/program.h"

#include <algorithm>
#include <array>
#include <optional>
#include <set>
#include <utility>

#include "runtime/overlap.h"
#include "runtime/restride.h"
#include "support/error.h"

namespace fusile {
namespace {

/// The host, as one call's kernels see it.
class CallLauncher final : public Launcher {
 public:
  CallLauncher(const ExecutionPlan& plan, Host& host) : plan_(plan), host_(host) {}

  int thread_count() override { return host_.thread_count(); }
  void parallel_for(int64_t count, const std::function<void(int64_t, int64_t)>& work) override {
    host_.parallel_for(count, work);
  }
  void* stream(Device device) override { return host_.stream(device); }
  void* scratch(Device device, int64_t bytes) override { return host_.scratch(device, bytes); }

  /// The call's first kernel starts only when all earlier work is done. From then on, only the call itself writes.
  bool are_settled(Device device, std::span<const int> buffers) override {
    const auto is_constant = [&](int buffer) { return plan_.storages[launch_->buffers.at(buffer)].is_constant; };
    return std::exchange(last_device_, device) == device && std::ranges::all_of(buffers, is_constant);
  }

  Launcher& for_step(const ExecutionPlan::Launch& launch) {
    launch_ = &launch;
    return *this;
  }

 private:
  const ExecutionPlan& plan_;
  Host& host_;
  const ExecutionPlan::Launch* launch_ = nullptr;
  std::optional<Device> last_device_;
};

/// The state of one call. The vectors at the end are reused from step to step.
class Execution {
 public:
  Execution(const ExecutionPlan& plan, const std::deque<Variants>& kernels, Host& host, std::span<int64_t> sizes,
            std::span<const int> given_up)
      : plan_(plan),
        kernels_(kernels),
        host_(host),
        sizes_(sizes),
        given_up_(given_up),
        storages_(plan.storages.size()) {}

  std::vector<Handle> run(std::vector<Handle> inputs) {
    if (inputs.size() < plan_.inputs.size()) {
      throw Error(text("the program takes ", plan_.inputs.size(), " inputs, but was given ", inputs.size()));
    }
    for (size_t position = 0; position < plan_.inputs.size(); ++position) {
      if (plan_.inputs[position] >= 0) hold(plan_.inputs[position], std::move(inputs[position]));
    }
    inputs.clear();
    check(plan_.asserts);
    if (!plan_.mutated_inputs.empty() && !host_.has_ruled_out_overlap()) separate_inputs();

    for (const ExecutionPlan::Step& step : plan_.steps) {
      for (const StorageId storage : step.allocates) allocate(storage);
      std::visit([&](const auto& work) { perform(work); }, step.work);
      for (const auto& [probe, tensor] : step.probes) host_.inspect(step_number_, probe, make_tensor(tensor));
      ++step_number_;
      check(step.asserts);
      for (const auto& [from, to] : step.recycled) hold(to, std::move(storages_[from].holder));
      for (const StorageId storage : step.frees) storages_[storage] = {};
    }

    for (const StorageId storage : plan_.allocates_last) allocate(storage);
    std::vector<Handle> outputs;
    outputs.reserve(plan_.outputs.size());
    for (const ExecutionPlan::Tensor& output : plan_.outputs) outputs.push_back(make_tensor(output));
    return outputs;
  }

 private:
  struct Live {
    Handle holder;
    PooledBlock block;
    std::byte* data = nullptr;
  };
  void check(std::span<const RuntimeAssert> asserts) const {
    for (const auto& [violation, message] : asserts) {
      if (evaluate(violation, sizes_) > 0) throw Error(message);
    }
  }

  Footprint footprint_of(StorageId input) {
    const Handle& tensor = storages_[input].holder;
    const auto [dtype, sizes, strides] = host_.geometry(tensor);
    if (dtype == DType::Opaque) return {};
    return {host_.data(tensor, false), byte_size(dtype), sizes, strides, plan_.storages[input].written};
  }

  /// Replaces each input that overlaps a mutated one by a copy, since the plan takes them to be apart.
  void separate_inputs() {
    std::vector<StorageId> inputs = plan_.mutated_inputs;
    inputs.insert(inputs.end(), plan_.read_inputs.begin(), plan_.read_inputs.end());
    std::vector<Footprint> footprints;
    for (const StorageId input : inputs) footprints.push_back(footprint_of(input));
    for (const auto [written, other] : find_overlaps(footprints)) {
      const ExecutionPlan::Memory& memory = plan_.storages[inputs[other]];
      require(!memory.written, "two tensors that the program writes to overlap in memory");
      const std::array<int64_t, 2> numbers{evaluate(memory.elements, sizes_), 1};
      const Geometry flat{memory.holder.dtype, std::span(numbers).first(1), std::span(numbers).last(1)};
      const Handle& original = storages_[inputs[other]].holder;
      const Handle copy = host_.allocate(memory.device, flat);
      host_.copy(copy, host_.view(original, flat, 0));
      hold(inputs[other], host_.view(copy, host_.geometry(original), 0));
    }
  }

  void hold(StorageId storage, Handle holder) {
    const ExecutionPlan::Memory& memory = plan_.storages[storage];
    Live& live = storages_[storage];
    live.holder = std::move(holder);
    if (memory.used_by_kernels) live.data = static_cast<std::byte*>(host_.data(live.holder, memory.written));
  }

  void allocate(StorageId storage) {
    const ExecutionPlan::Memory& memory = plan_.storages[storage];
    Live& live = storages_[storage];
    const int element_bytes = byte_size(memory.holder.dtype);
    if (memory.donor >= 0 && std::ranges::count(given_up_, memory.donor) > 0) {
      const Handle& donor = storages_[plan_.inputs[memory.donor]].holder;
      return hold(storage, host_.view(donor, memory.holder.locate(sizes_, numbers_).first, 0));
    }
    const bool is_pooled = memory.source == ExecutionPlan::Memory::Source::Pooled;
    live.data = static_cast<std::byte*>(is_pooled ? host_.planned_memory(storage) : nullptr);
    if (live.data != nullptr) return;
    if (is_pooled && !host_.lends_cpu_memory()) {
      live.block = PooledBlock(evaluate(memory.elements, sizes_), element_bytes);
      live.data = static_cast<std::byte*>(live.block.data());
      if (live.data != nullptr) return;
    }
    hold(storage, host_.allocate(memory.device, memory.holder.locate(sizes_, numbers_).first));
    if (memory.device == kHost) {
      prefer_huge_pages(host_.data(live.holder, true), evaluate(memory.elements, sizes_) * element_bytes);
    }
  }

  Handle make_tensor(const ExecutionPlan::Tensor& tensor) {
    const Live& live = storages_[tensor.storage];
    if (live.holder && tensor.whole) return host_.share(live.holder, tensor.dtype);
    const auto [geometry, byte_offset] = tensor.locate(sizes_, numbers_);
    return live.holder ? host_.view(live.holder, geometry, byte_offset) : host_.wrap(live.data + byte_offset, geometry);
  }

  void perform(const ExecutionPlan::Launch& launch) {
    const std::span<const int64_t> byte_offsets = launch.byte_offsets.get(sizes_, numbers_);
    buffers_.resize(launch.buffers.size());
    for (size_t i = 0; i < buffers_.size(); ++i) {
      std::byte* data = storages_[launch.buffers[i]].data;
      buffers_[i] = data == nullptr ? nullptr : data + byte_offsets[i];  // an empty tensor may have no memory
    }

    const std::span<const int64_t> sizes = launch.sizes.get(sizes_, numbers_);
    const Variants& variants = kernels_[launch.kernel];
    variants.signature().observe(buffers_, sizes, assumptions_);
    const Variant& variant = variants.select(assumptions_, sizes);
    variants.signature().scale(variant.assumptions, sizes, size_arguments_);

    const Handle event = host_.begin_step(step_number_, launch.name);
    variant.kernel->run(buffers_, size_arguments_, launcher_.for_step(launch));
    host_.release_scratch();
  }

  void perform(const ExecutionPlan::Call& call) {
    if (call.traits.fills_result && call.results.empty()) return;  // that is all it does, and nothing wants it
    const Handle event = host_.begin_step(step_number_, call.traits.event);
    for (const ExecutionPlan::Tensor& operand : call.operands) operands_.push_back(make_tensor(operand));
    results_.resize(call.traits.result_count);
    if (call.traits.fills_result) {
      results_[0] = make_tensor(call.results[0].second);
      call.callee->run(host_, operands_, results_, sizes_);
    } else {
      call.callee->run(host_, operands_, results_, sizes_);
      for (const auto& [position, tensor] : call.results) {
        hold(tensor.storage, conform(std::move(results_[position]), tensor, call.name));
      }
    }
    host_.release_scratch();
    operands_.clear();
    results_.clear();
  }

  /// A library's result, in the layout that was planned for it.
  Handle conform(Handle result, const ExecutionPlan::Tensor& tensor, const std::string& name) {
    if (tensor.dtype == DType::Opaque) return result;
    const ExecutionPlan::Memory& memory = plan_.storages[tensor.storage];
    const Geometry planned = tensor.locate(sizes_, numbers_).first;
    const Geometry actual = host_.geometry(result);
    if (actual.dtype != planned.dtype || !std::ranges::equal(actual.sizes, planned.sizes)) {
      // Tracing does not know the size of a library's workspace, which only ever goes back to that library.
      if (!memory.viewed && !memory.used_by_kernels) return result;
      throw Error(text(name, " returned ", actual.dtype, "[", join(actual.sizes), "], but was traced as returning ",
                       planned.dtype, "[", join(planned.sizes), "]"));
    }
    if (std::ranges::equal(actual.strides, planned.strides)) return result;
    return same_addresses(actual, planned) ? host_.view(result, planned, 0)
                                           : restrided(host_, result, memory.device, planned);
  }

  const ExecutionPlan& plan_;
  const std::deque<Variants>& kernels_;
  Host& host_;
  std::span<int64_t> sizes_;
  std::span<const int> given_up_;
  std::vector<Live> storages_;
  size_t step_number_ = 0;
  CallLauncher launcher_{plan_, host_};

  std::vector<int64_t> numbers_;
  std::vector<int64_t> size_arguments_;
  std::vector<void*> buffers_;
  std::vector<Handle> operands_;
  std::vector<Handle> results_;
  Assumptions assumptions_;
};

}  // namespace

std::vector<Handle> Program::run(Host& host, std::vector<Handle> inputs, std::span<int64_t> sizes,
                                 std::span<const int> given_up) const {
  return Execution(plan, kernels, host, sizes, given_up).run(std::move(inputs));
}

std::vector<Device> Program::devices() const {
  std::set<Device> all;
  for (const ExecutionPlan::Memory& memory : plan.storages) all.insert(memory.device);
  return {all.begin(), all.end()};
}

}  // namespace fusile
