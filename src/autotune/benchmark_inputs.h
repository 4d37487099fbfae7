#pragma once

#include "autotune/comparison.h"
#include "runtime/host.h"

namespace fusile::autotune {

/// Memory with made-up contents, for kernels to be timed on. Floats are near 1, and an integer that is used as an index
/// is a random valid one.
class BenchmarkInputs {
 public:
  /// By call, launch and buffer.
  using Pointers = std::vector<std::vector<std::vector<void*>>>;

  explicit BenchmarkInputs(Host& host) : host_(host) {}

  /// Memory for each side, valid until the next call. The sides share what they can, and calls that share a storage in
  /// the plan do here too.
  ///
  /// A program's inputs have left the caches by the time that it is called again, unless it has few. So there is more
  /// than one set of pointers, each with its own copy of the inputs, to be taken in turn.
  std::array<std::vector<Pointers>, 2> provide(const Comparison& comparison);

 private:
  /// Blocks of one kind are interchangeable.
  struct Kind {
    Device device;
    DType dtype;
    int64_t elements;
    int64_t index_bound;  ///< or 0
    bool is_written;

    auto operator<=>(const Kind&) const = default;
  };
  using Blocks = std::map<std::pair<Kind, int>, Handle>;
  struct Need;

  static std::map<StorageId, Need> needs_of(const Candidate& side);
  Handle make_block(const Kind& kind, int number) const;

  Host& host_;
  Blocks blocks_;
};

}  // namespace fusile::autotune
