#pragma once

#include <map>

#include "backend/gpu/schedules/stencil/stencil.h"
#include "kernel/patterns/stencil.h"

namespace fusile::gpu {

/// Estimates a stencil's time without writing its code. It lists the elements that a tile touches, as the sums of one
/// step along each axis. For `x[2 * i + k]` with 3 taps, a tile of 4 and vectors of 8:
///
///     {0, 2, 4, 6} + {0, 1, 2} = {0 .. 8}        9 elements in 2 loads
class TileCost {
 public:
  /// The longest that a tile may be along one axis.
  static constexpr int kMaxLength = kMaxTapsInLine;

  TileCost(const Bundle& kernel, const GpuInfo& gpu);

  /// A tile's length must be a multiple of this for its points' offsets to differ by constants.
  int period(int axis) const { return periods_[axis]; }
  const std::vector<int>& order() const { return order_; }

  struct Estimate {
    double cycles;
    double registers;
  };
  Estimate estimate(const Stencil& how) const;

 private:
  /// The accesses of one buffer that move alike.
  struct Stream {
    Access first;
    std::vector<int64_t> starts = {};
    std::vector<std::vector<int64_t>> steps = {};  ///< by axis: the distance of each position from the first
    int element_bytes = 0;
    int widest = 0;   ///< elements of an aligned access
    double work = 0;  ///< of what is computed from its elements one by one, for all accesses
  };
  struct Footprint {
    double elements;
    double accesses;
    double words;
  };

  void add_access(const Access& access, const Assumptions& assumptions);
  void share_out_work();
  Footprint footprint(const Stream& stream, const Stencil& how) const;
  static double cycles_of_access(const Stream& stream, bool is_large, std::span<const std::vector<int64_t>> warp);
  double bytes_of(const Stream& stream) const;
  std::vector<std::vector<int64_t>> first_warp(const Stencil& how) const;

  const Body& body_;
  const GpuInfo& gpu_;
  std::vector<int> order_;
  std::vector<int> periods_;
  std::vector<Stream> streams_;
  /// The rest of the work, each part with the axes that it varies along.
  std::map<AxisSet, double> work_;
};

}  // namespace fusile::gpu
