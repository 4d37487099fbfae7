// The part of Dialect that spells the tensor cores' instructions, and the copies that feed them.
#include "backend/gpu/nvidia/intrinsics.h"
#include "support/text.h"

namespace fusile::gpu {
namespace {

constexpr int kStepsOfInstruction = 16;
constexpr int kElementBytes = 2;

/// Before Ampere, the copy is over when it has started.
constexpr const char* kCopies = R"(#ifdef __CUDA_ARCH__
template <bool kIsReread> __device__ inline void start_copy(void* to, const void* from, bool exists) {
#if __CUDA_ARCH__ >= 800
  const unsigned place = __cvta_generic_to_shared(to), bytes = exists ? 16 : 0;
  if (kIsReread) asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" :: "r"(place), "l"(from), "r"(bytes) : "memory");
  else asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(place), "l"(from), "r"(bytes) : "memory");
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
constexpr const char* kGroupFences =
    R"(template <bool kAdds, bool kTransposesLeft, bool kTransposesRight> struct Wgmma {};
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
template <int kPending> __device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(kPending) : "memory");
}
#endif
)";

constexpr const char* kMmaTf32 = R"(#ifdef __CUDA_ARCH__
__device__ inline unsigned tf32(float x) {
  unsigned bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
}
__device__ inline void mma_f32(float& c0, float& c1, float& c2, float& c3,
    float a0, float a1, float a2, float a3, float b0, float b1) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)
      : "r"(tf32(a0)), "r"(tf32(a1)), "r"(tf32(a2)), "r"(tf32(a3)), "r"(tf32(b0)), "r"(tf32(b1)));
}
#endif
)";

std::string mma_helper(DType dtype) {
  if (dtype == DType::Float32) return kMmaTf32;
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
  operands += text(", ", next(2), ", 1, 1, ");
  operands += next(has_shared_left ? 2 : 1);
  return text("#ifdef __CUDA_ARCH__\ntemplate <bool kAdds, bool kLeft, bool kRight> __device__ inline void wgmma_",
              dtype, "(float (&d)[", columns / 2, "],\n    ",
              has_shared_left ? "unsigned long long" : "const unsigned*",
              " a, unsigned long long b, Wgmma<kAdds, kLeft, kRight>) {\n",
              "  asm volatile(\"wgmma.mma_async.sync.aligned.m64n", columns, "k16.f32.", dtype, '.', dtype, ' ',
              operands, ";\"\n      : ", join(sums),
              "\n      : ", has_shared_left ? R"("l"(a))" : R"("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))",
              R"(, "l"(b), "n"((int)kAdds), )", has_shared_left ? R"("n"((int)kLeft), )" : "",
              R"("n"((int)kRight) : "memory");
}
#endif
)");
}

/// It counts in 16 bytes: to where the step starts, from panel to panel, and from 8 rows to the next 8.
std::string descriptor(const std::string& address, const ins::GroupMma::Factor& factor, int step) {
  const auto [buffer, panel, panel_pitch, rows_are_steps] = factor;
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
    const std::string left =
        how.left ? descriptor(operands.left, *how.left, step) : text(operands.left, " + ", step / 4);
    lines.push_back(text("wgmma_", dtype, '(', operands.sums, ", ", left, ", ",
                         descriptor(operands.right, how.right, step), ", Wgmma<", int{operands.adds || step > 0}, ", ",
                         int{how.left && how.left->rows_are_steps}, ", ", int{how.right.rows_are_steps}, ">{});"));
  }
  lines.emplace_back("wgmma_commit();");
  return lines;
}

std::string Dialect::await_mma(const std::string& sums, int pending) {
  need(kGroupFences);
  return text("wgmma_wait<", pending, ">(); pin(", sums, ");");
}

std::string Dialect::start_copy(const std::string& to, const std::string& from, const std::string& mask,
                                bool is_reread) {
  pack_type("unsigned", 4);
  need(kCopies);
  return text("start_copy<", int{is_reread}, ">(", to, ", ", from, ", ", mask, ");");
}

std::string Dialect::await_copies(int pending) {
  pack_type("unsigned", 4);
  need(kCopies);
  return text("await_copies<", pending, ">();");
}

}  // namespace fusile::gpu
