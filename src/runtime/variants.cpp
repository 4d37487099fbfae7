#include "runtime/variants.h"

#include <algorithm>
#include <bit>

#include "kernel/patterns/transposition.h"
#include "support/dump.h"
#include "support/parallel.h"
#include "support/text.h"

namespace fusile {
namespace {

constexpr int64_t kMaxDivisor = 16;
/// A transpose's side of up to this length, such as three channels, is only fast with that length built in.
constexpr int64_t kMaxShortSide = 8;
constexpr int64_t kMaxNarrowIndex = (int64_t{1} << 31) - (int64_t{1} << 24) - 1;

int64_t power_of_two_divisor(int64_t size) {
  return size < 0 ? 1 : int64_t{1} << std::countr_zero(static_cast<uint64_t>(size | kMaxDivisor));
}

/// The part of `range` that rounds up to the same power of two as `size`.
Range size_class(int64_t size, Range range) {
  if (size < 1 || size > int64_t{1} << 62) return range;
  const auto top = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(size)));
  return {std::max(range.min, top / 2 + 1), std::min(range.max, top)};
}

}  // namespace

Variants::Variants(Body body, std::shared_ptr<const Target> target)
    : Variants(Bundle{{{std::move(body)}}}, std::move(target)) {}

Variants::Variants(Bundle bundle, std::shared_ptr<const Target> target, std::shared_ptr<const Decisions> decisions)
    : bundle_(std::move(bundle)),
      target_(std::move(target)),
      decisions_(std::move(decisions)),
      machine_(target_->info()) {
  size_t buffer_count = 0;
  size_t size_count = 0;
  for (const auto& [body, count] : bundle_.families) {
    const size_t first_size_fact = sizes_.size();
    for (int i = 0; i < count; ++i) {
      members_.push_back({&body, buffer_count, size_count, element_bytes_.size(), first_size_fact});
      buffer_count += body.buffers.size();
      size_count += body.sizes.size();
    }
    for (const Body::Buffer& buffer : body.buffers) element_bytes_.push_back(byte_size(buffer.dtype));
    for (const Expr& size : body.sizes) sizes_.push_back({size.range()});
    for (const Body::Axis& axis : body.axes) {
      if (!axis.reduced) continue;
      for (const Expr& size : variables(axis.extent)) sizes_[first_size_fact + size.id()].shapes_a_reduction = true;
    }
    if (const std::optional<Transposition> transposition = find_transposition(body)) {
      for (const auto& axes : {transposition->sides[0].axes, transposition->sides[1].axes, transposition->common}) {
        const Expr extent = element_count(extents(body, axes));
        for (const Expr& size : variables(extent))
          sizes_[first_size_fact + size.id()].shapes_a_tile |= extent.hint() <= kMaxShortSide;
      }
    }
  }
}

void Variants::observe(std::span<void* const> buffers, std::span<const int64_t> sizes, Assumptions& assumptions) const {
  // The best that could hold, which each member then wears down.
  assumptions.alignments.assign(element_bytes_.size(), machine_.wide_alignment);
  assumptions.narrow_indices = machine_.narrows_indices;
  assumptions.sizes.assign(sizes_.size(), {kMaxDivisor, {Range().max, Range().min}});
  for (const auto& [body, first_buffer, first_size, first_alignment, first_size_fact] : members_) {
    for (size_t i = 0; i < body->buffers.size(); ++i) {
      if ((reinterpret_cast<uintptr_t>(buffers[first_buffer + i]) & (machine_.wide_alignment - 1)) == 0) continue;
      assumptions.alignments[first_alignment + i] = element_bytes_[first_alignment + i];
    }
    const std::span<const int64_t> own_sizes = sizes.subspan(first_size, body->sizes.size());
    assumptions.narrow_indices =
        assumptions.narrow_indices && std::ranges::all_of(body->index_bounds, [&](const Expr& bound) {
          return evaluate(bound, own_sizes) <= kMaxNarrowIndex;
        });
    for (size_t i = 0; i < own_sizes.size(); ++i) {
      const Size& size = sizes_[first_size_fact + i];
      Range range = size.shapes_a_reduction ? size_class(own_sizes[i], size.range) : size.range;
      if (size.shapes_a_tile && own_sizes[i] > 1 && own_sizes[i] <= kMaxShortSide) range = {own_sizes[i], own_sizes[i]};
      Assumptions::Size& fact = assumptions.sizes[first_size_fact + i];
      fact = {std::min(fact.divisor, power_of_two_divisor(own_sizes[i])),
              {std::min(fact.range.min, range.min), std::max(fact.range.max, range.max)}};
    }
  }
}

Assumptions Variants::expect(std::span<const Place> buffers, std::span<const int64_t> sizes) const {
  std::vector<void*> addresses;
  for (const Place& place : buffers) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): only its alignment is looked at
    addresses.push_back(reinterpret_cast<void*>(place.layout.offset.hint() * byte_size(place.dtype)));
  }
  Assumptions assumptions;
  observe(addresses, sizes, assumptions);
  return assumptions;
}

void Variants::scale(const Assumptions& assumptions, std::span<const int64_t> sizes,
                     std::vector<int64_t>& arguments) const {
  arguments.resize(sizes.size());
  for (const Member& member : members_) {
    for (size_t i = 0; i < member.body->sizes.size(); ++i) {
      const auto divisor = static_cast<uint64_t>(assumptions.sizes[member.first_size_fact + i].divisor);
      arguments[member.first_size + i] = sizes[member.first_size + i] >> std::countr_zero(divisor);
    }
  }
}

const Variant& Variants::select(const Assumptions& assumptions, std::span<const int64_t> sizes) const {
  const Variant* variant = find_or_weaker(assumptions);
  if (variant != nullptr) return *variant;
  run_in_parallel(1, [&](size_t /*number*/) {
    const std::lock_guard lock(compiling_);
    variant = find_or_weaker(assumptions);
    if (variant != nullptr) return;
    variant = &add(count_ < kExactVariants ? assumptions : weakened(assumptions, count_ < kAlignedVariants), sizes);
  });
  return *variant;
}

const Variant* Variants::find(const Assumptions& assumptions) const {
  for (const Entry* entry = first_; entry != nullptr; entry = entry->next) {
    if (entry->variant.assumptions == assumptions) return &entry->variant;
  }
  return nullptr;
}

const Variant* Variants::find_or_weaker(const Assumptions& assumptions) const {
  const Variant* variant = find(assumptions);
  if (variant == nullptr && count_ >= kExactVariants) variant = find(weakened(assumptions, true));
  if (variant == nullptr && count_ >= kAlignedVariants) variant = find(weakened(assumptions, false));
  return variant;
}

Instance Variants::instantiate(const Assumptions& assumptions, std::span<const int64_t> sizes) const {
  // Each family is tuned for its largest member.
  Bundle bundle{.interleaved = bundle_.interleaved};
  std::vector<Assumptions> assumptions_by_family;
  const Member* first = members_.data();
  for (const Bundle::Family& family : bundle_.families) {
    const Body& body = family.body;
    const Expr points = body.points();
    const Member& largest = *std::ranges::max_element(std::span(first, family.members), {}, [&](const Member& member) {
      return evaluate(points, sizes.subspan(member.first_size));
    });
    const auto alignments = std::span(assumptions.alignments).subspan(largest.first_alignment, body.buffers.size());
    const auto size_facts = std::span(assumptions.sizes).subspan(largest.first_size_fact, body.sizes.size());
    assumptions_by_family.push_back(
        {{alignments.begin(), alignments.end()}, assumptions.narrow_indices, {size_facts.begin(), size_facts.end()}});
    bundle.families.push_back(
        {specialise(body, assumptions_by_family.back(), sizes.subspan(largest.first_size)), family.members});
    first += family.members;
  }
  return {std::move(bundle), std::move(assumptions_by_family), target_};
}

const Variant& Variants::add(const Assumptions& assumptions, std::span<const int64_t> sizes) const {
  const Instance instance = instantiate(assumptions, sizes);
  const Schedule schedule = instance.schedule(decisions_ ? instance.changes_in(*decisions_) : "").value();
  auto entry = std::make_unique<Entry>(Variant{assumptions, schedule, instance.compile(schedule)});
  const bool is_llvm = bundle_.families[0].body.device.kind == Device::Kind::Cpu;
  dump(is_llvm ? "kernel.ll" : "kernel.cu",
       [&] { return text(is_llvm ? "; " : "// ", schedule, '\n', entry->variant.kernel->source()); });
  std::atomic<const Entry*>& link = entries_.empty() ? first_ : entries_.back()->next;
  link = entries_.emplace_back(std::move(entry)).get();
  ++count_;
  return entries_.back()->variant;
}

Assumptions Variants::weakened(Assumptions assumptions, bool keeps_full_alignment) const {
  const bool is_aligned =
      std::ranges::count(assumptions.alignments, machine_.wide_alignment) == assumptions.alignments.size();
  if (!keeps_full_alignment || !is_aligned) assumptions.alignments = element_bytes_;
  for (Assumptions::Size& size : assumptions.sizes) {
    if (!keeps_full_alignment || size.divisor < kMaxDivisor) size.divisor = 1;
  }
  return assumptions;
}

}  // namespace fusile
