#include "backend/gpu/schedules/choose.h"

#include <algorithm>
#include <bit>

#include "kernel/code/builder.h"
#include "kernel/patterns/accesses.h"
#include "kernel/patterns/axis_order.h"

namespace fusile::gpu {
namespace {

/// Every lane is more source for NVRTC, and eight already fill an access of 16-bit floats.
constexpr int kMaxLanes = 8;
/// Along a shorter axis, too many of a thread's steps could lie past the end.
constexpr int kMinSteppedExtent = 16;

/// The share of the bytes in the other accesses.
double vectorised_share(const Body& body, const Assumptions& assumptions, std::span<const int> axes, int lanes) {
  const auto bytes_of = [](const std::vector<Access>& some) {
    double bytes = 0;
    for (const Access& access : some) bytes += access.bytes;
    return bytes;
  };
  const double all = bytes_of(accesses(body));
  return all > 0 ? (all - bytes_of(narrow_accesses(body, assumptions, axes, lanes))) / all : 0;
}

/// The legal `Pointwise::column_axes` with which the most of `loads` are made once for all of a thread's steps, or 0 if
/// none would be. The stepped axis must have at least `shortest` points.
int column_axes_sparing(const Body& body, const std::vector<Access>& loads, int lanes, int64_t shortest) {
  if (!body.is_pointwise()) return 0;
  const std::vector<int> order = memory_order(body);
  int best = 0;
  int64_t most_spared = 0;
  for (int count = 1; count < order.size(); ++count) {
    const int stepped = order[order.size() - count - 1];
    const Expr columns = element_count(extents(body, std::span(order).last(count)));
    if (!exact_div(columns, lanes) || body.axes[stepped].extent.hint() < shortest) continue;
    const int64_t spared =
        std::ranges::count_if(loads, [&](const Access& load) { return (load.axes >> stepped & 1) == 0; });
    if (spared > most_spared) {
      best = count;
      most_spared = spared;
    }
  }
  return best;
}

/// The widest element among the accesses that carry much of the traffic.
int dominant_element_bytes(const Body& body) {
  const std::vector<Access> all = accesses(body);
  double heaviest = 0;
  for (const Access& access : all) heaviest = std::max(heaviest, access.bytes);
  int widest = 1;
  for (const Access& access : all) {
    if (4 * access.bytes >= heaviest) widest = std::max(widest, byte_size(body.buffers[access.buffer].dtype));
  }
  return widest;
}

Pointwise choose_pointwise(const Body& body, const Assumptions& assumptions, const GpuInfo& gpu) {
  const std::vector<int> order = memory_order(body);
  // Each lane's atomic is an instruction of its own, in which neighbouring threads had better share a cache line.
  const bool is_atomic = body.scatters() && body.stores[0].combine;
  const int lanes = is_atomic ? 1 : widest_lanes(body, assumptions, order, most_lanes(body, gpu));
  // Latency is only worth hiding once threads queue for the device.
  const int64_t waves = element_count(extents(body, order)).hint() / lanes / gpu.resident_threads();
  // A gather costs a load and an index for each lane, as a channels-last group norm's statistics do.
  if (lanes >= 4 && waves >= kMaxUnroll) {
    const int column_axes =
        column_axes_sparing(body, narrow_accesses(body, assumptions, order, lanes), lanes, kMinSteppedExtent);
    if (column_axes > 0) return {kBlockThreads, lanes, kMaxUnroll, column_axes};
  }
  const int unroll =
      std::min(steps_in_flight(body, lanes, kBytesInFlight, kMaxUnroll), power_of_two(waves / 4, kMaxUnroll));
  return {
      .threads = block_threads(body, waves * gpu.resident_threads() / unroll, gpu), .lanes = lanes, .unroll = unroll};
}

}  // namespace

std::vector<Access> narrow_accesses(const Body& body, const Assumptions& assumptions, std::span<const int> axes,
                                    int lanes) {
  const Shape sizes = extents(body, axes);
  const Expr lane = CodeBuilder::lane(lanes);
  const Expr vector = Expr::variable(Role::Register, 0, floor_div(element_count(sizes), lanes));
  const Shape index = unflatten_index(vector * lanes + lane, sizes);
  Shape point;
  for (int axis = 0; axis < body.axes.size(); ++axis) point.push_back(body.variable(axis));
  for (size_t i = 0; i < axes.size(); ++i) point[axes[i]] = index[i];

  std::vector<Access> narrow = accesses(body);
  std::erase_if(narrow, [&](const Access& access) {
    const std::optional<Linear> offset = linear_in(substitute(access.offset, Role::Axis, point), lane);
    if (!offset) return false;
    const bool aligned = assumptions.alignments[access.buffer] > byte_size(body.buffers[access.buffer].dtype) &&
                         known_divisor(offset->rest) % lanes == 0;
    return offset->coefficient == 0 || (offset->coefficient == 1 && aligned);
  });
  return narrow;
}

Scan choose_scan(const Body& body, const Assumptions& /*assumptions*/, const GpuInfo& /*gpu*/) {
  const int64_t length = element_count(extents(body, body.ordered_axes())).hint();
  const int team = order_axes(body).innermost_is_kept ? 1 : power_of_two(length, kWarpThreads);
  return {.team = team, .teams = kBlockThreads / team, .unroll = power_of_two(length / team, kMaxUnroll)};
}

Pointwise made_legal(Pointwise how, const Body& body) {
  if (!body.scatters() || body.axes.empty()) return how;
  const Body::Axis& innermost = body.axes[memory_order(body).back()];
  while (how.lanes > 1 && (innermost.ordered || !exact_div(innermost.extent, how.lanes))) how.lanes /= 2;
  return how;
}

int power_of_two(int64_t value, int limit) {
  return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(std::clamp<int64_t>(value, 1, limit))));
}

int most_lanes(const Body& body, const GpuInfo& gpu) {
  const double points = point_count(body, ~AxisSet{0});
  int most = std::min(kMaxLanes, kWidestAccess / dominant_element_bytes(body));
  while (most > 1 && points / most < static_cast<double>(gpu.resident_threads()) / 4) most /= 2;
  return most;
}

int widest_lanes(const Body& body, const Assumptions& assumptions, std::span<const int> axes, int most) {
  const Expr count = element_count(extents(body, axes));
  int lanes = std::min(most, kWidestAccess / dominant_element_bytes(body));
  for (; lanes > 1; lanes /= 2) {
    const bool fits = count.hint() >= lanes && (!body.has_reduction() || exact_div(count, lanes));
    if (fits && vectorised_share(body, assumptions, axes, lanes) >= 0.4) break;
  }
  return lanes;
}

int steps_in_flight(const Body& body, int lanes, int bytes, int most) {
  double loaded = 0;
  for (const Access& access : accesses(body)) loaded += access.is_store ? 0 : access.bytes;
  const double bytes_per_step = lanes * loaded / std::max(1.0, point_count(body, ~AxisSet{0}));
  int steps = 1;
  while (steps < most && steps * bytes_per_step < bytes) steps *= 2;
  return steps;
}

int block_threads(const Body& body, int64_t threads, const GpuInfo& gpu) {
  // A GPU starts a block in about the time that it takes to move two thirds of this.
  constexpr double kBytesPerBlock = 4096;
  double bytes = 0;
  for (const Access& access : accesses(body)) bytes += access.bytes;
  if (threads < kMaxUnroll * gpu.resident_threads()) return kBlockThreads;
  const double wanted = kBytesPerBlock * static_cast<double>(threads) / std::max(bytes, 1.0);
  return std::max(kBlockThreads, power_of_two(static_cast<int64_t>(std::min(wanted, 1e6)), 4 * kBlockThreads));
}

Pointwise choose_untiled(const Body& body, const Assumptions& assumptions, const GpuInfo& gpu) {
  return made_legal(choose_pointwise(body, assumptions, gpu), body);
}

Pointwise by_columns(const Body& body, Pointwise how) {
  how.column_axes = column_axes_sparing(body, accesses(body), how.lanes, 2);
  return how;
}

}  // namespace fusile::gpu
