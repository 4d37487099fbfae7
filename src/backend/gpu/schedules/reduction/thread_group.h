#pragma once

#include <map>

#include "kernel/code/builder.h"

namespace fusile::gpu {

/// The threads of a block that reduce one row together.
class ThreadGroup {
 public:
  /// A block holds `teams` teams of `size` threads, a power of two. A team's threads are consecutive, unless
  /// `interleaved` makes neighbouring threads belong to neighbouring teams, whose number is then one too.
  ThreadGroup(CodeBuilder& code, int size, int teams, bool interleaved);

  /// Which team of the block this thread is in, and which member of it.
  const Expr& number() const { return number_; }
  const Expr& member() const { return member_; }

  /// Combines the members' values lane by lane, in a fixed tree, and gives every member the result. All threads of the
  /// block must get here.
  Reg combine(ScalarOp op, Reg value);

 private:
  int shared_buffer(Type type, int warps);

  CodeBuilder& code_;
  int size_;
  int teams_;
  int spacing_;  ///< between the thread numbers of neighbouring members
  Expr number_;
  Expr member_;
  std::map<DType, int> shared_;
};

}  // namespace fusile::gpu
