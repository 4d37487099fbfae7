#include "fuse/plan/families.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "kernel/patterns/axis_order.h"

namespace fusile {
namespace {

/// A bundle of this many different groups or fewer keeps their code apart, with every number a constant.
constexpr size_t kFewGroups = 3;
/// With fewer rows than this, there is nothing to advance down.
constexpr int64_t kMinInterleavedRows = 32;

/// Whether all members write as many runs of consecutive elements, into the same storage.
bool are_interleaved(std::span<const FusedStep> members) {
  std::unordered_map<const Source*, int64_t> rows;
  for (const FusedStep& member : members) {
    const Body& body = member.source->body;
    if (!body.is_pointwise() || member.buffers.back().storage != members[0].buffers.back().storage) return false;
    const auto [known, is_new] = rows.try_emplace(member.source.get());
    if (is_new) known->second = order_by_output(body).row_count.hint();
    if (known->second != rows.at(members[0].source.get())) return false;
  }
  return rows.begin()->second >= kMinInterleavedRows;
}

}  // namespace

Bundled bundle_up(std::span<const FusedStep> members) {
  std::set<const Source*> sources;
  for (const FusedStep& member : members) sources.insert(member.source.get());
  // The block of a GPU's reduction has a shape of its own, which other families would have to share.
  const Body& body = members[0].source->body;
  const bool generalises = !has_dot(body) && sources.size() > (body.has_reduction() ? 1 : kFewGroups);

  std::vector<std::vector<const FusedStep*>> families;
  std::unordered_map<const Source*, size_t> by_source;
  std::unordered_map<std::string_view, size_t> by_pattern;
  for (const FusedStep& member : members) {
    const std::optional<Pattern>& pattern = member.source->pattern;
    const size_t family = generalises && pattern
                              ? by_pattern.try_emplace(pattern->key, families.size()).first->second
                              : by_source.try_emplace(member.source.get(), families.size()).first->second;
    if (family == families.size()) families.emplace_back();
    families[family].push_back(&member);
  }

  Bundled result{{.interleaved = are_interleaved(members)}};
  for (const std::vector<const FusedStep*>& family : families) {
    const Source& first = *family[0]->source;
    const bool differ =
        std::ranges::any_of(family, [&](const FusedStep* member) { return member->source.get() != &first; });
    std::vector<Shape> sizes;
    for (const FusedStep* member : family) {
      result.buffers.insert(result.buffers.end(), member->buffers.begin(), member->buffers.end());
      Shape& numbers = sizes.emplace_back(differ ? member->source->pattern->numbers : member->sizes);
      if (!differ) continue;
      numbers.push_back(member->source->pattern->index_bound);
      for (Expr& number : numbers) number = substitute(number, Role::Size, member->sizes);
    }
    const Generalised general = differ ? generalise(*first.pattern, sizes) : Generalised{first.body, sizes};
    result.bundle.families.push_back({general.body, static_cast<int>(family.size())});
    for (const Shape& own : general.sizes) result.sizes.insert(result.sizes.end(), own.begin(), own.end());
  }
  return result;
}

}  // namespace fusile
