#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "graph/place.h"
#include "kernel/decisions.h"
#include "runtime/instance.h"

namespace fusile {

/// A kernel, compiled on the assumption of some facts.
struct Variant {
  Facts facts;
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
  /// The facts of a bundle are those that hold for all members of a family, one family after another.
  Variants(Bundle bundle, std::shared_ptr<const Target> target, std::shared_ptr<const Decisions> decisions = {});

  /// Sets `facts` to what holds for a call. It allocates nothing if `facts` has been used before.
  void observe(std::span<void* const> buffers, std::span<const int64_t> sizes, Facts& facts) const;
  /// What holds for a call if every size has its hint and every storage is well aligned.
  Facts expect(std::span<const Place> buffers, std::span<const int64_t> sizes) const;

  /// What the variant for `facts` is compiled from, with `sizes` as its hints.
  Instance instantiate(const Facts& facts, std::span<const int64_t> sizes) const;

  /// A variant that is right wherever `facts` hold. If one has to be compiled, `sizes` are its hints.
  const Variant& select(const Facts& facts, std::span<const int64_t> sizes) const;
  /// Sets `arguments` to the sizes as the kernel that was compiled for `facts` takes them.
  void scale(const Facts& facts, std::span<const int64_t> sizes, std::vector<int64_t>& arguments) const;

 private:
  const Variant* find(const Facts& facts) const;
  const Variant* find_or_weaker(const Facts& facts) const;
  const Variant& add(const Facts& facts, std::span<const int64_t> sizes) const;
  /// With `keeps_full_alignment`, it keeps the widest divisor of a size, and the alignment if all buffers have it.
  Facts weakened(Facts facts, bool keeps_full_alignment) const;

  /// Where a member's arguments start, and where its family's facts do.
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
  Machine machine_;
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
