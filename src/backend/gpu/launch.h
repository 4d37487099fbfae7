#pragma once

#include <string>
#include <vector>

#include <algorithm>
#include <optional>
#include <set>
#include "kernel/code/code.h"
#include "support/text.h"

namespace fusile::gpu {

/// A one-dimensional grid. It is skipped if it has no blocks.
struct Launch {
  std::string name;
  Code code;
  Expr blocks;
  int threads;
  int cluster = 1;  ///< consecutive blocks in each; it divides `blocks`
  /// Whether the launch supplies the shared memory, which may then be more than `kMaxSharedBytes`.
  bool has_dynamic_shared = false;
  /// If not 0, so few blocks on a multiprocessor are enough. The compiler then spends registers on loading early.
  int resident_blocks = 0;
  /// Whether it has so much arithmetic on narrow values that packed_lanes.h pays.
  bool packs_lanes = false;
  /// Whether an `ins::AwaitLaunch` goes before all its code. It then takes no more of the first-level cache than its
  /// `resident_blocks` need as shared memory: where kernels overlap, a multiprocessor never falls idle, and so keeps
  /// that division for those that follow.
  bool awaits_first = false;

  std::string bounds(int block_threads) const {
    return text("__launch_bounds__(", block_threads, resident_blocks > 0 ? text(", ", resident_blocks) : "", ") ");
  }

  bool starts_early() const {
    return awaits_first || std::ranges::any_of(code.instructions, [](const Instruction& each) {
             return std::holds_alternative<ins::AwaitLaunch>(each.op);
           });
  }

  /// The arguments that it loads before it has waited.
  std::set<int> early_buffers() const {
    std::set<int> buffers;
    if (awaits_first) return buffers;
    for (const Instruction& each : code.instructions) {
      if (std::holds_alternative<ins::AwaitLaunch>(each.op)) return buffers;
      if (const auto* load = std::get_if<ins::Load>(&each.op)) buffers.insert(load->buffer);
    }
    return {};
  }
};

/// A kernel in the loop IR: launches that run in order, all with the same arguments. A bundle has one for each family,
/// and they run together.
struct Lowered {
  std::vector<Launch> launches;
  /// The size of each scratch argument.
  std::vector<Expr> scratch_bytes = {};

  /// For a bundle, as in KernelImage.
  struct Dispatch {
    int threads;
    int table_words;
    bool interleaved;
    std::vector<Expr> units = {};  ///< by family: a member's `tasks`
  };
  std::optional<Dispatch> dispatch = {};
};

}  // namespace fusile::gpu
