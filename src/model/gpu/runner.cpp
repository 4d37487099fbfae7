#include "model/gpu/runner.h"

#include <algorithm>

#include "model/arguments.h"
#include "runtime/plain_host.h"
#include "support/error.h"

namespace fusile::model {
namespace {

constexpr size_t kMostArenaPlans = 64;

using Block = std::shared_ptr<Allocator::Block>;

/// The owner of a result.
struct GpuResult {
  std::shared_ptr<const gpu::Context> context;
  Block block;
  std::optional<gpu::Event> ready = {};
};

/// The host of one call. All its memory but a step's scratch has a place beforehand.
class PlannedHost final : public PlainHost {
 public:
  using Scratch = std::function<void*(size_t number, int64_t bytes)>;

  PlannedHost(std::vector<void*> places, Scratch scratch, void* stream)
      : places_(std::move(places)), scratch_(std::move(scratch)), stream_(stream) {}

  bool has_ruled_out_overlap() const override { return true; }
  void* planned_memory(int storage) override { return places_[storage]; }
  void* stream(Device /*device*/) override { return stream_; }
  Handle begin_step(size_t /*number*/, const std::string& /*name*/) override {
    requests_ = 0;
    return {};
  }

 private:
  std::shared_ptr<void> allocate_bytes(Device /*device*/, int64_t bytes) override {
    return {std::shared_ptr<void>(), scratch_(requests_++, bytes)};
  }

  std::vector<void*> places_;
  Scratch scratch_;
  void* stream_;
  size_t requests_ = 0;
};

}  // namespace

/// Its slots are the inputs, then each operand of seeds, and then the outputs.
class GpuRunner::Call {
 public:
  Call(GpuRunner& runner, const Package::Loaded& loaded, std::vector<int64_t> sizes, const CallStream& stream)
      : runner_(runner), loaded_(loaded), plan_(loaded.program.plan), sizes_(std::move(sizes)), stream_(stream) {}

  void add_input(const Input& wanted, const Array& given) {
    const int64_t bytes = checked_bytes(given);
    Slot& slot = slots_.emplace_back(Slot{nullptr, bytes, true, wanted.is_written});
    if (bytes == 0 || wanted.value) return;
    if (!gpu::is_addressable(given.data, given.device))
      throw Error(text("the input '", wanted.name, "' is not in the memory of ", given.device, ", which it names"));
    if (given.device == kHost) return upload(slot, packed_on_host(wanted, given));
    if (given.owner) held.push_back(given.owner);
    slot.data = given.data;
    if (lies_as_wanted(wanted, given)) return;
    slot.data = temporary(bytes);
    copy_input(wanted, given, slot.data, false);
    if (wanted.is_written) copies_back_.emplace_back([&, copy = slot.data] { copy_input(wanted, given, copy, true); });
  }

  void add_seeds(std::vector<uint64_t> seeds) {
    const auto own = std::make_shared<std::vector<uint64_t>>(std::move(seeds));
    const auto bytes = static_cast<int64_t>(own->size() * sizeof(uint64_t));
    upload(slots_.emplace_back(Slot{nullptr, bytes, true, false}), {own, own->data()});
  }

  void add_outputs(const Environment& environment) {
    for (const auto& [violation, message] : plan_.asserts) require(evaluate(violation, sizes_) <= 0, message);
    const Device device = runner_.device_.device();
    std::vector<int64_t> room;
    for (const ExecutionPlan::Tensor& output : plan_.outputs) {
      const auto [geometry, byte_offset] = output.locate(sizes_, room);
      FUSILE_CHECK(byte_offset == 0 &&
                   std::ranges::count(plan_.outputs, output.storage, &ExecutionPlan::Tensor::storage) == 1);
      Array& array = outputs.emplace_back(Array{.dtype = geometry.dtype, .device = device});
      array.sizes.assign(geometry.sizes.begin(), geometry.sizes.end());
      const ExecutionPlan::Memory& memory = plan_.storages[output.storage];
      const int64_t bytes = evaluate(memory.elements, sizes_) * byte_size(memory.holder.dtype);
      if (environment.allocate) {
        array.data = environment.allocate(device, std::max<int64_t>(bytes, 1));
        require(array.data != nullptr, "the Environment could not allocate ", bytes, " bytes on ", device);
        array.owner = {array.data, std::bind_front(environment.release, device)};
      } else {
        array.owner = results.emplace_back(std::make_shared<GpuResult>(
            GpuResult{runner_.device_.context(), runner_.allocator_.allocate_result(bytes, stream_)}));
        array.data = results.back()->block->data;
      }
      slots_.push_back({array.data, bytes, false, true});
    }
  }

  void start() {
    const Replayer::Signature signature{&loaded_, sizes_};
    const Replayer::Queue queue =
        std::bind_front(&Call::queue, this, std::cref(runner_.arena_for(signature, plan_, stream_)));
    if (runner_.package_.replays_calls()) {
      runner_.replayer_.run(signature, slots_, plan_.steps.size(), stream_, queue);
    } else {
      std::vector<void*> addresses;
      for (const Slot& slot : slots_) addresses.push_back(slot.data);
      queue(addresses, stream_.handle);
    }
    for (const auto& copy_back : copies_back_) copy_back();
  }

  /// Until the call has ended on the device.
  std::vector<std::shared_ptr<void>> held;
  std::vector<Array> outputs;
  std::vector<std::shared_ptr<GpuResult>> results;

 private:
  void* temporary(int64_t bytes) {
    return temporaries_.emplace_back(runner_.allocator_.allocate(bytes, stream_))->data;
  }

  void upload(Slot& slot, std::shared_ptr<void> elements) {
    slot.data = temporary(slot.bytes);
    gpu::queue_copy(slot.data, held.emplace_back(std::move(elements)).get(), slot.bytes, stream_.handle);
  }

  void copy_input(const Input& wanted, const Array& given, void* copy, bool goes_back) const {
    const std::vector<int64_t> own = strides_in_order(given.sizes, wanted.order);
    const std::vector<int64_t> theirs = strides_of(given);
    const std::array<gpu::StridedCopy::Side, 2> sides{{{copy, own}, {given.data, theirs}}};
    runner_.device_.strided_copy().queue(sides[goes_back ? 1 : 0], sides[goes_back ? 0 : 1], given.sizes,
                                         byte_size(given.dtype), stream_.handle);
  }

  void* scratch(size_t number, int64_t bytes) {
    runner_.scratch_.resize(std::max(runner_.scratch_.size(), number + 1));
    std::vector<Block>& blocks = runner_.scratch_[number];
    const int64_t last = blocks.empty() ? -1 : blocks.back()->bytes;
    if (last < bytes) blocks.push_back(runner_.allocator_.allocate(std::max(bytes, 2 * last), stream_));
    return blocks.back()->data;
  }

  void queue(const Arena& arena, std::span<void* const> addresses, void* stream) {
    std::vector<void*> places;
    for (const int64_t offset : arena.offsets) places.push_back(static_cast<char*>(runner_.arena_->data) + offset);
    const std::span of_outputs = addresses.last(plan_.outputs.size());
    for (size_t k = 0; k < of_outputs.size(); ++k) places[plan_.outputs[k].storage] = of_outputs[k];

    PlannedHost host(std::move(places), std::bind_front(&Call::scratch, this), stream);
    size_t next_seeds = loaded_.entry.inputs.size();
    const auto find = [&](const Operand& operand) -> void* {
      if (operand.kind == Operand::Kind::State)
        return static_cast<char*>(runner_.state_.get()) + runner_.package_.state_offsets()[operand.number];
      return addresses[operand.kind == Operand::Kind::Input ? operand.number : next_seeds++];
    };
    loaded_.program.run(host, loaded_.operands(host, find), sizes_);
  }

  GpuRunner& runner_;
  const Package::Loaded& loaded_;
  const ExecutionPlan& plan_;
  std::vector<int64_t> sizes_;
  CallStream stream_;
  std::vector<Slot> slots_;
  std::vector<Block> temporaries_;
  std::vector<std::function<void()>> copies_back_;
};

GpuRunner::GpuRunner(const Package& package)
    : package_(package), device_(*package.gpu()), allocator_(device_.context(), device_.device().index) {
  const gpu::CurrentContext current(*device_.context());
  state_ = gpu::allocate(device_.context(), package.state_offsets().back());
  reset();
}

// Results may outlive it, and would otherwise keep all its memory from the driver.
GpuRunner::~GpuRunner() try {
  const gpu::CurrentContext current(*device_.context());
  replayer_.forget();
  scratch_.clear();
  arena_.reset();
  allocator_.release_all();
} catch (const Error&) {
  return;  // the device has failed, or the driver has shut down
}

void GpuRunner::reset() {
  const gpu::CurrentContext current(*device_.context());
  if (!pending_.empty()) pending_.back().end.hold_back(nullptr);
  const std::vector<Buffer>& buffers = package_.manifest().state;
  for (size_t k = 0; k < buffers.size(); ++k) {
    void* place = static_cast<char*>(state_.get()) + package_.state_offsets()[k];
    buffers[k].weight < 0
        ? gpu::queue_zeros(place, buffers[k].bytes, nullptr)
        : gpu::queue_copy(place, package_.weight(buffers[k].weight).data(), buffers[k].bytes, nullptr);
  }
  gpu::wait_for_stream(nullptr);
}

const Arena& GpuRunner::arena_for(const Replayer::Signature& signature, const ExecutionPlan& plan,
                                  const CallStream& stream) {
  if (!arena_plans_.contains(signature)) {
    if (arena_plans_.size() == kMostArenaPlans) arena_plans_.clear();
    arena_plans_.emplace(signature, plan_arena(plan, signature.second, gpu::kAlignment));
  }
  const Arena& planned = arena_plans_.at(signature);
  if (arena_ && arena_->bytes >= planned.bytes) return planned;
  replayer_.forget();
  arena_.reset();
  allocator_.collect(stream);
  arena_ = allocator_.allocate(planned.bytes, stream);
  return planned;
}

std::vector<Array> GpuRunner::run(const Package::Loaded& loaded, std::span<const Array> inputs,
                                  std::vector<int64_t> sizes, const DrawSeeds& draw_seeds,
                                  const Environment& environment, Spent& spent) {
  require(!environment.allocate == !environment.release, "an Environment needs both allocate and release, or neither");
  const gpu::CurrentContext current(*device_.context());
  require(!gpu::is_capturing(environment.stream), "a model's call cannot be captured into another CUDA graph");
  const CallStream stream{environment.stream, gpu::stream_id(environment.stream)};
  for (; !pending_.empty() && pending_.front().end.has_passed(); pending_.pop_front())
    std::ranges::move(pending_.front().held, std::back_inserter(spent));
  if (!pending_.empty() && pending_.back().stream != stream.id) pending_.back().end.hold_back(stream.handle);

  const Entry& entry = loaded.entry;
  Call call(*this, loaded, std::move(sizes), stream);
  const auto note_end = [&] {
    pending_.push_back({{device_.context(), stream.handle}, stream.id, std::move(call.held)});
  };
  try {
    allocator_.collect(stream);
    for (size_t k = 0; k < inputs.size(); ++k) call.add_input(entry.inputs[k], inputs[k]);
    for (size_t position = 0; position < entry.operands.size(); ++position) {
      const auto [kind, count] = entry.operands[position];
      if (kind == Operand::Kind::Seeds && loaded.program.plan.reads(position)) call.add_seeds(draw_seeds(count));
    }
    call.add_outputs(environment);
    call.start();
  } catch (...) {
    note_end();  // of the work that it has queued so far
    throw;
  }
  note_end();
  for (const auto& result : call.results) result->ready = pending_.back().end;
  return checked_outputs(entry, std::move(call.outputs), [&](const Array& check) {
    bool holds = false;
    gpu::copy_and_wait(&holds, check.data, sizeof(holds), stream.handle);
    return holds;
  });
}

void hand_over(const Array& result, std::optional<void*> stream) {
  const auto& [context, block, ready] = *static_cast<const GpuResult*>(result.owner.get());
  const gpu::CurrentContext current(*context);
  if (stream && gpu::stream_id(*stream) == block->stream) return;
  block->has_left_stream = true;
  if (stream) ready.value().hold_back(*stream);
}

Array fetched(const Array& result) {
  const auto& [context, block, ready] = *static_cast<const GpuResult*>(result.owner.get());
  const gpu::CurrentContext current(*context);
  ready.value().hold_back(nullptr);
  return copied_to(kHost, result, nullptr);
}

}  // namespace fusile::model
