#pragma once

#include <memory>
#include <string>
#include <vector>

#include "fuse/steps.h"
#include "kernel/schedule/policy.h"
#include "kernel/target.h"

namespace fusile {

/// Why two neighbouring kernels were left apart.
struct RefusedFusion {
  std::string text;
  std::vector<int> origins;  ///< the front end's numbers for the last operator of each

  auto operator<=>(const RefusedFusion&) const = default;
};

/// What a kernel is compiled from.
struct Source {
  Group group;
  Body body;
  std::optional<Pattern> pattern = {};
};

/// One step of the fused program: a library call, or the kernel that computes some roots.
struct FusedStep {
  std::vector<ValueId> values;  ///< the Call, or the sorted roots
  /// For a kernel. Equal groups point to one source.
  std::shared_ptr<Source> source = {};
  std::vector<Place> buffers = {};
  std::vector<Expr> sizes = {};
  double seconds = 0;
  size_t segment = 0;                  ///< how many fences lie before it
  std::vector<int> predecessors = {};  ///< the positions of the steps that it must wait for
};

struct Fusion {
  std::vector<FusedStep> steps;  ///< in an order that is safe to run
  std::vector<RefusedFusion> refusals;
};

/// Lets roots share a kernel with their producers, and with other readers of their inputs, wherever that is legal and
/// `policy` agrees, and no fence lies between them.
Fusion merge_roots(const Graph& graph, const BufferAssignment& assignment, const std::vector<bool>& roots,
                   std::span<const ValueId> fences, const Targets& targets, FusionPolicy& policy);

}  // namespace fusile
