#include "fuse/cost.h"

#include <algorithm>
#include <numeric>

#include "kernel/transposition.h"

namespace fusile {
namespace {

/// How much more a byte costs when neighbouring lanes do not touch neighbouring elements.
constexpr double kScatteredPenalty = 3;
/// How much of that a transposing tile saves.
constexpr double kTiledShare = 0.9;

/// Arithmetic mostly hides behind memory traffic, or the reverse. This much of the lesser still shows.
constexpr double kExposedShare = 0.25;

}  // namespace

double distinct_bytes(const Body& body) {
  std::vector<double> bytes(body.buffers.size());
  for (const Access& access : accesses(body)) {
    const Body::Buffer& buffer = body.buffers[access.buffer];
    const double whole = static_cast<double>(buffer.span.hint()) * byte_size(buffer.dtype);
    bytes[access.buffer] = std::min(bytes[access.buffer] + access.bytes, whole);
  }
  return std::accumulate(bytes.begin(), bytes.end(), 0.0);
}

Features features_of(const Body& body) {
  const std::vector<int> order = memory_order(body);
  const auto is_scattered = [&](const Access& access) {
    const std::optional<Expr> stride = order.empty() ? std::nullopt : stride_along(body, access, order.back());
    return stride && !stride->mentions(Role::Axis) && !stride->mentions(Role::Data) && std::abs(stride->hint()) > 1;
  };
  double scattered_bytes = 0;
  for (const Access& access : accesses(body)) scattered_bytes += is_scattered(access) ? access.bytes : 0;
  // A tile brings its two groups in line.
  if (const auto transposition = scattered_bytes > 0 ? find_transposition(body) : std::nullopt) {
    for (const Transposition::Side& side : transposition->sides) {
      for (const Access& access : side.accesses)
        scattered_bytes -= is_scattered(access) ? kTiledShare * access.bytes : 0;
    }
  }
  return {distinct_bytes(body), scattered_bytes, total_work(body)};
}

double estimate_seconds(const Body& body, const Machine& machine) {
  const auto [bytes, scattered_bytes, work] = features_of(body);
  const double traffic = bytes + scattered_bytes * (kScatteredPenalty - 1);
  const double moving = traffic / machine.bytes_per_second;
  const double computing = work / machine.additions_per_second;
  return machine.launch_seconds + std::max(moving, computing) + kExposedShare * std::min(moving, computing);
}

}  // namespace fusile
