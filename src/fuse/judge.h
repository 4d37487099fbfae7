#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "kernel/decisions.h"

namespace fusile {

/// Has the last word wherever fusion has a legal choice between doing work together and doing it apart.
class Judge {
 public:
  enum class Kind : uint8_t {
    Merge,    ///< "fuse" two kernels, or "split" them
    Value,    ///< "recompute" a value wherever it is used, or "store" it
    Product,  ///< have a matrix product "generated", or leave it to "aten"
  };
  static const char* choice(Kind kind, bool together);

  /// Says which question this is, whatever its place in the graph.
  struct Identity {
    std::string id;
    std::string subject;
  };
  struct Question {
    Kind kind;
    std::string subject;
    bool went_together;
    bool overrules;    ///< the model would have answered otherwise
    int order;         ///< how many others were asked before it
    double stake = 0;  ///< the seconds that are expected to hang on it, over all the places that asked
  };
  /// Fixed answers, for the kinds that a cost model judges.
  struct Leaning {
    std::optional<bool> merges = {};
    std::optional<bool> values = {};
  };

  /// It follows the cost model, and keeps no record.
  Judge() = default;
  /// An answer comes from `insisted`, else from `decisions`, else from the model, which `model` stands in for.
  Judge(Decisions decisions, Leaning model, Leaning insisted)
      : decisions_(std::move(decisions)), model_(model), insisted_(insisted) {}

  bool keeps_record() const { return decisions_.has_value(); }
  bool keeps_together(Kind kind, bool by_model, double stake, const std::function<Identity()>& identify);

  /// By id.
  const std::map<std::string, Question>& questions() const { return questions_; }
  /// The fewest decisions that lead to the answers that were given.
  Decisions overrulings() const;

 private:
  std::optional<Decisions> decisions_;
  Leaning model_;
  Leaning insisted_;
  std::map<std::string, Question> questions_;
};

}  // namespace fusile
