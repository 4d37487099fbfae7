#pragma once

#include "frontend/cpp/standalone.h"

namespace fusile::cli {

/// Runs a program on made-up inputs of the example sizes, which are the same every time: floats in [-1, 1), random
/// truths, and the integer 1, which is fit to be a divisor and nearly always an index.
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
