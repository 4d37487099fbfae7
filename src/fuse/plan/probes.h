#pragma once

#include "bufferize/buffer_assignment.h"
#include "fuse/plan/plan.h"

namespace fusile {

/// Adds to a plan the probes of the signature that its next step leaves in memory.
class ProbeFinder {
 public:
  ProbeFinder(const Graph& graph, const BufferAssignment& assignment);

  void after_call(ValueId call, Plan& plan) const;
  /// Those of the kernel's `roots` that are among its `buffers` are stored.
  void after_kernel(std::span<const ValueId> roots, std::span<const Place> buffers, Plan& plan) const;

 private:
  void add(ValueId value, const Place& place, Plan& plan) const;

  const Graph& graph_;
  const BufferAssignment& assignment_;
  /// By value: the probes that are that value, or a view of it.
  std::multimap<ValueId, int> watchers_;
  std::multimap<ValueId, ValueId> results_;  ///< by call
};

}  // namespace fusile
