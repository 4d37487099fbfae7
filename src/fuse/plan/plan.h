#pragma once

#include <string>
#include <variant>
#include <vector>

#include "bufferize/place.h"
#include "fuse/policy.h"
#include "kernel/target.h"

namespace fusile {

/// Why two neighbouring kernels were left apart.
struct RefusedFusion {
  std::string text;
  std::vector<int> origins;  ///< the front end's numbers for the last operator of each

  auto operator<=>(const RefusedFusion&) const = default;
};

/// A graph as steps over memory, in an order that is safe to run. It says nothing of when memory is freed or reused.
struct Plan {
  /// What kernels are compiled from. Steps with equal groups share an entry.
  struct Source {
    Group group;
    Body body;
    std::optional<Pattern> pattern = {};
  };
  struct KernelStep {
    int source;                    ///< its position in `sources`, or in `bundles`
    std::vector<Place> buffers;    ///< one for each buffer of the body
    std::vector<Expr> sizes;       ///< the graph's size behind each of the group's
    std::vector<std::string> ops;  ///< the user's operators that it computes
    bool is_bundle = false;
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
  std::vector<Source> sources;
  std::vector<Bundle> bundles;
  std::vector<Step> steps;
  std::vector<Place> outputs;  ///< by position
  std::vector<GraphSignature::RuntimeAssert> asserts;
  std::vector<Probe> probes;
  std::vector<RefusedFusion> refusals;
  /// Those on schedules apply when kernels are compiled.
  Decisions decisions;

  /// The step's bundle, or its one body as a bundle of one.
  Bundle bundle_of(const KernelStep& step) const {
    return step.is_bundle ? bundles[step.source] : Bundle{{{sources[step.source].body}}};
  }
  /// For each of the step's buffers.
  std::vector<bool> written_by(const KernelStep& step) const;
  /// The step's number among the distinct kernels: the sources, then the bundles.
  int kernel_of(const KernelStep& step) const {
    return step.source + (step.is_bundle ? static_cast<int>(sources.size()) : 0);
  }
};

/// Gives the plan one storage for each block of memory that it touches. So far its places name `storages`, of which
/// each lies in the memory of the one that `memories` gives.
void collect_storages(Plan& plan, std::vector<Storage> storages, std::span<const StorageId> memories);

/// Lays the graph out, fuses it, and orders the steps.
Plan make_judged_plan(Graph graph, const Targets& targets, FusionPolicy& policy);
/// The same, by the cost model alone.
Plan make_plan(Graph graph, const Targets& targets);

}  // namespace fusile
