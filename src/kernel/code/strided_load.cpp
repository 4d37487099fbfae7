#include "kernel/code/strided_load.h"

#include <algorithm>
#include <bit>

namespace fusile {

Reg load_strided(CodeBuilder& code, int buffer, const Expr& offset, Reg mask, int least_masked_bytes,
                 const std::function<bool(int distance)>& is_also_read) {
  constexpr int64_t kMaxStride = 4;
  const int element_bytes = byte_size(code.buffer(buffer).dtype);
  if (!offset.mentions(Role::Lane) || element_bytes < 2) return kNoReg;
  const std::vector<Expr> all = variables(offset);
  const Expr lane = *std::ranges::find(all, Role::Lane, &Expr::role);
  const std::optional<Linear> linear = linear_in(offset, lane);
  const auto stride =
      static_cast<int>(std::clamp<int64_t>(linear ? linear->coefficient.constant().value_or(0) : 0, 0, kMaxStride + 1));
  if (stride < 2 || stride > kMaxStride || code.type(code.index(linear->rest)).lanes > 1) return kNoReg;

  const auto lanes = static_cast<int>(lane.extent().hint());
  // The halves of a pair, such as a complex number, come from the same load, which needs no mask.
  if (stride == 2 && mask == kNoReg) {
    for (const int half : {0, 1}) {
      if (!exact_div(linear->rest - half, 2) || !is_also_read(1 - 2 * half)) continue;
      std::vector<int> picked(lanes);
      for (int i = 0; i < lanes; ++i) picked[i] = 2 * i + half;
      return code.shuffle({code.load(buffer, linear->rest - half + CodeBuilder::lane(2 * lanes))}, picked);
    }
  }
  // Two loads that share an element reach no further than the last lane.
  if (element_bytes == 2 && stride == 2 && mask == kNoReg) {
    std::vector<int> picked(lanes);
    for (int i = 0; i < lanes; ++i) picked[i] = 2 * i + (2 * i < lanes ? 0 : 1);
    const Expr first = linear->rest + lane;
    return code.shuffle({code.load(buffer, first), code.load(buffer, first + (lanes - 1))}, picked);
  }
  if (element_bytes < least_masked_bytes) return kNoReg;
  const auto width = static_cast<int>(std::bit_ceil<unsigned>(lanes * stride));
  std::vector<int> wanted(lanes);
  std::vector<int> owners(width, lanes);  // past the mask's lanes come false ones
  for (int i = 0; i < lanes; ++i) {
    wanted[i] = i * stride;
    owners[wanted[i]] = i;
  }
  const auto everywhere = [&](bool truth) { return code.constant(int64_t{truth}, {DType::Bool, lanes}); };
  const Reg spread =
      code.shuffle({mask == kNoReg ? everywhere(true) : code.widen(mask, lanes), everywhere(false)}, owners);
  return code.shuffle({code.load(buffer, linear->rest + CodeBuilder::lane(width), spread)}, wanted);
}

}  // namespace fusile
