#pragma once

#include "backend/gpu/gpu_info.h"
#include "backend/gpu/schedules/tiles/shared_factor.h"
#include "kernel/patterns/gemm.h"

namespace fusile::gpu {

constexpr int kTileRows = 16;
constexpr int kWarpsOfGroup = 4;

/// Users' tuning files hold these numbers. `Mma` rounds float32 factors to TF32.
enum class Atom : uint8_t { Fma, Mma, GroupMma };

/// The best that the device has.
Atom best_atom(const GpuInfo& gpu);

/// What the factors are multiplied as: a 16-bit float on the tensor cores, or else float32.
DType element_of(const Gemm& gemm, Atom atom);
/// The term that gives a factor so.
TermId factor_of(const Gemm& gemm, int side, Atom atom);

/// A thread's part of a matrix, as [row][unit]. Of each tile it has two rows, 8 apart. If the last is left out,
/// it counts as zero. The first tiles of all the warps come before their second ones.
using Runs = std::vector<std::vector<Reg>>;

/// Float32 runs that start as zeros.
class RunVariables {
 public:
  RunVariables(CodeBuilder& code, size_t rows, size_t units);

  const std::vector<Reg>& of_row(size_t row) const { return variables_[row]; }
  Runs read() const;
  void write(const Runs& values) const;

 private:
  CodeBuilder& code_;
  Runs variables_;
};

/// A warp's product of some rows in its registers with a factor in shared memory.
class WarpProduct {
 public:
  WarpProduct(CodeBuilder& code, Atom atom, const Expr& thread, SharedFactor right, bool rows_are_steps);

  const SharedFactor& right() const { return right_; }

  /// A run of the left factor, for a right one whose rows are not steps. `at` gives the points at steps of the unit.
  Reg left_run(TermId value, const std::function<Emitter(const Expr& steps)>& at) const;
  /// A run of sums as consecutive columns. A whole warp takes part.
  Reg consecutive(Reg sums) const;
  /// The same for four pairs of any kind, where the right factor keeps its order.
  Reg out_of_pairs(Reg run) const;

  /// Starts to add the product to the sums, if there are any. What it returns waits for the result.
  std::function<Runs()> start(const Runs& left, const Expr& slot, Runs sums = {}) const;
  /// A left factor in shared memory. Its steps are in order, so those of the right one must be.
  struct Left {
    const SharedFactor& factor;
    bool rows_are_steps;
    Expr slot;
  };
  /// The same, with so many of the thread's rows there.
  std::function<Runs()> start(const Left& left, size_t rows, const Expr& slot, const Runs& sums = {}) const;
  /// With `GroupMma`: starts the same, and waits only for the product before it. The sums go to this again, or to
  /// `finished`.
  Runs keep_going(const Left& left, const Expr& slot, const Runs& sums) const;
  Runs finished(const Runs& sums) const;
  /// Which of the block's rows that one of the thread's is.
  Expr row_in_block(size_t row) const;

 private:
  Runs load_left(const Left& left, size_t rows) const;
  Reg load_matrices(const SharedFactor& factor, bool rows_are_steps, const Expr& slot, const Expr& first,
                    int unit) const;
  Reg load_right(const Expr& slot, int first, int unit) const;
  std::vector<Reg> tiles_of(const Left& left, size_t rows) const;
  std::vector<Reg> start_group(const std::vector<Reg>& left, const Left* shared, const Expr& slot,
                               const Runs& sums) const;
  Runs await(const std::vector<Reg>& tiles, size_t rows, int pending = 0) const;
  Reg of_tile(const Runs& runs, size_t tile, int lanes) const;
  void add_by_mma(Runs& sums, const Runs& left, const Expr& slot, int unit_of_columns) const;
  Runs add_by_fma(const Runs& sums, const Runs& left, const Expr& slot) const;
  Reg of_both_rows(const Runs& runs, size_t tile, int unit, int first, int lanes) const;
  std::vector<Reg> load_square(const Expr& slot, const Expr& step, const Expr& column) const;
  int column_units() const;

  CodeBuilder& code_;
  Atom atom_;
  Expr thread_;
  Expr quarter_;
  SharedFactor right_;
  bool rows_are_steps_;
};

}  // namespace fusile::gpu
