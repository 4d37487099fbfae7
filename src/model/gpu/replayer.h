#pragma once

#include <map>
#include <set>

#include "model/gpu/allocator.h"
#include "runtime/gpu/streams.h"

namespace fusile::model {

/// Memory that each call brings anew: an input, an output or seeds.
struct Slot {
  void* data;
  int64_t bytes;
  bool is_read;
  bool is_written;
};

/// Replays a session's calls as CUDA graphs. A graph holds its addresses, so it serves only calls with the same
/// program, sizes and slots. A small slot that keeps moving is copied through a place of its own.
class Replayer {
 public:
  /// Queues the call's work on a stream, with these addresses for its slots.
  using Queue = std::function<void(std::span<void* const> addresses, void* stream)>;
  /// A program, and its open sizes.
  using Signature = std::pair<const void*, std::vector<int64_t>>;

  Replayer(std::shared_ptr<const gpu::Context> context, Allocator& allocator)
      : context_(std::move(context)), allocator_(allocator) {}

  /// `steps` says about how many launches a replay saves.
  void run(const Signature& signature, std::span<const Slot> slots, size_t steps, const CallStream& stream,
           const Queue& queue);
  /// For when other memory that the calls use has moved.
  void forget() { histories_.clear(); }

 private:
  struct Placement {
    int calls = 0;
    uint64_t last_call = 0;
    std::optional<gpu::Recording> recording;
  };
  struct History {
    std::vector<std::set<void*>> addresses;                    ///< that each slot has had
    std::vector<std::shared_ptr<Allocator::Block>> stand_ins;  ///< by slot, or null
    std::map<std::vector<void*>, Placement> placements;
  };

  /// Gives a stand-in to each slot that has had too many addresses.
  void note_addresses(History& history, std::span<const Slot> slots, size_t steps, const CallStream& stream);
  void record(Placement& placement, std::span<void* const> addresses, const Queue& queue);
  /// Drops the least recently used recording if there are too many, and the counts of calls if those are.
  void make_room();

  std::shared_ptr<const gpu::Context> context_;
  Allocator& allocator_;
  std::map<Signature, History> histories_;
  uint64_t call_count_ = 0;
  size_t new_placements_ = 0;
  /// It grows with each recording that is dropped or fails, so that calls which cannot gain soon stop paying.
  int calls_before_recording_ = 1;
};

}  // namespace fusile::model
