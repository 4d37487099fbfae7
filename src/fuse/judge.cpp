#include "fuse/judge.h"

namespace fusile {

const char* Judge::choice(Kind kind, bool together) {
  if (kind == Kind::Merge) return together ? "fuse" : "split";
  if (kind == Kind::Product) return together ? "generated" : "aten";
  return together ? "recompute" : "store";
}

bool Judge::keeps_together(Kind kind, bool by_model, double stake, const std::function<Identity()>& identify) {
  if (!decisions_) return by_model;
  const auto of_kind = [&](const Leaning& leaning) {
    return kind == Kind::Merge ? leaning.merges : kind == Kind::Value ? leaning.values : std::nullopt;
  };
  by_model = of_kind(model_).value_or(by_model);

  auto [id, subject] = identify();
  const auto decision = decisions_->find(id);
  const bool is_reversed = decision != decisions_->end() && decision->second.choice == choice(kind, !by_model);
  const bool together = of_kind(insisted_).value_or(by_model != is_reversed);

  const Question first{kind, std::move(subject), together, false, static_cast<int>(questions_.size())};
  Question& question = questions_.try_emplace(id, first).first->second;
  if (together != by_model) question.went_together = together;
  question.overrules |= together != by_model;
  question.stake += stake;
  return together;
}

Decisions Judge::overrulings() const {
  Decisions result;
  for (const auto& [id, question] : questions_) {
    if (question.overrules) result[id] = {question.subject, choice(question.kind, question.went_together)};
  }
  return result;
}

}  // namespace fusile
