#pragma once

#include <atomic>
#include <mutex>

#include "index/shape.h"
#include "runtime/kernel.h"

namespace fusile {

/// What one variant of a kernel may assume. The program checks it on every call.
struct Assumptions {
  /// Of each buffer's pointer, in bytes: the target's `wide_alignment`, or else the size of an element.
  std::vector<int> alignments;
  /// Every index, and a margin of 2^24 past it, fits in 32 bits.
  bool narrow_indices = false;
  struct Size {
    int64_t divisor = 1;
    Range range;
    bool operator==(const Size&) const = default;
  };
  std::vector<Size> sizes;

  bool operator==(const Assumptions&) const = default;
};

/// A kernel's parameters, and what about its arguments is worth a variant. The assumptions of a bundle are those that
/// hold for all members of a family, one family after another.
struct KernelSignature {
  struct Size {
    Range range;
    bool shapes_a_reduction = false;
    bool shapes_a_tile = false;
  };
  struct Family {
    int members = 1;
    std::vector<int> element_bytes;  ///< by buffer
    std::vector<Size> sizes;
    Shape index_bounds;
  };
  /// A transpose's side of up to this length, such as three channels, is only fast with that length built in.
  static constexpr int64_t kMaxShortSide = 8;

  std::vector<Family> families;
  int wide_alignment = 1;
  bool narrows_indices = false;

  /// Sets `assumptions` to what holds for a call. It allocates nothing if `assumptions` has been used before.
  void observe(std::span<void* const> buffers, std::span<const int64_t> sizes, Assumptions& assumptions) const;
  /// What holds for every call.
  Assumptions general() const;
  /// Sets `arguments` to the sizes as the variant for `assumptions` takes them: each over its divisor.
  void scale(const Assumptions& assumptions, std::span<const int64_t> sizes, std::vector<int64_t>& arguments) const;
};

struct Variant {
  Assumptions assumptions;
  std::vector<int64_t> example;  ///< the sizes that it was scheduled for
  std::unique_ptr<Kernel> kernel;
};

/// The variants of one kernel. It may be used from many threads at once.
class Variants {
 public:
  /// The first variants assume all that holds for their calls. Later ones assume less, so that each serves more calls,
  /// but always keep the class of each reduced size, which schedules depend on most. A call never changes its variant.
  static constexpr int kExactVariants = 8;
  /// Past this many, a new variant assumes no alignment and no divisor.
  static constexpr int kAlignedVariants = 64;

  using Compiler = std::function<std::unique_ptr<Kernel>(const Assumptions&, std::span<const int64_t> example)>;

  /// Each is compiled on first need.
  Variants(KernelSignature signature, Compiler compile)
      : signature_(std::move(signature)), compile_(std::move(compile)) {}
  /// These are all that there will be, and a call takes the first that is right for it.
  Variants(KernelSignature signature, std::vector<Variant> variants);

  const KernelSignature& signature() const { return signature_; }
  /// A variant that is right wherever `assumptions` hold. If one has to be compiled, `sizes` are its example.
  const Variant& select(const Assumptions& assumptions, std::span<const int64_t> sizes) const;
  std::vector<const Variant*> all() const;

 private:
  const Variant* find(const auto& suits) const;
  const Variant* find_or_weaker(const Assumptions& assumptions) const;
  const Variant& add(Variant variant) const;
  /// With `keeps_full_alignment`, it keeps the widest divisor of a size, and the alignment if all buffers have it.
  Assumptions weakened(Assumptions assumptions, bool keeps_full_alignment) const;

  KernelSignature signature_;
  Compiler compile_;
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
