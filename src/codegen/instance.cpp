#include "codegen/instance.h"

#include <algorithm>

#include <iterator>
#include <sstream>
#include "kernel/patterns/transposition.h"
#include "support/hash.h"
#include "support/text.h"

namespace fusile {
namespace {

std::string change_between(const Schedule& from, const Schedule& to) {
  if (from.kind != to.kind) return to.kind;
  std::vector<std::string> knobs;
  for (const auto& [knob, value] : to.knobs) {
    if (from.knobs.at(knob) != value) knobs.push_back(text(knob, '=', value));
  }
  return join(knobs, " ");
}

/// How many words of `change` are in `other`.
int64_t words_in_common(std::string_view change, const std::string& other) {
  std::istringstream words{std::string(change)};
  return std::count_if(std::istream_iterator<std::string>(words), {}, [&](const std::string& word) {
    return text(' ', other, ' ').find(text(' ', word, ' ')) != std::string::npos;
  });
}

/// The neighbour that `change` names. One move may bring along knobs that follow from the machine's caches and cores,
/// which differ between CPUs of one name. So a change of several is taken to name the move that shares the most.
std::optional<Schedule> apply_change(const Instance& instance, const Schedule& from, std::string_view change) {
  std::optional<Schedule> best;
  int64_t most = 0;
  for (Schedule& to : instance.target->neighbours(instance.bundle, from)) {
    const std::string offered = change_between(from, to);
    if (offered == change) return to;
    const int64_t shared = change.find(' ') == std::string_view::npos ? 0 : words_in_common(change, offered);
    if (shared > most) std::tie(best, most) = std::pair(std::move(to), shared);
  }
  return best;
}

void mark_sizes(const Expr& extent, bool KernelSignature::Size::*mark, KernelSignature::Family& family) {
  for (const Expr& size : variables(extent)) family.sizes[size.id()].*mark = true;
}

KernelSignature::Family family_signature(const Body& body, int members) {
  KernelSignature::Family family{.members = members, .index_bounds = body.index_bounds};
  for (const Body::Buffer& buffer : body.buffers) family.element_bytes.push_back(byte_size(buffer.dtype));
  for (const Expr& size : body.sizes) family.sizes.push_back({size.range()});
  for (const Body::Axis& axis : body.axes) {
    if (axis.reduced) mark_sizes(axis.extent, &KernelSignature::Size::shapes_a_reduction, family);
  }
  if (const std::optional<Transposition> transposition = find_transposition(body)) {
    for (const auto& axes : {transposition->sides[0].axes, transposition->sides[1].axes, transposition->common}) {
      const Expr extent = element_count(extents(body, axes));
      if (extent.hint() <= KernelSignature::kMaxShortSide)
        mark_sizes(extent, &KernelSignature::Size::shapes_a_tile, family);
    }
  }
  return family;
}

}  // namespace

std::string Instance::id() const {
  // Which buffers are overwritten is settled after tuning.
  Bundle apart = bundle;
  for (Bundle::Family& family : apart.families) {
    for (Body::Buffer& buffer : family.body.buffers) buffer.shares_memory = false;
  }
  std::string identity = text("schedule ", apart);
  for (const auto& [body, members, own] : bundle.families) {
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
  std::optional<Schedule> current = target->choose(bundle);
  while (current && !changes.empty()) {
    const std::string_view change = changes.substr(0, changes.find(kChangeSeparator));
    changes.remove_prefix(std::min(change.size() + kChangeSeparator.size(), changes.size()));
    current = apply_change(*this, *current, change);
  }
  return current;
}

std::vector<std::string> Instance::further_changes(const std::string& changes) const {
  const Schedule from = schedule(changes).value();
  std::vector<std::string> result;
  for (const Schedule& to : target->neighbours(bundle, from))
    result.push_back(text(changes, changes.empty() ? "" : kChangeSeparator, change_between(from, to)));
  return result;
}

Instance instantiate(Bundle kernel, std::shared_ptr<const Target> target, const Assumptions& assumptions,
                     std::span<const int64_t> sizes) {
  auto alignment = assumptions.alignments.begin();
  auto size = assumptions.sizes.begin();
  for (auto& [body, members, own] : kernel.families) {
    const Expr points = body.points();
    std::span largest = sizes;
    for (int member = 0; member < members; ++member, sizes = sizes.subspan(body.sizes.size())) {
      if (evaluate(points, sizes) > evaluate(points, largest)) largest = sizes;
    }
    own = {{alignment, alignment + std::ssize(body.buffers)},
           assumptions.narrow_indices,
           {size, size + std::ssize(body.sizes)}};
    alignment += std::ssize(own.alignments);
    size += std::ssize(own.sizes);
    body = specialise(body, own, largest);
  }
  return {std::move(kernel), std::move(target)};
}

KernelSignature kernel_signature(const Bundle& kernel) {
  KernelSignature signature{{}, kernel.body().target->wide_alignment, kernel.body().target->narrows_indices};
  for (const Bundle::Family& family : kernel.families)
    signature.families.push_back(family_signature(family.body, family.members));
  return signature;
}

Assumptions expected_assumptions(const KernelSignature& signature, std::span<const Place> buffers,
                                 std::span<const int64_t> sizes) {
  std::vector<void*> addresses;
  for (const Place& place : buffers) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): only its alignment is looked at
    addresses.push_back(reinterpret_cast<void*>(place.layout.offset.hint() * byte_size(place.dtype)));
  }
  Assumptions assumptions;
  signature.observe(addresses, sizes, assumptions);
  return assumptions;
}

}  // namespace fusile
