#include "backend/gpu/schedules/reduction/thread_group.h"

#include <algorithm>

#include "backend/gpu/gpu_info.h"

namespace fusile::gpu {
namespace {

/// A thread reads this many partial results itself sooner than it gets them by shuffles.
constexpr int kFewWarps = 4;

}  // namespace

ThreadGroup::ThreadGroup(CodeBuilder& code, int size, int teams, bool interleaved)
    : code_(code), size_(size), teams_(teams), spacing_(interleaved ? teams : 1) {
  const Expr thread = code.coordinate(ins::Coordinate::Kind::Thread, size * teams);
  number_ = interleaved ? mod(thread, teams) : floor_div(thread, size);
  member_ = interleaved ? floor_div(thread, teams) : mod(thread, size);
}

Reg ThreadGroup::combine(ScalarOp op, Reg value) {
  const int members_per_warp = std::clamp(kWarpThreads / spacing_, 1, size_);
  const int warps = size_ / members_per_warp;
  value = code_.combine_threads(op, value, members_per_warp, spacing_);
  if (warps == 1) return value;

  const Type type = code_.type(value);
  const int shared = shared_buffer(type, warps);
  const auto slot = [&](const Expr& warp) {
    return (warp * teams_ + number_) * type.lanes + CodeBuilder::lane(type.lanes);
  };
  code_.when(code_.less(mod(member_, members_per_warp), 1),
             [&] { code_.store(shared, slot(floor_div(member_, members_per_warp)), value); });
  code_.append({ins::Barrier{}});

  // Every warp combines all the warps' results, which saves a second barrier.
  const int readers = warps <= kFewWarps ? 1 : std::min(warps, members_per_warp);
  std::vector<Reg> parts;
  for (int warp = 0; warp < warps; warp += readers) {
    parts.push_back(code_.load(shared, slot(warp + mod(member_, readers))));
  }
  return code_.combine_threads(op, code_.combine_all(op, parts), readers, spacing_);
}

/// One buffer for each dtype, so that shared memory does not grow with the number of reductions.
int ThreadGroup::shared_buffer(Type type, int warps) {
  if (shared_.contains(type.dtype)) {
    code_.append({ins::Barrier{}});  // Its last readers must be done.
  } else {
    shared_[type.dtype] = code_.allocate(Code::Buffer::Space::Shared, type.dtype, int64_t{warps} * teams_ * type.lanes);
  }
  return shared_[type.dtype];
}

}  // namespace fusile::gpu
