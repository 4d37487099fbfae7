#include "runtime/overlap.h"

#include <algorithm>

namespace fusile {
namespace {

int64_t address_of(const Footprint& tensor) { return reinterpret_cast<intptr_t>(tensor.first); }

/// The bytes from the first element to the end of the last, leaving out the strides that are multiples of `period`.
int64_t reach_of(const Footprint& tensor, int64_t period = 0) {
  int64_t bytes = tensor.element_bytes;
  for (size_t dim = 0; dim < tensor.sizes.size(); ++dim) {
    if (tensor.sizes[dim] == 0) return 0;
    const int64_t step = tensor.strides[dim] * tensor.element_bytes;
    if (period == 0 || step % period != 0) bytes += (tensor.sizes[dim] - 1) * step;
  }
  return bytes;
}

/// Whether the two take different parts of every step along some dimension of `left`. The columns 0:4 and 4:8 of a
/// float32 matrix with eight take the bytes 0:16 and 16:32 of every 32.
bool interleave(const Footprint& left, const Footprint& right) {
  return std::ranges::any_of(left.strides, [&](int64_t stride) {
    const int64_t period = stride * left.element_bytes;
    if (period == 0) return false;
    const int64_t shift = ((address_of(right) - address_of(left)) % period + period) % period;
    return reach_of(left, period) <= shift && shift + reach_of(right, period) <= period;
  });
}

}  // namespace

std::vector<Overlap> find_overlaps(std::span<const Footprint> tensors) {
  struct Interval {
    int64_t first;
    int64_t end;
    size_t position;
    int64_t furthest_end = 0;  ///< of this interval and those before it
  };
  const auto interval_of = [&](size_t position) {
    const int64_t first = address_of(tensors[position]);
    return Interval{first, first == 0 ? 0 : first + reach_of(tensors[position]), position};
  };
  std::vector<Interval> written;
  for (size_t position = 0; position < tensors.size(); ++position) {
    if (tensors[position].is_written) written.push_back(interval_of(position));
  }
  std::ranges::sort(written, {}, &Interval::first);
  int64_t furthest_end = 0;
  for (Interval& interval : written) interval.furthest_end = furthest_end = std::max(furthest_end, interval.end);

  std::vector<Overlap> overlaps;
  for (size_t other = 0; other < tensors.size(); ++other) {
    const Interval own = interval_of(other);
    auto later = std::ranges::lower_bound(written, own.end, {}, &Interval::first);
    for (; later != written.begin() && std::prev(later)->furthest_end > own.first; --later) {
      const auto& [first, end, position, furthest] = *std::prev(later);
      if (position == other || std::max(first, own.first) >= std::min(end, own.end)) continue;
      if (!interleave(tensors[position], tensors[other]) && !interleave(tensors[other], tensors[position]))
        overlaps.push_back({position, other});
    }
  }
  return overlaps;
}

}  // namespace fusile
