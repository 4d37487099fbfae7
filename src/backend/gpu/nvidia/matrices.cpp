// The part of Dialect that spells the tensor cores' instructions, and the copies that feed them.
#include "backend/gpu/nvidia/intrinsics.h"
#include "support/text.h"

namespace fusile::gpu {
namespace {

constexpr int kStepsOfInstruction = 16;
constexpr int kElementBytes = 2;

/// Before Ampere, the copy is over when it has started.
constexpr const char* kCopies = R"(#ifdef __CUDA_ARCH__
__device__ inline void start_copy(void* to, const void* from, bool exists) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
      :: "r"((unsigned)__cvta_generic_to_shared(to)), "l"(from), "r"(exists ? 16 : 0) : "memory");
#else
  *(Pack<unsigned, 4>*)to = exists ? *(const Pack<unsigned, 4>*)from : Pack<unsigned, 4>{};
#endif
}
template <int kPending> __device__ inline void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group; cp.async.wait_group %0;" :: "n"(kPending) : "memory");
#endif
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}
#endif
)";

/// The empty statements keep the compiler from moving arithmetic on these registers across a fence or a wait.
constexpr const char* kGroupFences = R"(template <bool kAdds, bool kTransposes> struct Wgmma {};
#ifdef __CUDA_ARCH__
template <int N> __device__ inline void pin(float (&x)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(x[i]) :: "memory");
}
template <int N> __device__ inline void pin(unsigned (&x)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(x[i]) :: "memory");
}
__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }
#endif
)";

std::string mma_helper(DType dtype) {
  return text("#ifdef __CUDA_ARCH__\n__device__ inline void mma_", dtype,
              "(float& c0, float& c1, float& c2, float& c3,\n"
              "    unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) {\n"
              "  asm volatile(\"mma.sync.aligned.m16n8k16.row.col.f32.",
              dtype, '.', dtype,
              R"(.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}
#endif
)");
}

std::string load_matrices_helper(std::string_view name, bool transposes) {
  return text("#ifdef __CUDA_ARCH__\n__device__ inline void ", name,
              "(unsigned (&w)[4], const void* row) {\n  asm volatile(\"ldmatrix.sync.aligned.m8n8.x4",
              transposes ? ".trans" : "", R"(.shared.b16 {%0, %1, %2, %3}, [%4];"
      : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "r"((unsigned)__cvta_generic_to_shared(row)) : "memory");
}
#endif
)");
}

std::string wgmma_helper(DType dtype, int columns, bool has_shared_left) {
  std::vector<std::string> sums;
  for (int i = 0; i < columns / 2; ++i) sums.push_back(text("\"+f\"(d[", i, "])"));
  int used = 0;
  const auto next = [&](int count) {
    std::vector<std::string> numbers;
    while (std::ssize(numbers) < count) numbers.push_back(text('%', used++));
    return join(numbers);
  };
  std::string operands = text('{', next(columns / 2), "}, ");
  operands += has_shared_left ? next(1) : text('{', next(4), '}');
  operands += text(", ", next(2), has_shared_left ? ", 1, 1, 0, " : ", 1, 1, ");
  operands += next(1);
  return text("#ifdef __CUDA_ARCH__\ntemplate <bool kAdds, bool kTransposes> __device__ inline void wgmma_", dtype,
              "(float (&d)[", columns / 2, "],\n    ", has_shared_left ? "unsigned long long" : "const unsigned*",
              " a, unsigned long long b, Wgmma<kAdds, kTransposes>) {\n",
              "  asm volatile(\"wgmma.mma_async.sync.aligned.m64n", columns, "k16.f32.", dtype, '.', dtype, ' ',
              operands, ";\"\n      : ", join(sums),
              "\n      : ", has_shared_left ? R"("l"(a))" : R"("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))",
              R"(, "l"(b), "n"((int)kAdds), "n"((int)kTransposes) : "memory");
}
#endif
)");
}

/// It counts in 16 bytes: to where the step starts, from panel to panel, and from 8 rows to the next 8.
std::string descriptor(const std::string& address, int panel, int panel_pitch, bool rows_are_steps, int step) {
  const auto count = [](int elements) -> uint64_t { return elements * kElementBytes / 16; };
  const int offset = rows_are_steps ? step * panel : step / panel * panel_pitch + step % panel;
  const uint64_t swizzle = panel * kElementBytes == 128 ? 1 : 2;
  return text(count(8 * panel) << 32 | swizzle << 62, "ull | ((unsigned)__cvta_generic_to_shared(", address,
              ") % 0x40000 / 16 + ", count(panel_pitch) << 16 | count(offset), "u)");
}

}  // namespace

std::string Dialect::mma(DType dtype, std::span<const std::string> arguments) {
  need(mma_helper(dtype));
  return text("mma_", dtype, '(', join(arguments), ");");
}

std::string Dialect::load_matrices(const std::string& words, const std::string& address, bool transposes) {
  const std::string name = transposes ? "load_matrices_transposed" : "load_matrices";
  need(load_matrices_helper(name, transposes));
  return text(name, '(', words, ", ", address, ");");
}

std::vector<std::string> Dialect::group_mma(const ins::GroupMma& how, DType dtype, const GroupOperands& operands) {
  need(kGroupFences);
  need(wgmma_helper(dtype, operands.columns, how.left.has_value()));
  std::vector<std::string> lines;
  if (operands.adds) lines.push_back(text("pin(", operands.sums, ");"));
  if (!how.left) lines.push_back(text("pin(", operands.left, ");"));
  lines.emplace_back("wgmma_fence();");
  for (int step = 0; step < how.steps; step += kStepsOfInstruction) {
    const std::string left = how.left ? descriptor(operands.left, how.panel, how.left->panel_pitch, false, step)
                                      : text(operands.left, " + ", step / 4);
    lines.push_back(text("wgmma_", dtype, '(', operands.sums, ", ", left, ", ",
                         descriptor(operands.right, how.panel, how.right.panel_pitch, how.rows_are_steps, step),
                         ", Wgmma<", int{operands.adds || step > 0}, ", ", int{how.rows_are_steps}, ">{});"));
  }
  lines.emplace_back("wgmma_commit();");
  return lines;
}

std::string Dialect::await_mma(const std::string& sums) {
  need(kGroupFences);
  return text("wgmma_wait(); pin(", sums, ");");
}

std::string Dialect::start_copy(const std::string& to, const std::string& from, const std::string& mask) {
  pack_type("unsigned", 4);
  need(kCopies);
  return text("start_copy(", to, ", ", from, ", ", mask, ");");
}

std::string Dialect::await_copies(int pending) {
  pack_type("unsigned", 4);
  need(kCopies);
  return text("await_copies<", pending, ">();");
}

}  // namespace fusile::gpu
