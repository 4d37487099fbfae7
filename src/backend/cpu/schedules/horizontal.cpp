#include "backend/cpu/schedules/horizontal.h"

#include <algorithm>

#include "backend/cpu/executable.h"
#include "backend/cpu/schedules/choose.h"
#include "backend/cpu/schedules/transpose/transpose.h"

namespace fusile::cpu {
namespace {

/// A band should stay in the first-level cache while the members fill it, and be written nearly in order.
constexpr int64_t kBandPoints = 1 << 12;
/// Members with shorter lines need many of them to pay for a call, so their band only stays in the second-level cache.
constexpr int64_t kShortLine = 16;
constexpr int64_t kBandPointsForShortLines = 1 << 15;
/// Neighbours share the cache lines at the ends of shorter lines too often for stores to bypass the caches.
constexpr int64_t kMinStreamedLine = 1024;
/// In shorter lines, too many of the widest vectors would be masked or straddle cache lines.
constexpr int64_t kMinWideLine = 128;
/// Calling a member costs about as much as this many points do.
constexpr int64_t kPointsPerCall = 256;

class BundleKernel final : public Kernel {
 public:
  BundleKernel(const Bundle& bundle, const std::vector<Launch>& launches, const Schedule& schedule,
               const CpuInfo& processor)
      : executable_(launches, processor), grain_(schedule.knobs.at("grain")), band_(schedule.knobs.at("band")) {
    Member next{};
    for (const auto& [body, count] : bundle.families) {
      for (int i = 0; i < count; ++i) {
        members_.push_back(next);
        next.first_buffer += body.buffers.size();
        next.first_size += body.sizes.size();
      }
      ++next.family;
    }
  }

  void run(std::span<void* const> buffers, std::span<const int64_t> sizes, Launcher& launcher) const override {
    std::vector<Work> work;
    work.reserve(members_.size());
    int64_t total = 0;
    int64_t most_tasks = 1;
    for (const Member& member : members_) {
      const Executable::Function& function = executable_.functions()[member.family];
      const std::span<const int64_t> own_sizes = sizes.subspan(member.first_size);
      const int64_t weight = evaluate(function.points, own_sizes) + kPointsPerCall;
      work.push_back({function.entry, &buffers[member.first_buffer], own_sizes.data(),
                      evaluate(function.tasks, own_sizes), weight});
      total += weight;
      most_tasks = std::max(most_tasks, work.back().tasks);
    }
    const int64_t bands = band_ == 0 ? 1 : std::clamp<int64_t>(total / band_, 1, most_tasks);
    share_out(total / grain_, executable_.workspace_bytes(), launcher,
              [&](Share& share) { return run_share(share, work, total, bands); });
  }

  const std::string& source() const override { return executable_.source(); }

 private:
  struct Member {
    size_t family;
    size_t first_buffer;
    size_t first_size;
  };
  struct Work {
    EntryPoint entry;
    void* const* buffers;
    const int64_t* sizes;
    int64_t tasks;
    int64_t weight;
  };

  /// All work lies on one line, band by band, and in each band every member takes up its weight.
  static Fault run_share(Share& share, std::span<const Work> work, int64_t total, int64_t bands) {
    const auto start_of = [&](int64_t number) {
      return static_cast<int64_t>(static_cast<__int128>(bands) * total * number / share.shares);
    };
    const int64_t start = start_of(share.begin);
    const int64_t stop = start_of(share.end);
    for (int64_t band = start / total, position = band * total; position < stop; ++band) {
      // Members that are interleaved mostly have as many tasks, and a division takes as long as a short line does.
      int64_t tasks = 0;
      int64_t first = 0;
      int64_t count = 0;
      for (const Work& member : work) {
        if (member.tasks != tasks) {
          tasks = member.tasks;
          first = tasks * band / bands;
          count = tasks * (band + 1) / bands - first;
        }
        const auto task_at = [&](int64_t edge) {
          if (edge <= position || edge >= position + member.weight) return edge <= position ? first : first + count;
          return first + static_cast<int64_t>(static_cast<__int128>(count) * (edge - position) / member.weight);
        };
        const int64_t from = task_at(start);
        const int64_t to = task_at(stop);
        const Fault fault = from < to ? share.run(member.entry, member.buffers, member.sizes, from, to) : Fault::None;
        if (fault != Fault::None) return fault;
        position += member.weight;
      }
    }
    return Fault::None;
  }

  Executable executable_;
  std::vector<Member> members_;
  int64_t grain_;
  int64_t band_;
};

Schedule schedule_of(int64_t lanes, int64_t grain, bool stream, int64_t band) {
  return {std::string(Bundle::kKind), {{"lanes", lanes}, {"grain", grain}, {"stream", stream}, {"band", band}}};
}

/// Roughly, since only the largest member of each family is known.
int64_t hinted_points(const Bundle& bundle) {
  int64_t points = 0;
  for (const auto& [body, members] : bundle.families) points += body.points().hint() * members;
  return points;
}

}  // namespace

std::vector<Schedule> bundle_schedules(const Bundle& bundle, int lanes) {
  const auto points_of = [](const Bundle::Family& family) { return family.body.points().hint() * family.members; };
  const Bundle::Family& heaviest = *std::ranges::max_element(bundle.families, {}, points_of);
  const int64_t line_length = order_by_output(heaviest.body).row_length.hint();
  const bool stream = line_length >= kMinStreamedLine && streams(heaviest.body, line_length, heaviest.members);
  const int64_t band = line_length < kShortLine ? kBandPointsForShortLines : kBandPoints;
  return {schedule_of(bundle.interleaved && line_length < kMinWideLine ? std::min(lanes, 8) : lanes,
                      grain_of(heaviest.body, lanes), stream, bundle.interleaved ? band : 0),
          schedule_of(4, 1, false, 0), schedule_of(8, 100, true, 300)};
}

std::unique_ptr<Kernel> compile_bundle(const Bundle& bundle, std::span<const Assumptions> assumptions,
                                       const Schedule& schedule, const CpuInfo& processor) {
  const int64_t bands = schedule.knobs.at("band") == 0 ? 1 : hinted_points(bundle) / schedule.knobs.at("band") + 1;
  std::vector<Launch> launches;
  for (size_t family = 0; family < assumptions.size(); ++family) {
    const Body& body = bundle.families[family].body;
    const auto lanes = static_cast<int>(schedule.knobs.at("lanes"));
    const Schedule tiled =
        tiled_or({}, body, [&](const Transposition& found) { return choose_transpose(body, found, lanes); });
    if (tiled.kind == Tiles::kKind) {
      launches.push_back(lower_transpose(body, assumptions[family], tiled).launches[0]);
      continue;
    }
    Knobs knobs = choose_knobs(body, lanes);
    knobs.splits = 1;
    if (body.is_pointwise()) {
      knobs.stream = schedule.knobs.at("stream");
      knobs.prefetch_below = bands > 1 && knobs.stream == 0 ? 1 : 0;
      if (bands == 1)
        knobs.prefetch =
            prefetch_distance(body, order_by_output(body).row_length.hint(), bundle.families[family].members);
      // No tile should reach into the next band.
      if (bands > 1) knobs.rows = std::clamp<int64_t>(order_by_output(body).row_count.hint() / bands, 1, knobs.rows);
    }
    launches.push_back(
        (body.is_pointwise() ? lower_pointwise : lower_reduction)(body, assumptions[family], knobs).launches[0]);
  }
  return std::make_unique<BundleKernel>(bundle, launches, schedule, processor);
}

}  // namespace fusile::cpu
