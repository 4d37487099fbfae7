// The part of Dialect that spells the copies of Hopper's tensor memory accelerator.
#include "backend/gpu/nvidia/intrinsics.h"
#include "support/text.h"

namespace fusile::gpu {
namespace {

/// A map is written in shared memory, and published to global memory, where copies read it. Its address there is
/// rounded up to the 128 bytes that this needs.
constexpr const char* kTensorMaps = R"(#ifdef __CUDA_ARCH__
__device__ inline unsigned long long map_at(const void* place) { return (unsigned long long)place + 127 & ~127ull; }
template <int kDim>
__device__ inline void describe_dims(unsigned) {}
template <int kDim, class... Others>
__device__ inline void describe_dims(unsigned map, int box, int size, long long stride, Others... others) {
  asm volatile("tensormap.replace.tile.box_dim.shared::cta.b1024.b32 [%0], %1, %2;\n"
               "tensormap.replace.tile.global_dim.shared::cta.b1024.b32 [%0], %1, %3;\n"
               "tensormap.replace.tile.element_stride.shared::cta.b1024.b32 [%0], %1, 1;"
               :: "r"(map), "n"(kDim), "r"(box), "r"(size) : "memory");
  if constexpr (kDim > 0)
    asm volatile("tensormap.replace.tile.global_stride.shared::cta.b1024.b64 [%0], %1, %2;"
                 :: "r"(map), "n"(kDim - 1), "l"(2 * stride) : "memory");
  describe_dims<kDim + 1>(map, others...);
}
template <class... Dims>
__device__ inline void make_tensor_map(void* place, int* draft, const void* tensor, Dims... dims) {
  const unsigned map = __cvta_generic_to_shared(draft);
  draft[threadIdx.x % 32] = 0;
  __syncwarp();
  if (threadIdx.x % 32 == 0) {
    asm volatile("tensormap.replace.tile.global_address.shared::cta.b1024.b64 [%0], %1;\n"
                 "tensormap.replace.tile.rank.shared::cta.b1024.b32 [%0], %2;\n"
                 "tensormap.replace.tile.elemtype.shared::cta.b1024.b32 [%0], 1;\n"
                 "tensormap.replace.tile.interleave_layout.shared::cta.b1024.b32 [%0], 0;\n"
                 "tensormap.replace.tile.swizzle_mode.shared::cta.b1024.b32 [%0], 3;\n"
                 "tensormap.replace.tile.fill_mode.shared::cta.b1024.b32 [%0], 0;"
                 :: "r"(map), "l"(tensor), "r"((int)sizeof...(dims) / 3 - 1) : "memory");
    describe_dims<0>(map, dims...);
  }
  __syncwarp();
  asm volatile("tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [%0], [%1], 128;\n"
               "fence.proxy.tensormap::generic.acquire.gpu [%0], 128;\n"
               "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;"
               :: "l"(map_at(place)), "r"(map) : "memory");
  __syncwarp();
}
__device__ inline void expect_boxes(long long* counter, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.proxy.async.shared::cta;"
               :: "r"((unsigned)__cvta_generic_to_shared(counter)), "r"(count) : "memory");
}
__device__ inline void await_boxes(long long* counter, int parity) {
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
               :: "r"((unsigned)__cvta_generic_to_shared(counter)), "r"(parity) : "memory");
}
#endif
)";

std::string box_copy_helper(size_t rank) {
  std::vector<std::string> parameters;
  std::vector<std::string> numbers;
  std::vector<std::string> operands;
  for (size_t dim = 0; dim < rank; ++dim) {
    parameters.push_back(text("int x", dim));
    numbers.push_back(text('%', 4 + dim));
    operands.push_back(text("\"r\"(x", dim, ')'));
  }
  return text("#ifdef __CUDA_ARCH__\n",
              "__device__ inline void start_box_copy(void* to, const void* map, long long* counter, int bytes, ",
              join(parameters), R"() {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%2], %3;\n"
      "cp.async.bulk.tensor.)",
              rank, "d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {", join(numbers), R"(}], [%2];"
      :: "r"((unsigned)__cvta_generic_to_shared(to)), "l"(map_at(map)), "r"((unsigned)__cvta_generic_to_shared(counter)),
         "r"(bytes), )",
              join(operands), " : \"memory\");\n}\n#endif\n");
}

}  // namespace

std::string Dialect::on_tensor_maps(std::string_view function, std::span<const std::string> arguments) {
  need(kTensorMaps);
  return text(function, '(', join(arguments), ");");
}

std::string Dialect::start_box_copy(std::span<const std::string> arguments, std::span<const std::string> corner) {
  need(kTensorMaps);
  need(box_copy_helper(corner.size()));
  return text("start_box_copy(", join(arguments), ", ", join(corner), ");");
}

}  // namespace fusile::gpu
