#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "index/expr.h"
#include "support/dtype.h"

namespace fusile {

/// A target's description of itself. Code that is shared between targets asks this, and never which device it is for.
struct TargetInfo {
  /// Equal for devices whose timings carry over to each other.
  std::string hardware;

  int cores = 1;                   ///< or a GPU's multiprocessors
  int64_t register_bytes = 0;      ///< for the vectors of one thread
  int line_bytes = 64;             ///< what memory is fetched in
  int64_t core_cache_bytes = 0;    ///< the largest cache that a core has to itself
  int64_t shared_cache_bytes = 0;  ///< the last level

  struct MatrixInstruction {
    std::string_view name;
    DType operands;  ///< of the Dot, so Int32 where bytes are summed
    double multiply_adds_per_second;
    bool has_schedule = false;  ///< the back end generates a blocked product with it
    /// That reads a factor in panels of up to so many columns, each with so many steps of the depth side by side.
    int64_t panel_columns = 0;
    int64_t word_elements = 1;
  };
  std::vector<MatrixInstruction> matrix_instructions = {};
  /// Those that only a Dot which allows TF32 may use.
  std::vector<MatrixInstruction> tf32_instructions = {};
  /// If not 0, a large matrix product of 16-bit floats that is so deep has a schedule with the library's rate.
  int64_t min_persistent_depth = 0;
  /// Attention on these dtypes is faster in one kernel than with a library's products.
  std::set<DType> attention_dtypes = {};
  /// A wider head is a layer of a perceptron, whose weights a blocked product reads better.
  int64_t max_head_size = 0;
  /// On these, its backward also computes the scores again sooner than it would load them.
  std::set<DType> rescored_dtypes = {};
  int64_t vector_elements = 1;
  /// A plain reduction makes this many multiply-adds in less time than the host takes to call a library.
  int64_t max_plain_multiply_adds = 0;
  /// By dtype: with more rows than this, a blocked product beats a GEMV on a weight that lies in memory.
  std::map<DType, int64_t> max_gemv_rows = {};

  /// If not 0, the totals of the columns of a longer row would be kept in memory, and updated for each row.
  int64_t max_totalled_row_bytes = 0;

  // The rates of the cost model.
  double launch_seconds = 0;
  double bytes_per_second = 0;
  double additions_per_second = 0;
  /// How many more times a byte costs where each lane touches a cache line of its own.
  double uncoalesced_penalty = 0;

  int wide_alignment = 1;        ///< the alignment, in bytes, that is worth a variant
  bool narrows_indices = false;  ///< whether 32-bit indices are worth one

  /// A vector is one register, whose lanes are cheap to shuffle. Otherwise each lane has a register of its own.
  bool shuffles_lanes = false;
  /// Smaller elements are loaded a lane at a time under a mask.
  int least_masked_bytes = 4;
  /// Several threads may scatter into one element, so they combine atomically.
  bool scatters_atomically = false;
  bool faults_on_division_by_zero = false;

  /// How the source of a kernel is dumped.
  std::string_view source_suffix = {};
  std::string_view source_comment = {};

  /// With the fastest instruction that takes such operands.
  double multiply_adds_per_second(DType operands) const {
    double best = 0;
    for (const MatrixInstruction& each : matrix_instructions)
      best = std::max(best, each.operands == operands ? each.multiply_adds_per_second : 0);
    return best > 0 ? best : additions_per_second;
  }

  /// The fastest instruction that has a schedule, if any has.
  const MatrixInstruction* gemm_instruction(DType operands) const {
    const MatrixInstruction* best = nullptr;
    for (const MatrixInstruction& each : matrix_instructions) {
      const bool is_faster = best == nullptr || each.multiply_adds_per_second > best->multiply_adds_per_second;
      if (each.operands == operands && each.has_schedule && is_faster) best = &each;
    }
    return best;
  }
  /// Whether a blocked product packs its factors, and does not just copy them. Products then gain by sharing one.
  bool has_panels() const {
    return std::ranges::any_of(matrix_instructions,
                               [](const MatrixInstruction& each) { return each.panel_columns > 0; });
  }
  bool has_gemm_schedule(DType operands) const { return gemm_instruction(operands) != nullptr; }
  /// Whether a library has no faster instruction than the blocked schedule does.
  bool has_fastest_schedule(DType operands) const {
    return has_gemm_schedule(operands) &&
           gemm_instruction(operands)->multiply_adds_per_second >= multiply_adds_per_second(operands);
  }
};

}  // namespace fusile
