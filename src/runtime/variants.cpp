#include "runtime/variants.h"

#include <algorithm>
#include <bit>

#include "support/error.h"
#include "support/parallel.h"

namespace fusile {
namespace {

constexpr int64_t kMaxDivisor = 16;
constexpr int64_t kMaxNarrowIndex = (int64_t{1} << 31) - (int64_t{1} << 24) - 1;

int64_t power_of_two_divisor(int64_t size) {
  return size < 0 ? 1 : int64_t{1} << std::countr_zero(static_cast<uint64_t>(size | kMaxDivisor));
}

/// The part of `range` that rounds up to the same power of two as `size`. 1 goes with 2, since a body that lost the
/// axis would no longer be what its schedule expects.
Range size_class(int64_t size, Range range) {
  if (size < 1 || size > int64_t{1} << 62) return range;
  const auto top = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(std::max<int64_t>(size, 2))));
  return {std::max(range.min, top > 2 ? top / 2 + 1 : 1), std::min(range.max, top)};
}

bool implies(const Assumptions& known, const Assumptions& wanted) {
  const auto is_within = [](const Assumptions::Size& size, const Assumptions::Size& other) {
    return size.divisor >= other.divisor && size.range.min >= other.range.min && size.range.max <= other.range.max;
  };
  return (known.narrow_indices || !wanted.narrow_indices) && std::ranges::equal(known.sizes, wanted.sizes, is_within) &&
         std::ranges::equal(known.alignments, wanted.alignments, std::greater_equal());
}

Assumptions::Size observe_size(int64_t value, const KernelSignature::Size& size) {
  const bool is_short_side = size.shapes_a_tile && value > 1 && value <= KernelSignature::kMaxShortSide;
  const Range range = size.shapes_a_reduction ? size_class(value, size.range) : size.range;
  return {power_of_two_divisor(value), is_short_side ? Range{value, value} : range};
}

}  // namespace

void KernelSignature::observe(std::span<void* const> buffers, std::span<const int64_t> sizes,
                              Assumptions& assumptions) const {
  assumptions.alignments.clear();
  assumptions.sizes.clear();
  assumptions.narrow_indices = narrows_indices;
  for (const auto& [members, element_bytes, own_sizes, index_bounds] : families) {
    // The best that could hold, which each member then wears down.
    assumptions.alignments.insert(assumptions.alignments.end(), element_bytes.size(), wide_alignment);
    assumptions.sizes.insert(assumptions.sizes.end(), own_sizes.size(), {kMaxDivisor, {Range().max, Range().min}});
    const std::span alignments = std::span(assumptions.alignments).last(element_bytes.size());
    const std::span known = std::span(assumptions.sizes).last(own_sizes.size());
    for (int member = 0; member < members; ++member) {
      for (size_t i = 0; i < alignments.size(); ++i) {
        if ((reinterpret_cast<uintptr_t>(buffers[i]) & (wide_alignment - 1)) != 0) alignments[i] = element_bytes[i];
      }
      const auto is_narrow = [&](const Expr& bound) { return evaluate(bound, sizes) <= kMaxNarrowIndex; };
      assumptions.narrow_indices = assumptions.narrow_indices && std::ranges::all_of(index_bounds, is_narrow);
      for (size_t i = 0; i < known.size(); ++i) {
        const auto [divisor, range] = observe_size(sizes[i], own_sizes[i]);
        known[i] = {std::min(known[i].divisor, divisor),
                    {std::min(known[i].range.min, range.min), std::max(known[i].range.max, range.max)}};
      }
      buffers = buffers.subspan(alignments.size());
      sizes = sizes.subspan(known.size());
    }
  }
}

Assumptions KernelSignature::general() const {
  Assumptions assumptions;
  for (const Family& family : families) {
    std::ranges::copy(family.element_bytes, std::back_inserter(assumptions.alignments));
    for (const Size& size : family.sizes) assumptions.sizes.push_back({1, size.range});
  }
  return assumptions;
}

void KernelSignature::scale(const Assumptions& assumptions, std::span<const int64_t> sizes,
                            std::vector<int64_t>& arguments) const {
  arguments.clear();
  std::span known(assumptions.sizes);
  for (const Family& family : families) {
    for (int member = 0; member < family.members; ++member) {
      for (const Assumptions::Size& size : known.first(family.sizes.size()))
        arguments.push_back(sizes[arguments.size()] >> std::countr_zero(static_cast<uint64_t>(size.divisor)));
    }
    known = known.subspan(family.sizes.size());
  }
}

Variants::Variants(KernelSignature signature, std::vector<Variant> variants) : signature_(std::move(signature)) {
  for (Variant& variant : variants) add(std::move(variant));
}

const Variant* Variants::find(const auto& suits) const {
  for (const Entry* entry = first_; entry != nullptr; entry = entry->next) {
    if (suits(entry->variant.assumptions)) return &entry->variant;
  }
  return nullptr;
}

const Variant* Variants::find_or_weaker(const Assumptions& assumptions) const {
  const auto find_equal = [&](const Assumptions& wanted) {
    return find([&](const Assumptions& own) { return own == wanted; });
  };
  const Variant* variant = find_equal(assumptions);
  if (variant != nullptr) return variant;
  if (!compile_) return find([&](const Assumptions& own) { return implies(assumptions, own); });
  if (count_ >= kExactVariants) variant = find_equal(weakened(assumptions, true));
  if (variant == nullptr && count_ >= kAlignedVariants) variant = find_equal(weakened(assumptions, false));
  return variant;
}

const Variant& Variants::select(const Assumptions& assumptions, std::span<const int64_t> sizes) const {
  const Variant* variant = find_or_weaker(assumptions);
  if (variant != nullptr) return *variant;
  require(compile_ != nullptr, "a size lies outside the range that the program was compiled for");
  run_in_parallel(1, [&](size_t /*number*/) {
    const std::lock_guard lock(compiling_);
    variant = find_or_weaker(assumptions);
    if (variant != nullptr) return;
    const Assumptions own = count_ < kExactVariants ? assumptions : weakened(assumptions, count_ < kAlignedVariants);
    variant = &add({own, {sizes.begin(), sizes.end()}, compile_(own, sizes)});
  });
  return *variant;
}

std::vector<const Variant*> Variants::all() const {
  std::vector<const Variant*> variants;
  for (const Entry* entry = first_; entry != nullptr; entry = entry->next) variants.push_back(&entry->variant);
  return variants;
}

const Variant& Variants::add(Variant variant) const {
  std::atomic<const Entry*>& link = entries_.empty() ? first_ : entries_.back()->next;
  link = entries_.emplace_back(new Entry{std::move(variant)}).get();
  ++count_;
  return entries_.back()->variant;
}

Assumptions Variants::weakened(Assumptions assumptions, bool keeps_full_alignment) const {
  const bool is_aligned =
      std::ranges::count(assumptions.alignments, signature_.wide_alignment) == assumptions.alignments.size();
  if (!keeps_full_alignment || !is_aligned) assumptions.alignments = signature_.general().alignments;
  for (Assumptions::Size& size : assumptions.sizes) {
    if (!keeps_full_alignment || size.divisor < kMaxDivisor) size.divisor = 1;
  }
  return assumptions;
}

}  // namespace fusile
