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

std::vector<Array> arrays_of(const Entry& entry, Host& host, std::vector<Handle> results) {
  require(results.size() == entry.outputs.size() + entry.checks.size(), "the manifest does not describe the program");
  for (size_t k = 0; k < entry.checks.size(); ++k) {
    if (!*static_cast<const bool*>(host.data(results[entry.outputs.size() + k], false))) throw Error(entry.checks[k]);
  }
  std::vector<Array> arrays;
  for (Handle& result : std::span(results).first(entry.outputs.size())) {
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
  offsets_ = {0};
  for (const Buffer& buffer : package_->manifest().state)
    offsets_.push_back(offsets_.back() + round_up(buffer.bytes, cpu::kCacheLineBytes));
  reset();
}

void Session::reset() {
  Mapping state(static_cast<size_t>(offsets_.back()));
  const std::vector<Buffer>& buffers = package_->manifest().state;
  for (size_t k = 0; k < buffers.size(); ++k) {
    if (buffers[k].weight >= 0) std::ranges::copy(package_->weight(buffers[k].weight), state.data() + offsets_[k]);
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
  using Kind = Operand::Kind;
  const auto& [entry, program, weights, hoisted] = package_->program(name);
  std::vector<int64_t> sizes = check_inputs(entry, inputs);
  ModelHost host(environment, plan_arena(program.plan, sizes));
  std::vector<LaidOut> laid_out;
  laid_out.reserve(inputs.size());
  for (size_t k = 0; k < inputs.size(); ++k) laid_out.emplace_back(host, entry.inputs[k], inputs[k]);

  std::unique_lock lock(state_mutex_, std::defer_lock);
  if (std::ranges::count(entry.operands, Kind::State, &Operand::kind) > 0) lock.lock();
  std::deque<std::vector<uint64_t>> seeds;
  std::vector<Handle> operands(weights.size());
  for (size_t position = 0; position < operands.size(); ++position) {
    if (!program.plan.reads(position)) continue;
    void* data = const_cast<void*>(weights[position]);
    const auto [kind, number] =
        data == nullptr && position < entry.operands.size() ? entry.operands[position] : Operand();
    if (kind == Kind::Input) data = laid_out[number].data();
    if (kind == Kind::State) data = state_.data() + offsets_[number];
    if (kind == Kind::Seeds) data = seeds.emplace_back(draw_seeds(number)).data();
    // Kernels need only an address, and no output is a view of an operand.
    operands[position] = host.wrap(data, {});
  }
  std::vector<Handle> results = program.run(host, std::move(operands), sizes);
  for (size_t k = 0; k < inputs.size(); ++k) {
    if (entry.inputs[k].is_written) laid_out[k].copy_back();
  }
  return arrays_of(entry, host, std::move(results));
}

}  // namespace fusile::model
