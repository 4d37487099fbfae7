#include <algorithm>

#include "backend/cpu/schedules/choose.h"
#include "backend/cpu/schedules/matmul/matmul.h"

namespace fusile::cpu {
namespace {

constexpr std::array<std::pair<const char*, int64_t Matmul::*>, 10> kKnobs{{{"packed", &Matmul::packed},
                                                                            {"lanes", &Matmul::lanes},
                                                                            {"vectors", &Matmul::vectors},
                                                                            {"height", &Matmul::height},
                                                                            {"rows", &Matmul::rows},
                                                                            {"columns", &Matmul::columns},
                                                                            {"depth", &Matmul::depth},
                                                                            {"shared", &Matmul::shared},
                                                                            {"prefetch", &Matmul::prefetch},
                                                                            {"grain", &Matmul::grain}}};

/// A packed block, this deep at most, stays in the second-level cache, and a tile's rows in the first.
constexpr int64_t kMaxDepth = 384;
constexpr int64_t kMaxSharedColumns = 128;
constexpr int64_t kSharedRows = 48;
/// A task that packs for itself takes as many rows as it can, to pack seldom.
constexpr int64_t kMaxOwnRows = 288;
constexpr int64_t kMaxOwnColumns = 64;
/// More than this would go out to memory between being packed and being used.
constexpr double kMaxSharedBytes = 12 << 20;
/// The products that are worth a thread.
constexpr int64_t kGrain = 1 << 17;

/// The size of the fewest equal parts of at most `most`.
int64_t even_part(int64_t count, int64_t most) { return divide_up(count, divide_up(count, most)); }

/// A kernel outlives its example. One for a middling size does well at all sizes, and one for a small size does not.
int64_t typical_count(const Body& body, std::span<const int> axes) {
  constexpr int64_t kMiddling = 128;
  const Expr count = element_count(extents(body, axes));
  return std::max<int64_t>({count.hint(), std::min(count.range().max, kMiddling), 1});
}

}  // namespace

Matmul Matmul::from(const Schedule& schedule) {
  Matmul how{};
  for (const auto& [name, field] : kKnobs) how.*field = schedule.knobs.at(name);
  return how;
}

Schedule Matmul::schedule() const {
  Schedule result{std::string(kKind)};
  for (const auto& [name, field] : kKnobs) result.knobs[name] = this->*field;
  return result;
}

Matmul choose_matmul(const Body& body, const Gemm& gemm, int lanes) {
  const auto& [first, second] = gemm.operands;
  if (first.runs_along_depth != second.runs_along_depth)
    return choose_matmul(body, gemm, lanes, first.runs_along_depth ? 1 : 0);
  // Packing one that runs along the depth takes a transpose.
  const int smaller = typical_count(body, first.axes) < typical_count(body, second.axes) ? 0 : 1;
  return choose_matmul(body, gemm, lanes, first.runs_along_depth ? smaller : gemm.inner_operand(body));
}

Matmul choose_matmul(const Body& body, const Gemm& gemm, int lanes, int packed) {
  const Gemm::Operand& of_rows = gemm.operands[1 - packed];
  const Gemm::Operand& of_columns = gemm.operands[packed];
  const int64_t rows = typical_count(body, of_rows.axes);
  const int64_t columns = typical_count(body, of_columns.axes);

  // Three quarters of the registers hold sums, and the rest the operands.
  const int64_t sums = lanes == 8 ? 12 : 24;
  Matmul how{
      .packed = packed, .lanes = lanes, .vectors = even_part(divide_up(columns, lanes), sums / 6), .grain = kGrain};
  how.height = std::min({sums / how.vectors, int64_t{12}, rows});
  how.depth = even_part(typical_count(body, gemm.depth), kMaxDepth);

  const int64_t own_tasks = typical_count(body, gemm.outer) * divide_up(columns, kMaxOwnColumns);
  const bool packs_once = rows <= kSharedRows || (rows <= kMaxOwnRows && own_tasks >= 8);
  how.shared = !packs_once && of_columns.load.bytes <= kMaxSharedBytes ? 1 : 0;
  how.rows = how.shared != 0 ? kSharedRows : even_part(rows, kMaxOwnRows);
  how.columns = even_part(columns, how.shared != 0 ? kMaxSharedColumns : kMaxOwnColumns);
  how.prefetch = is_large_load((how.shared != 0 ? of_rows : of_columns).load) ? 1 : 0;
  return how;
}

std::vector<Schedule> alternative_matmuls() {
  std::vector<Schedule> schedules;
  for (int64_t i = 0; i < 12; ++i) {
    schedules.push_back(Matmul{.packed = i % 2,
                               .lanes = 4 << i % 3,
                               .vectors = 1 + i / 5,
                               .height = 1 + i % 5,
                               .rows = 1 + 3 * i,
                               .columns = 1 + 2 * i,
                               .depth = 1 + 16 * (i % 3),
                               .shared = i / 2 % 2,
                               .prefetch = i / 4 % 2,
                               .grain = 1}
                            .schedule());
  }
  return schedules;
}

}  // namespace fusile::cpu
