#pragma once

#include <deque>
#include <span>
#include <string>
#include <vector>

#include "runtime/script.h"
#include "runtime/variants.h"
#include "support/parallel.h"

namespace fusile {

/// A compiled graph. It may be run from many threads at once.
class Program {
 public:
  /// What a program does for arguments like the example's.
  struct Report {
    struct Launch {
      const Variant* variant;  ///< owned by the program
      std::vector<std::string> ops;
    };
    std::vector<Launch> launches;
    std::vector<std::string> library_calls;
  };

  /// Compiles the kernels that the hints of the sizes call for, in parallel. `inputs` are the graph's Input nodes.
  Program(
      const Plan& plan, std::span<const Node> inputs, const Targets& targets, const Interruption& interruption = [] {});

  /// Returns the outputs by position. Each input has the sizes and strides that it was compiled for, and is dropped
  /// after its last use. `sizes` holds every symbolic size by id; the run fills in those that depend on data.
  std::vector<Handle> run(Host& host, std::vector<Handle> inputs, std::span<int64_t> sizes) const;

  const Report& report() const { return report_; }

 private:
  Script script_;
  std::deque<Variants> kernels_;
  Report report_;
};

}  // namespace fusile
