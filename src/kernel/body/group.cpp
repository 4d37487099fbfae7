#include "kernel/body/group.h"

#include "support/text.h"

namespace fusile {

std::string to_text(const Group& group) {
  std::string result;
  for (const Expr& size : group.sizes) {
    result += text(size, " in [", size.range().min, ", ", size.range().max, "] like ", size.hint(), '\n');
  }
  result += to_text(group.graph);
  for (const Group::Output& output : group.outputs) {
    result += text("store %", output.value, " strides [", join(output.strides), ']');
    for (const auto& overlap : output.overlaps) result += text(" over input ", overlap.input, " at ", overlap.distance);
    result += '\n';
  }
  return result;
}

}  // namespace fusile
