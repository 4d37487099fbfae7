#include "runtime/restride.h"

#include <algorithm>

namespace fusile {

bool same_addresses(const Geometry& left, const Geometry& right) {
  if (std::ranges::find(left.sizes, 0) != left.sizes.end()) return true;
  for (size_t d = 0; d < left.sizes.size(); ++d) {
    if (left.sizes[d] > 1 && left.strides[d] != right.strides[d]) return false;
  }
  return true;
}

Handle restrided(Host& host, const Handle& tensor, Device device, const Geometry& wanted) {
  // Where the copy repeats an element, that is written once.
  std::vector<int64_t> distinct(wanted.sizes.begin(), wanted.sizes.end());
  for (size_t d = 0; d < distinct.size(); ++d) {
    if (wanted.strides[d] == 0) distinct[d] = std::min<int64_t>(distinct[d], 1);
  }
  const Geometry actual = host.geometry(tensor);
  Handle copy = host.allocate(device, wanted);
  host.copy(host.view(copy, {wanted.dtype, distinct, wanted.strides}, 0),
            host.view(tensor, {actual.dtype, distinct, actual.strides}, 0));
  return copy;
}

}  // namespace fusile
