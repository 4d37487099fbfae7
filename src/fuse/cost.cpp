#include "fuse/cost.h"

#include <algorithm>

#include "kernel/traffic.h"

namespace fusile {
namespace {

/// How much more a byte costs when neighbouring lanes do not touch neighbouring elements.
constexpr double kScatteredPenalty = 3;

/// Arithmetic mostly hides behind memory traffic, or the reverse. This much of the lesser still shows.
constexpr double kExposedShare = 0.25;

}  // namespace

double estimate_seconds(const Body& body, const Machine& machine) {
  const std::vector<int> order = memory_order(body);
  std::vector<double> bytes(body.buffers.size());
  double scattered_bytes = 0;
  for (const Access& access : accesses(body)) {
    const Body::Buffer& buffer = body.buffers[access.buffer];
    const double whole = static_cast<double>(buffer.span.hint()) * byte_size(buffer.dtype);
    bytes[access.buffer] = std::min(bytes[access.buffer] + access.bytes, whole);
    const std::optional<Expr> stride = order.empty() ? std::nullopt : stride_along(body, access, order.back());
    if (stride && !stride->mentions(Role::Axis) && !stride->mentions(Role::Data) && std::abs(stride->hint()) > 1) {
      scattered_bytes += access.bytes;
    }
  }
  double traffic = scattered_bytes * (kScatteredPenalty - 1);
  for (const double moved : bytes) traffic += moved;
  const double moving = traffic / machine.bytes_per_second;
  const double computing = total_work(body) / machine.additions_per_second;
  return machine.launch_seconds + std::max(moving, computing) + kExposedShare * std::min(moving, computing);
}

}  // namespace fusile
