#pragma once

#include <deque>

#include "model/gpu/replayer.h"
#include "model/package.h"
#include "runtime/arena.h"

namespace fusile::model {

/// A session's part on a GPU: its state, its arena, and the calls that have not ended. It serves one call at a time,
/// and each starts on the device after the last, whatever their streams.
class GpuRunner {
 public:
  using DrawSeeds = std::function<std::vector<uint64_t>(int64_t count)>;
  /// What calls that have ended were holding. Dropping it may run the caller's code.
  using Spent = std::vector<std::shared_ptr<void>>;

  /// The package outlives it.
  explicit GpuRunner(const Package& package);
  ~GpuRunner();

  /// The inputs have been checked, and have given `sizes`.
  std::vector<Array> run(const Package::Loaded& loaded, std::span<const Array> inputs, std::vector<int64_t> sizes,
                         const DrawSeeds& draw_seeds, const Environment& environment, Spent& spent);
  void reset();

 private:
  class Call;
  struct Pending {
    gpu::Event end;
    uint64_t stream;
    std::vector<std::shared_ptr<void>> held;
  };

  /// Has the arena grow, if it must.
  const Arena& arena_for(const Replayer::Signature& signature, const ExecutionPlan& plan, const CallStream& stream);

  const Package& package_;
  const GpuDevice& device_;
  std::shared_ptr<void> state_;
  Allocator allocator_;
  std::shared_ptr<Allocator::Block> arena_;
  std::map<Replayer::Signature, Arena> arena_plans_;
  /// For each of a step's requests in turn, all blocks that it has had. Recordings still use the smaller ones.
  std::vector<std::vector<std::shared_ptr<Allocator::Block>>> scratch_;
  Replayer replayer_{device_.context(), allocator_};
  std::deque<Pending> pending_;
};

/// Lets a stream use a result of `GpuRunner::run` that the Environment did not allocate. Without one, the caller sees
/// to the order.
void hand_over(const Array& result, std::optional<void*> stream);
/// Such a result in the CPU's memory.
Array fetched(const Array& result);

}  // namespace fusile::model
