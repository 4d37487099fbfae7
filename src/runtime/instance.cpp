#include "runtime/instance.h"

#include <algorithm>

#include "support/hash.h"
#include "support/text.h"

namespace fusile {
namespace {

bool is_alone(const Bundle& bundle) { return bundle.families.size() == 1 && bundle.families[0].members == 1; }

std::string change_between(const Schedule& from, const Schedule& to) {
  if (from.kind != to.kind) return to.kind;
  std::vector<std::string> knobs;
  for (const auto& [knob, value] : to.knobs) {
    if (from.knobs.at(knob) != value) knobs.push_back(text(knob, '=', value));
  }
  return join(knobs, " ");
}

/// The schedules that are one change away, in the target's order.
std::vector<std::pair<std::string, Schedule>> offers(const Instance& instance, const Schedule& from) {
  const auto& [bundle, assumptions, target] = instance;
  std::vector<std::pair<std::string, Schedule>> result;
  for (Schedule& to : is_alone(bundle) ? target->neighbours(bundle.families[0].body, assumptions[0], from)
                                       : target->bundle_schedules(bundle)) {
    if (to != from) result.emplace_back(change_between(from, to), std::move(to));
  }
  return result;
}

}  // namespace

std::string Instance::id() const {
  // Which buffers are overwritten is settled after tuning.
  Bundle apart = bundle;
  for (Bundle::Family& family : apart.families) {
    for (Body::Buffer& buffer : family.body.buffers) buffer.shares_memory = false;
  }
  std::string identity = text("schedule ", apart);
  for (const Assumptions& own : assumptions) {
    identity += text(join(own.alignments), own.narrow_indices ? " narrow" : " wide");
    for (const Assumptions::Size& size : own.sizes) identity += text(' ', size.range.min, ':', size.range.max);
  }
  return fingerprint(identity);
}

std::string Instance::changes_in(const Decisions& decisions) const {
  const auto found = decisions.empty() ? decisions.end() : decisions.find(id());
  return found != decisions.end() && schedule(found->second.choice) ? found->second.choice : "";
}

std::optional<Schedule> Instance::schedule(std::string_view changes) const {
  Schedule current = is_alone(bundle) ? target->choose(bundle.families[0].body, assumptions[0])
                                      : target->bundle_schedules(bundle).front();
  while (!changes.empty()) {
    const std::string_view change = changes.substr(0, changes.find(kChangeSeparator));
    changes.remove_prefix(std::min(change.size() + kChangeSeparator.size(), changes.size()));
    const auto offered = offers(*this, current);
    const auto found = std::ranges::find(offered, change, &decltype(offered)::value_type::first);
    if (found == offered.end()) return {};
    current = found->second;
  }
  return current;
}

std::vector<std::string> Instance::further_changes(const std::string& changes) const {
  std::vector<std::string> result;
  for (const auto& [change, to] : offers(*this, schedule(changes).value())) {
    result.push_back(changes.empty() ? change : text(changes, kChangeSeparator, change));
  }
  return result;
}

std::unique_ptr<Kernel> Instance::compile(const Schedule& schedule) const {
  return is_alone(bundle) ? target->compile(bundle.families[0].body, assumptions[0], schedule)
                          : target->compile_bundle(bundle, assumptions, schedule);
}

}  // namespace fusile
