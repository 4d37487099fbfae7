#pragma once

#include <span>

#include "fuse/evaluation.h"
#include "kernel/target.h"

namespace fusile {

/// A stencil's tile computes what comes before its window about so many times, because of its halo.
constexpr double kRepeatsInTile = 1.75;

/// What the stencils among a value's evaluations mean for storing it. On a target whose points share no work, nothing.
class WindowedUses {
 public:
  WindowedUses(const Graph& graph, ValueId value, std::span<const Evaluation> uses, const Targets& targets)
      : graph_(graph), value_(value), uses_(uses), targets_(targets) {}

  bool have_stencils() const;
  /// Whether the points of a tile will share the evaluation.
  bool share(const Evaluation& use) const;
  bool share_all() const;

  /// A window's padding costs its stencil next to nothing, whereas a padded copy would lose its alignment.
  bool are_padded_by_it() const;
  bool want_it_stored() const { return (is_filter() || is_rounded_result()) && have_stencils(); }

 private:
  bool is_filter() const;
  bool is_rounded_result() const;

  const Graph& graph_;
  ValueId value_;
  std::span<const Evaluation> uses_;
  const Targets& targets_;
};

}  // namespace fusile
