#pragma once

#include "backend/gpu/schedules/reduction/thread_group.h"

namespace fusile::gpu {

/// The blocks that reduce a row together, through each other's shared memory. A cluster of one block emits nothing.
/// All threads of all its blocks must get to each method.
class Cluster {
 public:
  Cluster(CodeBuilder& code, int blocks, int teams) : code_(code), blocks_(blocks), teams_(teams) {}

  /// Combines a scalar on which the team's members agree with that of the same team in the other blocks, in a fixed
  /// tree, and gives them all the result.
  Reg combine(ScalarOp op, Reg value, const ThreadGroup& team);

  /// Waits until no block is reading what `combine` left. Only then may a block exit, or run the same `combine` again.
  void release();

 private:
  void wait();

  CodeBuilder& code_;
  int blocks_;
  int teams_;
};

}  // namespace fusile::gpu
