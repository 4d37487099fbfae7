#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace fusile::gpu {

/// The parameter of a bundle's kernel. It travels with the launch, so a CUDA graph can capture it. In words:
///
///     [members] [units] [directory: a word for each member] ... free ... [arguments, the last member's first]
///
/// A unit is a block or, for members that are interleaved, a thread of one band. A word of the directory holds the
/// member's first unit, its family, and where its arguments start.
class Table {
 public:
  static constexpr size_t kMembers = 0;
  static constexpr size_t kUnits = 1;
  static constexpr size_t kDirectory = 2;
  /// The fields of a word of the directory.
  static constexpr int kFamilyShift = 12;
  static constexpr int kUnitShift = 24;
  static constexpr int kFieldMask = (1 << kFamilyShift) - 1;

  explicit Table(size_t words) : words_(words), first_argument_(words) {}

  /// The words that hold so many members and arguments.
  static size_t words_for(size_t members, size_t arguments) { return kDirectory + members + arguments; }

  int64_t units() const { return words_[kUnits]; }
  bool has_room(size_t arguments) const { return words_for(words_[kMembers] + 1, arguments) <= first_argument_; }
  void add(size_t family, int64_t units, std::span<void* const> buffers, std::span<const int64_t> sizes) {
    first_argument_ -= buffers.size() + sizes.size();
    words_[kDirectory + words_[kMembers]++] =
        words_[kUnits] << kUnitShift | static_cast<int64_t>(family << kFamilyShift | first_argument_);
    words_[kUnits] += units;
    size_t next = first_argument_;
    for (void* buffer : buffers) words_[next++] = reinterpret_cast<intptr_t>(buffer);
    for (const int64_t size : sizes) words_[next++] = size;
  }
  void* data() { return words_.data(); }

 private:
  std::vector<int64_t> words_;
  size_t first_argument_;
};

}  // namespace fusile::gpu
