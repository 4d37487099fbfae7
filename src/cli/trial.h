#pragma once

#include "frontend/cpp/standalone.h"

namespace fusile::cli {

/// Elements that are the same every time: floats in [-1, 1), random truths, and the integer 1, which is fit to be a
/// divisor and nearly always an index.
std::vector<std::byte> made_up(DType dtype, int64_t bytes, uint64_t seed);

/// A tensor's type, its first elements and its sum.
std::string summary_of(const void* data, const Geometry& geometry);

struct Timing {
  double seconds;  ///< the median
  size_t runs;
};
Timing time_runs(const std::function<void()>& run);
std::string to_text(const Timing& timing);

/// Runs a graph on made-up inputs of the example sizes.
class Trial {
 public:
  Trial(const Standalone& compiled, int threads);

  /// A line for each output.
  std::string summarise();
  std::string time();

 private:
  void copy(void* to, void* from, int64_t bytes);

  const Standalone& compiled_;
  std::vector<int64_t> sizes_;
  Environment environment_;
  StandaloneHost host_;
  std::vector<Handle> memory_;
  std::vector<void*> arguments_;
};

}  // namespace fusile::cli
