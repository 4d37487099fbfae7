#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "index/expr.h"
#include "support/dtype.h"

namespace fusile {

/// How a kernel's loops are arranged: a kind, such as "pointwise" or "reduction", and that kind's numbers.
struct Schedule {
  std::string kind;
  std::map<std::string, int64_t> knobs;
  /// For the report: why another kind was passed over.
  std::string remark = {};

  bool operator==(const Schedule& other) const { return kind == other.kind && knobs == other.knobs; }
};
std::string to_text(const Schedule& schedule);

/// Why a kernel stopped. A CPU kernel returns it; a GPU kernel asserts.
enum class Fault : uint8_t { None, IndexOutOfRange, DivisionByZero };

/// A compiled kernel as data. Its arguments are buffers and sizes, and its expressions are in those sizes.
///
/// A launch runs the members of a bundle side by side, each on its own stretch of the arguments. A kernel that is no
/// bundle has one family of one member.
struct KernelImage {
  /// Members that run the same code.
  struct Family {
    std::string function;
    int members = 1;
    int buffer_count = 0;  ///< of each member
    int size_count = 0;
    /// The independent parts of a member's work: a CPU's tasks, or a GPU's blocks. If `interleaved`, threads in a band.
    Expr tasks;
    /// CPU: the points in all tasks. GPU, if `interleaved`: the bands.
    Expr weight = 0;
  };
  struct Launch {
    std::vector<Family> families;
    int module = 0;
    /// Its buffers, as positions among the kernel's and then the scratch buffers. Empty for all of them, in order.
    std::vector<int> buffers = {};
    /// What each worker has to itself: a CPU thread's workspace, or a block's dynamic shared memory.
    int64_t local_bytes = 0;

    int64_t grain = 1;  ///< CPU: the least number of points that is worth a thread
    int64_t band = 0;   ///< CPU: members take turns over so many points; 0 for one member after another

    int threads = 0;            ///< GPU: in a block
    int table_words = 0;        ///< GPU: if not 0, the arguments go in a table of this length
    bool interleaved = false;   ///< GPU: each thread looks up its member, and not each block
    bool starts_early = false;  ///< GPU: it may start while the kernel before it runs, and itself waits for that
    std::vector<int> early_buffers = {};  ///< those that it reads before then
    int shared_percent = 0;  ///< GPU: if not 0, how much of the most shared memory a multiprocessor is to provide
  };

  Device device;
  std::vector<std::string> modules;  ///< ELF objects, cubins or PTX
  std::vector<Launch> launches;      ///< in order
  std::vector<Expr> scratch_bytes;
  /// For reports: what the modules were compiled from.
  Schedule schedule = {};
  std::string source = {};
};

}  // namespace fusile
