#include "kernel/schedule/policy.h"

namespace fusile {

const char* FusionPolicy::label(Kind kind, bool together) {
  if (kind == Kind::Merge) return together ? "fuse" : "split";
  if (kind == Kind::Dot) return together ? "generated" : "aten";
  return together ? "recompute" : "store";
}

bool FusionPolicy::should_fuse(Kind kind, bool by_model, double impact, const std::function<Identity()>& identify) {
  if (!decisions_) return by_model;
  const auto of_kind = [&](const ForcedChoices& leaning) {
    return kind == Kind::Merge ? leaning.merges : kind == Kind::Value ? leaning.values : std::nullopt;
  };
  by_model = of_kind(model_).value_or(by_model);

  auto [id, subject] = identify();
  const auto decision = decisions_->find(id);
  const bool is_reversed = decision != decisions_->end() && decision->second.choice == label(kind, !by_model);
  const bool together = of_kind(insisted_).value_or(by_model != is_reversed);

  const Choice first{kind, std::move(subject), together, false, static_cast<int>(choices_.size())};
  Choice& choice = choices_.try_emplace(id, first).first->second;
  if (together != by_model) choice.is_fused = together;
  choice.overrules |= together != by_model;
  choice.impact += impact;
  return together;
}

Decisions FusionPolicy::overrulings() const {
  Decisions result;
  for (const auto& [id, choice] : choices_) {
    if (choice.overrules) result[id] = {choice.subject, label(choice.kind, choice.is_fused)};
  }
  return result;
}

}  // namespace fusile
