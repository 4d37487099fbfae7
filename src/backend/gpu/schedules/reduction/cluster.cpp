#include "backend/gpu/schedules/reduction/cluster.h"

namespace fusile::gpu {

Reg Cluster::combine(ScalarOp op, Reg value, const ThreadGroup& team) {
  if (blocks_ == 1) return value;
  const Type type = code_.type(value);
  // A buffer of its own spares a barrier, since a slower block may still be reading the last one.
  const int shared = code_.allocate(Code::Buffer::Space::Shared, type.dtype, teams_);
  code_.when(code_.less(team.member(), 1), [&] { code_.store(shared, team.number(), value); });
  wait();
  std::vector<Reg> parts;
  for (int rank = 0; rank < blocks_; ++rank) {
    parts.push_back(code_.append({ins::PeerLoad{shared, rank}, type, {code_.index(team.number())}}));
  }
  return code_.combine_all(op, parts);
}

void Cluster::release() {
  if (blocks_ > 1) wait();
}

void Cluster::wait() { code_.append({ins::Barrier{.whole_cluster = true}}); }

}  // namespace fusile::gpu
