#include "model/gpu/replayer.h"

#include <algorithm>
#include <utility>

namespace fusile::model {
namespace {

/// A caller who holds the last result while asking for the next makes each alternate between two.
constexpr size_t kMostAddresses = 3;
/// Copying more takes longer than a launch.
constexpr int64_t kMostCopiedBytes = 2 << 20;
constexpr size_t kStepsForEachCopy = 4;
constexpr size_t kMostRecordings = 64;
constexpr size_t kMostNewPlacements = 1024;

}  // namespace

void Replayer::run(const Signature& signature, std::span<const Slot> slots, size_t steps, const CallStream& stream,
                   const Queue& queue) {
  if (new_placements_ >= kMostNewPlacements) make_room();
  History& history = histories_[signature];
  note_addresses(history, slots, steps, stream);
  std::vector<void*> addresses;
  for (size_t k = 0; k < slots.size(); ++k) {
    addresses.push_back(history.stand_ins[k] ? history.stand_ins[k]->data : slots[k].data);
    if (history.stand_ins[k] && slots[k].is_read)
      gpu::queue_copy(addresses[k], slots[k].data, slots[k].bytes, stream.handle);
  }

  Placement& placement = history.placements[addresses];
  new_placements_ += placement.last_call == 0 ? 1 : 0;
  placement.last_call = ++call_count_;
  // A call that is not recorded comes first. It finds the scratch memory, and has cuBLAS load its kernels.
  if (!placement.recording && placement.calls >= calls_before_recording_) record(placement, addresses, queue);
  if (placement.recording) {
    placement.recording->launch(stream.handle);
  } else {
    queue(addresses, stream.handle);
    ++placement.calls;
  }

  for (size_t k = 0; k < slots.size(); ++k) {
    if (history.stand_ins[k] && slots[k].is_written)
      gpu::queue_copy(slots[k].data, addresses[k], slots[k].bytes, stream.handle);
  }
  if (placement.recording && std::exchange(placement.calls, 0) > 0) make_room();
}

void Replayer::note_addresses(History& history, std::span<const Slot> slots, size_t steps, const CallStream& stream) {
  history.addresses.resize(slots.size());
  history.stand_ins.resize(slots.size());
  size_t copies = slots.size() - std::ranges::count(history.stand_ins, nullptr);
  for (size_t k = 0; k < slots.size(); ++k) {
    if (history.addresses[k].size() > kMostAddresses) continue;
    history.addresses[k].insert(slots[k].data);
    const bool is_cheap = slots[k].bytes <= kMostCopiedBytes && (copies + 1) * kStepsForEachCopy <= steps;
    if (history.addresses[k].size() <= kMostAddresses || !is_cheap) continue;
    history.stand_ins[k] = allocator_.allocate(slots[k].bytes, stream);
    history.placements.clear();
    ++copies;
  }
}

void Replayer::record(Placement& placement, std::span<void* const> addresses, const Queue& queue) try {
  placement.recording.emplace(context_, [&](void* stream) { queue(addresses, stream); });
} catch (const Error&) {
  // Another thread has waited for the whole device, which ends any capture. None of the work has run.
  ++calls_before_recording_;
  placement.calls = 0;
}

void Replayer::make_room() {
  std::vector<Placement*> recorded;
  for (auto& [signature, history] : histories_) {
    for (auto& [addresses, placement] : history.placements) {
      if (placement.recording) recorded.push_back(&placement);
    }
  }
  if (recorded.size() > kMostRecordings) {
    std::ranges::min(recorded, {}, &Placement::last_call)->recording.reset();
    ++calls_before_recording_;
  }
  if (new_placements_ < kMostNewPlacements) return;
  new_placements_ = 0;
  for (auto& [signature, history] : histories_)
    std::erase_if(history.placements, [](const auto& entry) { return !entry.second.recording; });
  std::erase_if(histories_, [](const auto& entry) { return entry.second.placements.empty(); });
}

}  // namespace fusile::model
