#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kernel/body/bundle.h"

namespace fusile {

/// What one variant of a kernel may assume. The program checks them on every call.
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

/// The body with the assumptions about its sizes built in, and `hints` as their hints: size i becomes `divisor * s_i`,
/// with s_i in the matching range. So a schedule asks the simplifier, and treats static and symbolic sizes alike. The
/// kernel's size argument i is then s_i, the size over its divisor.
Body specialise(const Body& body, const Assumptions& assumptions, std::span<const int64_t> hints);

/// How to run a body: a kind, such as "pointwise" or "reduction", and that kind's numbers.
struct Schedule {
  std::string kind;
  std::map<std::string, int64_t> knobs;
  /// For the report: why another kind was passed over.
  std::string remark = {};
  int knob(const std::string& name) const { return static_cast<int>(knobs.at(name)); }
  bool operator==(const Schedule& other) const { return kind == other.kind && knobs == other.knobs; }
};
std::string to_text(const Schedule& schedule);

/// What a running kernel borrows from the process that it is a guest in.
class Launcher {
 public:
  virtual ~Launcher() = default;
  /// How many threads `parallel_for` would use now.
  virtual int thread_count() = 0;
  /// Calls `work(begin, end)` on parts of [0, count) that cover it once, perhaps one after another. It must not throw.
  virtual void parallel_for(int64_t count, const std::function<void(int64_t, int64_t)>& work) = 0;
  /// The CUstream to launch on. The device's context is current.
  virtual void* stream(Device device) = 0;
  /// Uninitialised memory, aligned to 64 bytes, that stays valid for the work that this step starts.
  virtual void* scratch(Device device, int64_t bytes) = 0;
};

/// TargetInfo code for one variant of a group. It may run on many threads at once.
class Kernel {
 public:
  virtual ~Kernel() = default;
  /// Does nothing if the kept axes are empty. Throws IndexError or Error if a CPU kernel faults.
  virtual void run(std::span<void* const> buffers, std::span<const int64_t> sizes, Launcher& launcher) const = 0;
  /// The LLVM IR or CUDA C++ that it was compiled from.
  virtual const std::string& source() const = 0;
};

/// What the cost model and the program know about a target.
struct TargetInfo {
  double launch_seconds;
  double bytes_per_second;
  double additions_per_second;
  int wide_alignment;    ///< the alignment, in bytes, that is worth a variant
  bool narrows_indices;  ///< whether 32-bit indices are worth one
  /// How many more times a byte costs where each lane touches a cache line of its own.
  double uncoalesced_penalty = 0;
  /// Equal for devices whose timings carry over to each other. The target owns the text.
  std::string_view hardware = {};
  bool outruns_blas = false;  ///< with its generated matrix products
};

/// A back end for one device. Every method may be called from many threads at once.
class Target {
 public:
  virtual ~Target() = default;
  virtual TargetInfo info() const = 0;
  /// The heuristic's choice for a specialised body.
  virtual Schedule choose(const Body& body, const Assumptions& assumptions) const = 0;
  /// A spread of legal schedules, whatever their speed, including splits and grains that only large tensors would get.
  virtual std::vector<Schedule> alternatives(const Body& body, const Assumptions& assumptions) const = 0;
  /// The legal schedules that are one change away from the heuristic's, or from one of these, and may be faster.
  virtual std::vector<Schedule> neighbours(const Body& /*body*/, const Assumptions& /*assumptions*/,
                                           const Schedule& /*schedule*/) const {
    return {};
  }

  virtual std::unique_ptr<Kernel> compile(const Body& body, const Assumptions& assumptions,
                                          const Schedule& schedule) const = 0;

  /// The heuristic's choice for a bundle of specialised bodies, then a spread of other legal schedules.
  virtual std::vector<Schedule> bundle_schedules(const Bundle& bundle) const = 0;
  /// `assumptions` hold for all members of each family.
  virtual std::unique_ptr<Kernel> compile_bundle(const Bundle& bundle, std::span<const Assumptions> assumptions,
                                                 const Schedule& schedule) const = 0;
};

/// Finds the back end for a device.
using Targets = std::function<std::shared_ptr<const Target>(Device)>;

}  // namespace fusile
