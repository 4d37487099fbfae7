#include "runtime/gpu/strided_copy.h"

#include <algorithm>
#include <array>

namespace fusile::gpu {
namespace {

/// The kernel's parameter. Strides are in bytes, and the innermost dimension comes first.
struct CopyLayout {
  struct Dimension {
    int64_t size;
    int64_t to_stride;
    int64_t from_stride;
  };
  void* to;
  void* from;
  int64_t elements;
  int64_t element_bytes;
  /// None has the size 1.
  std::array<Dimension, 40> dimensions;
};
static_assert(sizeof(CopyLayout) == 992);

/// PTX, which the driver compiles for any GPU, since the runtime has no NVRTC. A thread takes an element at a time, and
/// divides its number by each size until nothing is left.
constexpr const char* kCopySource = R"(.version 7.0
.target sm_70
.address_size 64
.visible .entry fusile_strided_copy(.param .align 8 .b8 layout[992]) {
  .reg .pred %stop;
  .reg .b16 %byte;
  .reg .u32 %block, %blocks, %thread, %threads;
  .reg .u64 %element, %elements, %step, %rest, %outer, %index, %dimension, %size, %stride, %to, %from, %left;
  mov.u32 %block, %ctaid.x;
  mov.u32 %blocks, %nctaid.x;
  mov.u32 %thread, %tid.x;
  mov.u32 %threads, %ntid.x;
  cvt.u64.u32 %element, %thread;
  mad.wide.u32 %element, %block, %threads, %element;
  mul.wide.u32 %step, %blocks, %threads;
  ld.param.u64 %elements, [layout + 16];
next_element:
  setp.ge.u64 %stop, %element, %elements;
  @%stop ret;
  ld.param.u64 %to, [layout];
  ld.param.u64 %from, [layout + 8];
  ld.param.u64 %left, [layout + 24];
  mov.u64 %dimension, layout;
  mov.u64 %rest, %element;
next_dimension:
  setp.eq.u64 %stop, %rest, 0;
  @%stop bra next_byte;
  ld.param.u64 %size, [%dimension + 32];
  div.u64 %outer, %rest, %size;
  mul.lo.u64 %index, %outer, %size;
  sub.u64 %index, %rest, %index;
  ld.param.u64 %stride, [%dimension + 40];
  mad.lo.u64 %to, %index, %stride, %to;
  ld.param.u64 %stride, [%dimension + 48];
  mad.lo.u64 %from, %index, %stride, %from;
  mov.u64 %rest, %outer;
  add.u64 %dimension, %dimension, 24;
  bra next_dimension;
next_byte:
  ld.u8 %byte, [%from];
  st.u8 [%to], %byte;
  add.u64 %from, %from, 1;
  add.u64 %to, %to, 1;
  sub.u64 %left, %left, 1;
  setp.eq.u64 %stop, %left, 0;
  @!%stop bra next_byte;
  add.u64 %element, %element, %step;
  bra next_element;
}
)";

}  // namespace

StridedCopy::StridedCopy(const Loader& loader) : module_(loader(kCopySource, {{"fusile_strided_copy"}})) {}

void StridedCopy::queue(Side to, Side from, std::span<const int64_t> sizes, int64_t element_bytes, void* stream) const {
  constexpr int64_t kThreads = 256;
  constexpr int64_t kMostBlocks = 1 << 16;
  CopyLayout layout{to.data, from.data, 1, element_bytes, {}};
  for (size_t dim = sizes.size(), next = 0; dim-- > 0;) {
    if (sizes[dim] == 1) continue;
    layout.dimensions.at(next++) = {sizes[dim], to.strides[dim] * element_bytes, from.strides[dim] * element_bytes};
    layout.elements *= sizes[dim];
  }
  void* argument = &layout;
  module_(0, std::min(divide_up(layout.elements, kThreads), kMostBlocks), kThreads, &argument, stream, false);
}

}  // namespace fusile::gpu
