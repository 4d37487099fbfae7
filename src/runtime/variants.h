#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "bufferize/place.h"
#include "kernel/schedule/decisions.h"
#include "runtime/instance.h"

namespace fusile {

/// A kernel, compiled on the assumption of some assumptions.
struct Variant {
  Assumptions assumptions;
  Schedule schedule;
  std::unique_ptr<Kernel> kernel;
};

/// The variants of one kernel, each compiled on first need. It may be used from many threads at once.
class Variants {
 public:
  /// The first variants assume all that holds for their calls. Later ones assume less, so that each serves more calls,
  /// but always keep the class of each reduced size, which schedules depend on most. A call never changes its variant.
  static constexpr int kExactVariants = 8;
  /// Past this many, a new variant assumes no alignment and no divisor.
  static constexpr int kAlignedVariants = 64;

  Variants(Body body, std::shared_ptr<const Target> target);
  /// The assumptions of a bundle are those that hold for all members of a family, one family after another.
  Variants(Bundle bundle, std::shared_ptr<const Target> target, std::shared_ptr<const Decisions> decisions = {});

  /// Sets `assumptions` to what holds for a call. It allocates nothing if `assumptions` has been used before.
  void observe(std::span<void* const> buffers, std::span<const int64_t> sizes, Assumptions& assumptions) const;
  /// What holds for a call if every size has its hint and every storage is well aligned.
  Assumptions expect(std::span<const Place> buffers, std::span<const int64_t> sizes) const;

  /// What the variant for `assumptions` is compiled from, with `sizes` as its hints.
  Instance instantiate(const Assumptions& assumptions, std::span<const int64_t> sizes) const;

  /// A variant that is right wherever `assumptions` hold. If one has to be compiled, `sizes` are its hints.
  const Variant& select(const Assumptions& assumptions, std::span<const int64_t> sizes) const;
  /// Sets `arguments` to the sizes as the kernel that was compiled for `assumptions` takes them.
  void scale(const Assumptions& assumptions, std::span<const int64_t> sizes, std::vector<int64_t>& arguments) const;

 private:
  const Variant* find(const Assumptions& assumptions) const;
  const Variant* find_or_weaker(const Assumptions& assumptions) const;
  const Variant& add(const Assumptions& assumptions, std::span<const int64_t> sizes) const;
  /// With `keeps_full_alignment`, it keeps the widest divisor of a size, and the alignment if all buffers have it.
  Assumptions weakened(Assumptions assumptions, bool keeps_full_alignment) const;

  /// Where a member's arguments start, and where its family's assumptions do.
  struct Member {
    const Body* body;
    size_t first_buffer;
    size_t first_size;
    size_t first_alignment;
    size_t first_size_fact;
  };

  Bundle bundle_;
  std::vector<Member> members_;
  std::shared_ptr<const Target> target_;
  std::shared_ptr<const Decisions> decisions_;
  TargetInfo machine_;
  std::vector<int> element_bytes_;
  struct Size {
    Range range;
    bool shapes_a_reduction = false;
    bool shapes_a_tile = false;
  };
  std::vector<Size> sizes_;

  /// Readers take no lock: an entry is complete before it is linked, and never changes afterwards.
  struct Entry {
    Variant variant;
    std::atomic<const Entry*> next = nullptr;
  };
  mutable std::atomic<const Entry*> first_ = nullptr;
  mutable std::atomic<int> count_ = 0;
  mutable std::vector<std::unique_ptr<Entry>> entries_;
  mutable std::mutex compiling_;
};

}  // namespace fusile
