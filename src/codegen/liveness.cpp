#include "codegen/liveness.h"

#include <algorithm>
#include <map>
#include <optional>

#include "fuse/plan/buffer_reuse.h"
#include "support/text.h"

namespace fusile {
namespace {

Expr byte_offset(const Place& place) {
  return place.dtype == DType::Opaque ? 0 : place.layout.offset * byte_size(place.dtype);
}

bool same_tensor(const Place& left, const Place& right) {
  return left.dtype == right.dtype && left.sizes == right.sizes && left.layout.strides == right.layout.strides &&
         left.layout.offset == right.layout.offset;
}

/// Such as "fusile::add_relu", from the first few distinct operators.
std::string kernel_name(const std::vector<std::string>& ops) {
  constexpr size_t kMaxWords = 6;
  std::vector<std::string> words;
  for (const std::string& op : ops) {
    const size_t start = op.find('.') + 1;
    const std::string word = op.substr(start, op.find('.', start) - start);
    if (words.size() < kMaxWords && std::ranges::find(words, word) == words.end()) words.push_back(word);
  }
  return "fusile::" + join(words, "_");
}

class ExecutionPlanner {
 public:
  explicit ExecutionPlanner(const Plan& plan) : plan_(plan), uses_(plan.storages.size()) {
    result_.storages.resize(plan.storages.size());
    find_holders();
  }

  ExecutionPlan write() && {
    for (const Plan::Step& step : plan_.steps) {
      result_.steps.push_back(std::visit([&](const auto& work) { return ExecutionPlan::Step{prepare(work)}; }, step));
    }
    for (const auto& [step, number, place] : plan_.probes)
      result_.steps[step].probes.emplace_back(number, tensor(place));
    for (const Place& place : plan_.outputs) {
      result_.outputs.push_back(tensor(place));
      uses_[place.storage].is_output = true;
    }
    for (StorageId storage = 0; storage < uses_.size(); ++storage) settle(storage);
    for (size_t step = 1; step < result_.steps.size(); ++step) recycle(result_.steps[step - 1], result_.steps[step]);
    schedule_asserts();
    return std::move(result_);
  }

 private:
  struct Use {
    std::optional<Place> holder;
    int first_step = -1;
    int last_step = -1;
    bool is_output = false;
    bool escapes = false;  ///< to a library call that may keep it
    bool filled_by_call = false;
  };

  /// Finds the tensor that holds each storage. An output holds its own if it spans all of it.
  void find_holders() {
    std::vector<Place> by_position;
    for (const Node& node : plan_.graph->nodes) {
      if (!node.is<op::Input>()) continue;
      const auto& [position, strides, is_invariant] = *node.as<op::Input>();
      by_position.resize(std::max<size_t>(by_position.size(), position + 1));
      by_position[position] = {-1, node.dtype, node.sizes, {strides, 0}};
    }
    result_.inputs.assign(by_position.size(), -1);
    for (const Place& place : plan_.outputs) {
      const Storage& storage = plan_.storages[place.storage];
      if (storage.kind == Storage::Kind::Allocated && place.dtype == storage.dtype && place.layout.offset == 0 &&
          span_of(place.sizes, place.layout.strides) == storage.elements) {
        uses_[place.storage].holder = place;
      }
    }
    for (StorageId id = 0; id < uses_.size(); ++id) {
      const Storage& storage = plan_.storages[id];
      if (storage.kind == Storage::Kind::Input) {
        result_.inputs[storage.position] = id;
        uses_[id].holder = by_position[storage.position];
        uses_[id].holder->storage = id;
      } else if (!uses_[id].holder) {
        uses_[id].holder = Place{id, storage.dtype, {storage.elements}, {{1}, 0}};
      }
    }
  }

  void touch(StorageId storage) {
    Use& use = uses_[storage];
    use.last_step = static_cast<int>(result_.steps.size());
    if (use.first_step < 0) use.first_step = use.last_step;
  }

  ExecutionPlan::Tensor tensor(const Place& place) {
    Shape numbers = place.sizes;
    numbers.insert(numbers.end(), place.layout.strides.begin(), place.layout.strides.end());
    numbers.push_back(byte_offset(place));
    const bool whole = place.dtype == DType::Opaque || same_tensor(place, *uses_[place.storage].holder);
    result_.storages[place.storage].viewed |= !whole;
    return {place.storage, place.dtype, Numbers(numbers), whole};
  }

  ExecutionPlan::Launch prepare(const Plan::KernelStep& step) {
    ExecutionPlan::Launch launch{.kernel = step.kernel, .sizes = Numbers(step.sizes), .name = kernel_name(step.ops)};
    const std::vector<bool> written = plan_.written_by(step);
    Shape byte_offsets;
    for (size_t i = 0; i < step.buffers.size(); ++i) {
      const StorageId storage = step.buffers[i].storage;
      touch(storage);
      result_.storages[storage].used_by_kernels = true;
      result_.storages[storage].written |= written[i];
      launch.buffers.push_back(storage);
      byte_offsets.push_back(byte_offset(step.buffers[i]));
    }
    launch.byte_offsets = Numbers(byte_offsets);
    return launch;
  }

  ExecutionPlan::Call prepare(const Plan::CallStep& step) {
    ExecutionPlan::Call call{step.call.name, step.call.callee, step.call.callee->traits()};
    const bool escapes = lets_memory_escape(step);
    for (const Place& place : step.operands) {
      touch(place.storage);
      uses_[place.storage].escapes |= escapes;
      call.operands.push_back(tensor(place));
    }
    for (const auto& [position, place, may_alias] : step.results) {
      touch(place.storage);
      if (position < 0) {  // an operand that it overwrites
        result_.storages[place.storage].written = true;
        continue;
      }
      // It may fill just a slice of a Cat.
      if (plan_.storages[place.storage].kind == Storage::Kind::Result) uses_[place.storage].holder = place;
      uses_[place.storage].filled_by_call = call.traits.fills_result;
      call.results.emplace_back(position, tensor(place));
    }
    return call;
  }

  /// Each is checked as soon as its sizes are known, and so before any step that relies on it.
  void schedule_asserts() {
    std::map<int, int> binders;
    for (int step = 0; step < plan_.steps.size(); ++step) {
      const auto* call = std::get_if<Plan::CallStep>(&plan_.steps[step]);
      for (const int size : call != nullptr ? call->call.sizes_bound : std::vector<int>{}) binders[size] = step;
    }
    for (const RuntimeAssert& assertion : plan_.asserts) {
      int last = -1;
      for (const Expr& size : variables(assertion.violation)) {
        if (binders.contains(size.id())) last = std::max(last, binders.at(size.id()));
      }
      (last < 0 ? result_.asserts : result_.steps[last].asserts).push_back(assertion);
    }
  }

  /// Decides where a storage comes from, and when it comes and goes.
  void settle(StorageId id) {
    const Storage& storage = plan_.storages[id];
    const Use& use = uses_[id];
    ExecutionPlan::Memory& memory = result_.storages[id];
    memory.device = storage.device;
    memory.elements = storage.elements;
    memory.holder.dtype = storage.dtype;
    memory.donor = storage.donor;
    memory.is_constant = storage.kind == Storage::Kind::Input && !memory.written && !use.filled_by_call;
    // An output that views an input must view the caller's own memory.
    if (storage.kind == Storage::Kind::Input && storage.dtype != DType::Opaque && (memory.written || !use.is_output)) {
      (memory.written ? result_.mutated_inputs : result_.read_inputs).push_back(id);
    }
    if (!use.is_output && use.last_step >= 0) result_.steps[use.last_step].frees.push_back(id);
    if (storage.kind == Storage::Kind::Input) memory.holder = tensor(*use.holder);
    if (storage.kind != Storage::Kind::Allocated && !use.filled_by_call) return;

    const bool pooled = storage.device == kHost && !use.is_output && !use.escapes;
    memory.source = pooled ? ExecutionPlan::Memory::Source::Pooled : ExecutionPlan::Memory::Source::Host;
    memory.holder = tensor(*use.holder);
    (use.first_step < 0 ? result_.allocates_last : result_.steps[use.first_step].allocates).push_back(id);
  }

  /// Asking the host for GPU memory takes about as long as a launch, so a temporary takes over a like one that has just
  /// been freed.
  void recycle(ExecutionPlan::Step& earlier, ExecutionPlan::Step& later) const {
    const auto kind_of = [&](StorageId id) {
      const ExecutionPlan::Memory& memory = result_.storages[id];
      const Use& use = uses_[id];
      if (memory.source != ExecutionPlan::Memory::Source::Host || use.is_output || use.escapes) return std::string();
      const Place& holder = use.holder.value();
      return text(memory.device, holder.dtype, ' ', join(holder.sizes), ';', join(holder.layout.strides));
    };
    std::multimap<std::string, StorageId> spare;
    for (const StorageId id : earlier.frees) spare.emplace(kind_of(id), id);
    spare.erase("");
    std::erase_if(later.allocates, [&](StorageId id) {
      const auto found = spare.find(kind_of(id));
      if (found == spare.end()) return false;
      earlier.recycled.emplace_back(found->second, id);
      spare.erase(found);
      return true;
    });
  }

  const Plan& plan_;
  std::vector<Use> uses_;
  ExecutionPlan result_;
};

}  // namespace

ExecutionPlan plan_execution(const Plan& plan) { return ExecutionPlanner(plan).write(); }

std::string to_text(const ExecutionPlan& plan) {
  std::string result;
  for (const ExecutionPlan::Step& step : plan.steps) {
    result += text("allocate [", join(step.allocates), "], run ",
                   std::visit([](const auto& work) { return work.name; }, step.work));
    for (const auto& [from, to] : step.recycled) result += text(", reuse ", from, " as ", to);
    result += text(", free [", join(step.frees), "]\n");
  }
  return result;
}

}  // namespace fusile
