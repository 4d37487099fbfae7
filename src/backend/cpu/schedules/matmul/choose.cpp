#include <algorithm>

#include "backend/cpu/schedules/choose.h"
#include "backend/cpu/schedules/matmul/matmul.h"

namespace fusile::cpu {
namespace {

/// A tile's rows, this deep at most, stay in the first-level cache.
constexpr int64_t kMaxDepth = 384;
constexpr int64_t kMaxSharedColumns = 128;
constexpr int64_t kSharedRows = 48;
/// A task that packs for itself takes as many rows as it can, to pack seldom.
constexpr int64_t kMaxOwnRows = 288;
constexpr int64_t kMaxOwnColumns = 64;
/// The products that are worth a thread.
constexpr int64_t kGrain = 1 << 17;

/// A kernel outlives its example. One for a middling size does well at all sizes, and one for a small size does not.
int64_t typical_count(const Body& body, std::span<const int> axes) {
  constexpr int64_t kMiddling = 128;
  const Expr count = element_count(extents(body, axes));
  return std::max<int64_t>({count.hint(), std::min(count.range().max, kMiddling), 1});
}

}  // namespace

bool is_matmul(const Bundle& kernel) {
  const std::optional<Gemm> gemm = find_gemm(kernel.body());
  return gemm && gemm->reuses_both();
}

Offer choose_matmul(const Bundle& kernel, const CpuInfo& cpu) {
  const Body& body = kernel.body();
  const Gemm gemm = find_gemm(body).value();
  const auto& [first, second] = gemm.operands;
  // Packing one that runs along the depth takes a transpose.
  if (first.runs_along_depth != second.runs_along_depth)
    return encode(matmul_packing(body, cpu, first.runs_along_depth ? 1 : 0));
  const int smaller = typical_count(body, first.axes) < typical_count(body, second.axes) ? 0 : 1;
  return encode(matmul_packing(body, cpu, first.runs_along_depth ? smaller : gemm.inner_operand(body)));
}

Matmul matmul_packing(const Body& body, const CpuInfo& cpu, int packed) {
  const Gemm gemm = find_gemm(body).value();
  const int lanes = cpu.lanes();
  const Gemm::Operand& of_rows = gemm.operands[1 - packed];
  const Gemm::Operand& of_columns = gemm.operands[packed];
  const int64_t rows = typical_count(body, of_rows.axes);
  const int64_t columns = typical_count(body, of_columns.axes);

  // Three quarters of the registers hold sums, and the rest the operands.
  const int64_t sums = cpu.vector_registers() * 3 / 4;
  Matmul how{
      .packed = packed, .lanes = lanes, .vectors = even_part(divide_up(columns, lanes), sums / 6), .grain = kGrain};
  how.height = std::min({sums / how.vectors, int64_t{12}, rows});
  const int64_t cached_depth = keep_bytes(*body.target) / (kMaxSharedColumns * byte_size(DType::Float32));
  how.depth = even_part(typical_count(body, gemm.depth), std::min(kMaxDepth, cached_depth));

  const int64_t own_tasks = typical_count(body, gemm.outer) * divide_up(columns, kMaxOwnColumns);
  const bool packs_once = rows <= kSharedRows || (rows <= kMaxOwnRows && own_tasks >= 8);
  // More would go out to memory between being packed and being used.
  how.shared = !packs_once && of_columns.load.bytes <= cached_bytes(*body.target) ? 1 : 0;
  how.rows = how.shared != 0 ? kSharedRows : even_part(rows, kMaxOwnRows);
  how.columns = even_part(columns, how.shared != 0 ? kMaxSharedColumns : kMaxOwnColumns);
  how.prefetch = is_large_load(body, (how.shared != 0 ? of_rows : of_columns).load) ? 1 : 0;
  return how;
}

}  // namespace fusile::cpu
