// A launch is one parallel region, in which threads take equal shares of the work of all members. That work lies on one
// line, band by band, and in each band every member takes up its weight. With members a and b of weights 1 and 2, two
// bands and three threads:
//
//     band      0           1
//     member    a   b   b   a   b   b        a's tasks: the first half in band 0, the second in band 1
//     thread    0   0   1   1   2   2
//
// A long share is taken a piece at a time, and a thread that has finished its own goes on with those of the others. So
// a core that is slower, or shared with another thread, does not hold up the rest.

#include "runtime/cpu/kernel.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>

#include "runtime/cpu/object.h"
#include "support/error.h"

namespace fusile::cpu {
namespace {

/// Calling a member of a bundle costs about as much as this many points do.
constexpr int64_t kPointsPerCall = 256;

/// A piece is long beside the time to claim it.
constexpr int64_t kGrainsPerPiece = 4;
constexpr int64_t kMaxPieces = 32;

/// How many pieces of one thread's share have been claimed.
struct alignas(kCacheLineBytes) Cursor {
  std::atomic<int64_t> taken = 0;
};

/// One member's part in a launch.
struct Work {
  EntryPoint entry;
  void* const* buffers;
  const int64_t* sizes;
  int64_t tasks;
  int64_t weight;
};

/// What one thread does of a launch: the shares from `begin` up to `end`, out of `shares`.
struct Share {
  int64_t begin;
  int64_t end;
  int64_t shares;
  std::byte* workspace;
  FaultDetails details = {};

  Fault run(const Work& work, int64_t first_task, int64_t end_task) {
    if (first_task == end_task) return Fault::None;
    return static_cast<Fault>(work.entry(work.buffers, work.sizes, first_task, end_task, workspace, details.data()));
  }
};

int64_t part_of(int64_t whole, int64_t numerator, int64_t denominator) {
  return static_cast<int64_t>(static_cast<__int128>(whole) * numerator / denominator);
}

Fault run_share(Share& share, std::span<const Work> members, int64_t total, int64_t bands) {
  if (members.size() == 1) {
    return share.run(members[0], first_task_of(share.begin, share.shares, members[0].tasks),
                     first_task_of(share.end, share.shares, members[0].tasks));
  }
  const int64_t start = part_of(total, bands * share.begin, share.shares);
  const int64_t stop = part_of(total, bands * share.end, share.shares);
  for (int64_t band = start / total, position = band * total; position < stop; ++band) {
    // Members that are interleaved mostly have as many tasks, and a division takes as long as a short line does.
    int64_t tasks = 0;
    int64_t first = 0;
    int64_t count = 0;
    for (const Work& member : members) {
      if (member.tasks != tasks) {
        tasks = member.tasks;
        first = tasks * band / bands;
        count = tasks * (band + 1) / bands - first;
      }
      const auto task_at = [&](int64_t edge) {
        if (edge <= position || edge >= position + member.weight) return edge <= position ? first : first + count;
        return first + part_of(count, edge - position, member.weight);
      };
      if (const Fault fault = share.run(member, task_at(start), task_at(stop)); fault != Fault::None) return fault;
      position += member.weight;
    }
  }
  return Fault::None;
}

/// Throws the error that eager does.
void raise(Fault fault, const FaultDetails& details) {
  if (fault == Fault::IndexOutOfRange)
    throw IndexError(
        text("index out of range: ", details[0], " is out of bounds for a dimension of size ", details[1]));
  if (fault == Fault::DivisionByZero) throw Error("ZeroDivisionError");
}

void share_out(const KernelImage::Launch& launch, std::span<const Work> members, Launcher& launcher) {
  int64_t total = 0;
  int64_t tasks = 0;
  int64_t most_tasks = 1;
  for (const Work& member : members) {
    total += member.weight;
    tasks += member.tasks;
    most_tasks = std::max(most_tasks, member.tasks);
  }
  const int64_t bands = launch.band == 0 ? 1 : std::clamp<int64_t>(total / launch.band, 1, most_tasks);
  const int64_t useful = std::min(tasks, total / launch.grain);
  const int64_t shares = useful > 1 ? std::min<int64_t>(useful, launcher.thread_count()) : 1;
  auto* workspace =
      static_cast<std::byte*>(launch.local_bytes > 0 ? launcher.scratch(kHost, shares * launch.local_bytes) : nullptr);
  std::atomic<Fault> first_fault = Fault::None;
  FaultDetails details{};
  const auto run = [&](int64_t begin, int64_t end, int64_t parts, int64_t thread) {
    Share share{begin, end, parts, workspace + thread * launch.local_bytes};
    const Fault fault = run_share(share, members, total, bands);
    if (Fault none = Fault::None; fault != none && first_fault.compare_exchange_strong(none, fault))
      details = share.details;
  };
  const int64_t pieces =
      std::min({kMaxPieces, divide_up(tasks, shares), total / launch.grain / shares / kGrainsPerPiece});
  if (shares == 1) {
    run(0, 1, 1, 0);
  } else if (pieces <= 1) {
    const auto run_whole = [&](int64_t begin, int64_t end) { run(begin, end, shares, begin); };
    launcher.parallel_for(shares, std::ref(run_whole));
  } else {
    std::vector<Cursor> cursors(shares);
    const auto run_pieces = [&](int64_t thread, int64_t /*end*/) {
      for (int64_t turn = 0; turn < shares; ++turn) {
        const int64_t owner = (thread + turn) % shares;
        std::atomic<int64_t>& taken = cursors[owner].taken;
        for (int64_t piece = 0; taken < pieces && (piece = taken++) < pieces;)
          run(owner * pieces + piece, owner * pieces + piece + 1, shares * pieces, thread);
      }
    };
    launcher.parallel_for(shares, std::ref(run_pieces));
  }
  raise(first_fault, details);
}

class CpuKernel final : public Kernel {
 public:
  explicit CpuKernel(KernelImage loaded) : Kernel(std::move(loaded)) {
    for (const std::string& module : image().modules) objects_.emplace_back(module);
    for (const KernelImage::Launch& launch : image().launches) {
      entries_.emplace_back();
      for (const KernelImage::Family& family : launch.families)
        entries_.back().push_back(reinterpret_cast<EntryPoint>(objects_[launch.module].function(family.function)));
    }
  }

  void run(std::span<void* const> buffers, std::span<const int64_t> sizes, Launcher& launcher) const override {
    std::vector<Work> members;
    for_each_launch(buffers, sizes, launcher, [&](size_t number, std::span<void* const> own_buffers) {
      const KernelImage::Launch& launch = image().launches[number];
      const bool is_bundle = launch.families.size() > 1 || launch.families[0].members > 1;
      std::span<const int64_t> own_sizes = sizes;
      members.clear();
      for (size_t id = 0; id < launch.families.size(); ++id) {
        const KernelImage::Family& family = launch.families[id];
        for (int member = 0; member < family.members; ++member) {
          members.push_back({entries_[number][id], own_buffers.data(), own_sizes.data(),
                             evaluate(family.tasks, own_sizes),
                             evaluate(family.weight, own_sizes) + (is_bundle ? kPointsPerCall : 0)});
          own_buffers = own_buffers.subspan(family.buffer_count);
          own_sizes = own_sizes.subspan(family.size_count);
        }
      }
      share_out(launch, members, launcher);
    });
  }

 private:
  std::vector<LoadedObject> objects_;
  std::vector<std::vector<EntryPoint>> entries_;  ///< by launch and family
};

}  // namespace

int64_t first_task_of(int64_t share, int64_t shares, int64_t tasks) {
  constexpr int64_t kStepsPerShare = 32;  // which bounds the imbalance
  if (share == 0 || share == shares) return share == 0 ? 0 : tasks;
  const auto step = std::bit_floor<uint64_t>(std::clamp<int64_t>(tasks / shares / kStepsPerShare, 1, kCacheLineBytes));
  return tasks * share / shares & -static_cast<int64_t>(step);
}

bool may_use_tiles() {
#ifdef __x86_64__
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  static const bool is_permitted = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return is_permitted;
#else
  return false;
#endif
}

std::unique_ptr<Kernel> load(KernelImage image) {
  // Another process may have compiled it.
  may_use_tiles();
  return std::make_unique<CpuKernel>(std::move(image));
}

}  // namespace fusile::cpu
