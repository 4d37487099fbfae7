#pragma once

#include <string>
#include <variant>
#include <vector>

#include "fuse/merge.h"

namespace fusile {

/// A graph as steps over memory, in an order that is safe to run. It says nothing of when memory is freed or reused.
struct Plan {
  struct KernelStep {
    int kernel;                     ///< its position in `kernels`
    std::vector<Place> buffers;     ///< those of each member
    std::vector<Expr> sizes;        ///< likewise: the graph's size behind each of the body's
    std::vector<std::string> ops;   ///< the user's operators that it computes
    std::vector<int> origins = {};  ///< the front end's numbers for those operators
  };
  struct CallStep {
    op::Call call;
    std::vector<Place> operands;
    /// The results that are used, each the whole of a storage of Kind::Result.
    struct Result {
      int position;
      Place place;
      bool may_alias;
    };
    std::vector<Result> results;
    int origin = -1;
  };
  using Step = std::variant<KernelStep, CallStep>;

  /// Where one of the signature's probes lies once a step has run.
  struct Probe {
    size_t step;
    int number;
    Place place;
  };

  std::vector<Storage> storages;  ///< only those that a step or an output touches
  std::vector<Bundle> kernels;    ///< equal steps share one
  std::vector<Step> steps;
  std::vector<Place> outputs;  ///< by position
  std::vector<RuntimeAssert> asserts;
  std::vector<Probe> probes;
  std::vector<RefusedFusion> refusals;
  /// Those on schedules apply when kernels are compiled.
  Decisions decisions;

  /// What it was planned from, after all passes over graphs.
  std::shared_ptr<const Graph> graph;
  std::optional<HoistedGraph> hoisted;

  /// For each of the step's buffers.
  std::vector<bool> written_by(const KernelStep& step) const;
};

/// Gives the plan one storage for each block of memory that it touches. So far its places name `storages`, of which
/// each lies in the memory of the one that `memories` gives.
void collect_storages(Plan& plan, std::vector<Storage> storages, std::span<const StorageId> memories);

/// Makes a step of each launch, and a bundle of each that has several members.
Plan write_plan(const Graph& graph, const BufferAssignment& assignment, const std::vector<bool>& roots,
                const Fusion& fusion, std::span<const std::vector<int>> launches);

}  // namespace fusile
