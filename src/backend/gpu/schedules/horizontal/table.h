#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "backend/gpu/launch.h"

namespace fusile::gpu {

/// The parameter of a bundle's kernel. It travels with the launch, so a CUDA graph can capture it. In words:
///
///     [members] [units] [directory: a word for each member] ... free ... [arguments, the last member's first]
///
/// A unit is a block or, for members that are interleaved, a thread of one band. A word of the directory holds the
/// member's first unit, its family, and where its arguments start.
class Table {
 public:
  explicit Table(size_t words) : words_(words), first_argument_(words) {}

  /// The words that hold so many members and arguments.
  static size_t words_for(size_t members, size_t arguments) { return kDirectory + members + arguments; }

  int64_t units() const { return words_[kUnits]; }
  bool has_room(size_t arguments) const { return words_for(words_[kMembers] + 1, arguments) <= first_argument_; }
  void add(size_t family, int64_t units, std::span<void* const> buffers, std::span<const int64_t> sizes);
  void* data() { return words_.data(); }

  /// The kernel that looks up a unit and calls its family, whose function has the `Launch`'s name.
  static std::string print_kernel(const std::string& name, std::span<const Launch> families, size_t words, int threads,
                                  bool interleaved);

 private:
  static constexpr size_t kMembers = 0;
  static constexpr size_t kUnits = 1;
  static constexpr size_t kDirectory = 2;

  std::vector<int64_t> words_;
  size_t first_argument_;
};

}  // namespace fusile::gpu
