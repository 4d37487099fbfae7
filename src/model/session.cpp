#include "model/session.h"

#include <algorithm>
#include <deque>
#include <random>

#include "model/arguments.h"
#include "runtime/arena.h"
#include "runtime/cpu/kernel.h"
#include "runtime/standalone_host.h"
#include "support/error.h"
#include "support/hash.h"

namespace fusile::model {
namespace {

/// The host of one call, with one block for all its temporaries.
class ModelHost final : public StandaloneHost {
 public:
  ModelHost(const Environment& environment, Arena arena)
      : StandaloneHost(environment, nullptr), arena_(std::move(arena)) {
    if (!lends_cpu_memory()) pooled_ = PooledBlock(arena_.bytes);
    if (pooled_.data() == nullptr) allocated_ = allocate_bytes(kHost, arena_.bytes);
  }

  bool has_ruled_out_overlap() const override { return true; }
  void* planned_memory(int storage) override {
    auto* block = static_cast<std::byte*>(allocated_ ? allocated_.get() : pooled_.data());
    return block == nullptr ? nullptr : block + arena_.offsets[storage];
  }

 private:
  Arena arena_;
  PooledBlock pooled_;
  std::shared_ptr<void> allocated_;
};

std::vector<Array> arrays_of(Host& host, std::vector<Handle> results) {
  std::vector<Array> arrays;
  for (Handle& result : results) {
    const auto [dtype, sizes, strides] = host.geometry(result);
    arrays.push_back({dtype, {sizes.begin(), sizes.end()}, host.data(result, true)});
    arrays.back().owner = std::make_shared<Handle>(std::move(result));
  }
  return arrays;
}

}  // namespace

void StateMutex::lock() {
  const pid_t own = getpid();
  require(users_ == 0 || process_ == own,
          "this process was forked during a call, which has left the model's state half written. Use fresh()");
  process_ = own;
  ++users_;
  mutex_.lock();
}

void StateMutex::unlock() {
  mutex_.unlock();
  --users_;
}

Session::Session(std::shared_ptr<const Package> package) : package_(std::move(package)) {
  std::random_device entropy;
  seed(uint64_t{entropy()} << 32 | entropy());
  if (package_->gpu() != nullptr) {
    gpu_ = std::make_unique<GpuRunner>(*package_);
  } else {
    reset();
  }
}

void Session::reset() {
  if (gpu_) {
    const std::lock_guard lock(state_mutex_);
    return gpu_->reset();
  }
  const std::vector<int64_t>& offsets = package_->state_offsets();
  Mapping state(static_cast<size_t>(offsets.back()));
  const std::vector<Buffer>& buffers = package_->manifest().state;
  for (size_t k = 0; k < buffers.size(); ++k) {
    if (buffers[k].weight >= 0) std::ranges::copy(package_->weight(buffers[k].weight), state.data() + offsets[k]);
  }
  const std::lock_guard lock(state_mutex_);
  state_ = std::move(state);
}

void Session::seed(uint64_t value) { next_seed_ = mix(mix(value, 0), 0); }

std::vector<uint64_t> Session::draw_seeds(int64_t count) {
  std::vector<uint64_t> seeds(count);
  for (uint64_t& each : seeds) each = mix(next_seed_++, 0);
  return seeds;
}

std::vector<Array> Session::run(const std::string& name, std::span<const Array> inputs,
                                const Environment& environment) {
  const Package::Loaded& loaded = package_->program(name);
  std::vector<int64_t> sizes = check_inputs(loaded.entry, inputs, package_->device());
  if (!gpu_) return run_on_cpu(loaded, inputs, std::move(sizes), environment);
  GpuRunner::Spent spent;  // dropped once the lock is
  const std::lock_guard lock(state_mutex_);
  return gpu_->run(loaded, inputs, std::move(sizes), std::bind_front(&Session::draw_seeds, this), environment, spent);
}

std::vector<Array> Session::run_on_cpu(const Package::Loaded& loaded, std::span<const Array> inputs,
                                       std::vector<int64_t> sizes, const Environment& environment) {
  using Kind = Operand::Kind;
  const Entry& entry = loaded.entry;
  ModelHost host(environment, plan_arena(loaded.program.plan, sizes, cpu::kCacheLineBytes));
  std::vector<LaidOut> laid_out;
  laid_out.reserve(inputs.size());
  for (size_t k = 0; k < inputs.size(); ++k) laid_out.emplace_back(host, entry.inputs[k], inputs[k]);

  std::unique_lock lock(state_mutex_, std::defer_lock);
  if (std::ranges::count(entry.operands, Kind::State, &Operand::kind) > 0) lock.lock();
  std::deque<std::vector<uint64_t>> seeds;
  const auto find = [&](const Operand& operand) -> void* {
    if (operand.kind == Kind::Input) return laid_out[operand.number].data();
    if (operand.kind == Kind::State) return state_.data() + package_->state_offsets()[operand.number];
    return seeds.emplace_back(draw_seeds(operand.number)).data();
  };
  std::vector<Handle> results = loaded.program.run(host, loaded.operands(host, find), sizes);
  for (size_t k = 0; k < inputs.size(); ++k) {
    if (entry.inputs[k].is_written) laid_out[k].copy_back();
  }
  return checked_outputs(entry, arrays_of(host, std::move(results)),
                         [](const Array& check) { return *static_cast<const bool*>(check.data); });
}

}  // namespace fusile::model
