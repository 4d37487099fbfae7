#include "runtime/variants.h"

#include <algorithm>
#include <bit>

namespace fusile {
namespace {

constexpr int64_t kMaxDivisor = 16;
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
    : body_(std::move(body)), target_(std::move(target)), machine_(target_->machine()) {
  for (const Body::Buffer& buffer : body_.buffers) element_bytes_.push_back(byte_size(buffer.dtype));
  for (const Expr& size : body_.sizes) sizes_.push_back({size.range()});
  for (const Body::Axis& axis : body_.axes) {
    if (!axis.reduced) continue;
    for (const Expr& size : variables(axis.extent)) sizes_[size.id()].shapes_a_reduction = true;
  }
}

void Variants::observe(std::span<void* const> buffers, std::span<const int64_t> sizes, Facts& facts) const {
  facts.alignments.resize(buffers.size());
  for (size_t i = 0; i < buffers.size(); ++i) {
    const bool wide = (reinterpret_cast<uintptr_t>(buffers[i]) & (machine_.wide_alignment - 1)) == 0;
    facts.alignments[i] = std::max(wide ? machine_.wide_alignment : 1, element_bytes_[i]);
  }
  facts.narrow_indices = machine_.narrows_indices && std::ranges::all_of(body_.index_bounds, [&](const Expr& bound) {
                           return evaluate(bound, sizes) <= kMaxNarrowIndex;
                         });
  facts.sizes.resize(sizes.size());
  for (size_t i = 0; i < sizes.size(); ++i) {
    const auto& [range, shapes_a_reduction] = sizes_[i];
    facts.sizes[i] = {power_of_two_divisor(sizes[i]), shapes_a_reduction ? size_class(sizes[i], range) : range};
  }
}

const Variant& Variants::select(const Facts& facts, std::span<const int64_t> sizes) const {
  if (const Variant* variant = find(facts)) return *variant;
  const std::lock_guard lock(compiling_);
  if (const Variant* variant = find(facts)) return *variant;
  return add(count_ < kMaxSpecialised ? facts : general_facts(), sizes);
}

const Variant* Variants::find(const Facts& facts) const {
  const int count = count_.load(std::memory_order_acquire);
  for (int i = 0; i < count; ++i) {
    if (i == kMaxSpecialised || variants_[i]->facts == facts) return variants_[i].get();
  }
  return nullptr;
}

const Variant& Variants::add(const Facts& facts, std::span<const int64_t> sizes) const {
  const Body body = specialise(body_, facts, sizes);
  const Schedule schedule = target_->choose(body, facts);
  auto& variant = variants_[count_];
  variant = std::make_unique<Variant>(Variant{facts, schedule, target_->compile(body, facts, schedule)});
  count_.fetch_add(1, std::memory_order_release);
  return *variant;
}

Facts Variants::general_facts() const {
  Facts facts{.alignments = element_bytes_};
  for (const Size& size : sizes_) facts.sizes.push_back({1, size.range});
  return facts;
}

}  // namespace fusile
