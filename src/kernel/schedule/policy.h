#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "kernel/schedule/decisions.h"

namespace fusile {

/// Has the last word wherever fusion has a legal choice between doing work together and doing it apart.
class FusionPolicy {
 public:
  enum class Kind : uint8_t {
    Merge,  ///< "fuse" two kernels, or "split" them
    Value,  ///< "recompute" a value wherever it is used, or "store" it
    Dot,    ///< have a matrix product "generated", or leave it to "aten"
  };
  static const char* label(Kind kind, bool together);

  /// Says which choice this is, whatever its place in the graph.
  struct Identity {
    std::string id;
    std::string subject;
  };
  struct Choice {
    Kind kind;
    std::string subject;
    bool is_fused;
    bool overrules;     ///< the model would have answered otherwise
    int order;          ///< how many others were asked before it
    double impact = 0;  ///< the seconds that are expected to hang on it, over all the places that asked
  };
  /// Fixed answers, for the kinds that a cost model judges.
  struct ForcedChoices {
    std::optional<bool> merges = {};
    std::optional<bool> values = {};
  };

  /// It follows the cost model, and keeps no record.
  FusionPolicy() = default;
  /// An answer comes from `insisted`, else from `decisions`, else from the model, which `model` stands in for.
  FusionPolicy(Decisions decisions, ForcedChoices model, ForcedChoices insisted)
      : decisions_(std::move(decisions)), model_(model), insisted_(insisted) {}

  bool keeps_record() const { return decisions_.has_value(); }
  bool should_fuse(Kind kind, bool by_model, double impact, const std::function<Identity()>& identify);

  /// By id.
  const std::map<std::string, Choice>& choices() const { return choices_; }
  /// The fewest decisions that lead to the answers that were given.
  Decisions overrulings() const;

 private:
  std::optional<Decisions> decisions_;
  ForcedChoices model_;
  ForcedChoices insisted_;
  std::map<std::string, Choice> choices_;
};

}  // namespace fusile
