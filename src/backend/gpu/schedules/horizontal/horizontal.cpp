#include "backend/gpu/schedules/horizontal/horizontal.h"

#include <algorithm>
#include <bit>

#include "backend/gpu/printer.h"
#include "backend/gpu/schedules/choose.h"
#include "backend/gpu/schedules/horizontal/interleaved_columns.h"
#include "backend/gpu/schedules/horizontal/table.h"
#include "backend/gpu/schedules/pointwise.h"
#include "backend/gpu/schedules/reduction/choose.h"
#include "backend/gpu/schedules/transpose/transpose.h"
#include "kernel/patterns/accesses.h"
#include "kernel/patterns/axis_order.h"
#include "support/error.h"
#include "support/text.h"

namespace fusile::gpu {
namespace {

constexpr const char* kName = "fusile_horizontal";
/// What a thread should be waiting for. It is more than in a plain kernel, since looking up the member takes time too.
constexpr int kBundleBytesInFlight = 64;

struct Family {
  int members;
  size_t buffer_count;
  size_t size_count;
  Expr units;
  Expr bands;
};

class BundleKernel final : public Kernel {
 public:
  BundleKernel(Device device, std::vector<Family> families, size_t words, int threads, bool interleaved,
               std::string source, Module module)
      : device_(device),
        families_(std::move(families)),
        words_(words),
        threads_(threads),
        interleaved_(interleaved),
        source_(std::move(source)),
        module_(std::move(module)) {}

  void run(std::span<void* const> buffers, std::span<const int64_t> sizes, Launcher& launcher) const override {
    Table table(words_);
    int64_t bands = 0;
    const auto launch = [&] {
      void* argument = table.data();
      const int64_t blocks = interleaved_ ? (table.units() * bands + threads_ - 1) / threads_ : table.units();
      start(module_, 0, blocks, threads_, &argument, launcher.stream(device_));
    };
    for (size_t id = 0; id < families_.size(); ++id) {
      const Family& family = families_[id];
      for (int member = 0; member < family.members; ++member) {
        if (!table.has_room(family.buffer_count + family.size_count)) {
          launch();
          table = Table(words_);
        }
        const int64_t units = evaluate(family.units, sizes);
        if (units > 0) table.add(id, units, buffers.first(family.buffer_count), sizes.first(family.size_count));
        bands = std::max(bands, evaluate(family.bands, sizes));
        buffers = buffers.subspan(family.buffer_count);
        sizes = sizes.subspan(family.size_count);
      }
    }
    launch();
  }

  const std::string& source() const override { return source_; }

 private:
  Device device_;
  std::vector<Family> families_;
  size_t words_;
  int threads_;
  bool interleaved_;
  std::string source_;
  Module module_;
};

size_t argument_count(const Body& body) { return body.buffers.size() + body.sizes.size(); }

/// Enough steps to keep memory busy. Heavy arithmetic does that with fewer, and would take NVRTC long with more.
int unroll_of(const Body& body, int lanes, int64_t most) {
  constexpr double kMaxWorkPerThread = 512;
  const double work = lanes * total_work(body) / std::max(1.0, point_count(body, ~AxisSet{0}));
  int steps = steps_in_flight(body, lanes, kBundleBytesInFlight, static_cast<int>(most));
  while (steps > 1 && steps * work > kMaxWorkPerThread) steps /= 2;
  return steps;
}

/// A transpose, if the body is one that is worth tiling.
Schedule tiles_for(const Body& body, const Assumptions& assumptions, const GpuInfo& gpu) {
  return tiled_or({}, body,
                  [&](const Transposition& found) { return choose_transpose(body, assumptions, gpu, found); });
}

/// The family as a transpose, if its tiles fit the shared memory that is left. Families do not share theirs.
std::optional<Launch> lower_tiled(const Body& body, const Assumptions& assumptions, const Schedule& schedule,
                                  const GpuInfo& gpu, int64_t& shared_bytes) {
  Schedule tiled = tiles_for(body, assumptions, gpu);
  if (tiled.kind != Tiles::kKind || schedule.knobs.at("abreast") != 0 || schedule.knobs.at("threads") < kTiledThreads)
    return {};
  tiled.knobs["threads"] = schedule.knobs.at("threads");
  Launch launch = lower_transpose(body, assumptions, tiled).launches[0];
  int64_t needed = 0;
  for (const Code::Buffer& buffer : launch.code.buffers) {
    if (buffer.space == Code::Buffer::Space::Shared)
      needed += buffer.elements * byte_size(buffer.dtype) + kWidestAccess;
  }
  if (needed > shared_bytes) return {};
  shared_bytes -= needed;
  return launch;
}

/// The family's function, and how many units a member takes up.
std::pair<Launch, Expr> lower_member(const Body& body, const Assumptions& assumptions, const Schedule& schedule,
                                     const GpuInfo& gpu) {
  if (schedule.knob("abreast") != 0) {
    const OutputOrder order = order_by_output(body);
    int lanes = widest_lanes(body, assumptions, order.columns, schedule.knob("lanes"));
    while (!exact_div(order.row_length, lanes)) lanes /= 2;
    const int unroll = unroll_of(body, lanes, schedule.knob("unroll"));
    const int trips = std::max(1, schedule.knob("band") / unroll);
    return {lower(body, assumptions, InterleavedColumns{lanes, unroll, trips}), floor_div(order.row_length, lanes)};
  }
  Lowered lowered;
  if (body.has_reduction()) {
    const std::vector<Schedule> others = alternative_reductions(body, gpu);
    const int64_t choice = schedule.knobs.at("reduction");
    Reduction how =
        choice == 0 ? choose_reduction(body, assumptions, gpu) : Reduction::from(others[(choice - 1) % others.size()]);
    how.split = 1;
    lowered = lower(body, assumptions, how);
  } else {
    const int lanes = widest_lanes(body, assumptions, memory_order(body), schedule.knob("lanes"));
    lowered = lower(body, assumptions,
                    Pointwise{schedule.knob("threads"), lanes, unroll_of(body, lanes, schedule.knob("unroll"))});
  }
  return {lowered.launches.at(0), lowered.launches[0].blocks};
}

}  // namespace

std::vector<Schedule> bundle_schedules(const Bundle& bundle, const GpuInfo& gpu) {
  size_t members = 0;
  size_t arguments = 0;
  size_t longest = 0;
  int64_t points = 0;
  int64_t tiled_points = 0;
  bool is_pointwise = true;
  for (const auto& [body, count] : bundle.families) {
    members += count;
    arguments += count * argument_count(body);
    longest = std::max(longest, argument_count(body));
    points += count * body.points().hint();
    is_pointwise &= body.is_pointwise();
    const Assumptions unaligned{std::vector(body.buffers.size(), 1)};
    if (tiles_for(body, unaligned, gpu).kind == Tiles::kKind) tiled_points += count * body.points().hint();
  }
  const auto schedule_of = [&](bool side_by_side, int threads, int lanes, int64_t unroll, int64_t band, size_t words) {
    const auto table_words = static_cast<int64_t>(std::min(words, gpu.parameter_bytes / sizeof(int64_t)));
    return Schedule{std::string(Bundle::kKind),
                    {{"abreast", side_by_side && is_pointwise},
                     {"threads", threads},
                     {"lanes", lanes},
                     {"unroll", unroll},
                     {"band", band},
                     {"table_words", table_words},
                     {"reduction", 0}}};
  };
  // Threads take more steps only once they queue for the device.
  const auto steps = static_cast<int64_t>(std::bit_ceil<uint64_t>(points / gpu.resident_threads() / 16 + 1));
  // Only members that have blocks of their own can be tiled.
  const bool has_tiles = tiled_points > points / 8;
  const bool interleaved = bundle.interleaved && !has_tiles;
  const int64_t unroll = std::min<int64_t>(steps, interleaved ? 16 : 4);
  const size_t words = Table::words_for(members, arguments);
  std::vector schedules{
      schedule_of(interleaved, interleaved || has_tiles ? kTiledThreads : 128, 8, unroll, unroll, words),
      schedule_of(true, 32, 2, 2, 6, words), schedule_of(false, 8, 4, 1, 1, Table::words_for(2, 2 * longest))};
  // Reductions can also have each of the schedules that one would be tried with alone, counted from 1.
  if (const Body& body = bundle.families[0].body; body.has_reduction()) {
    for (auto choice = std::ssize(alternative_reductions(body, gpu)); choice > 0; --choice)
      schedules.emplace_back(Schedule(schedules[0])).knobs["reduction"] = choice;
  }
  return schedules;
}

std::unique_ptr<Kernel> compile_bundle(const Bundle& bundle, std::span<const Assumptions> assumptions,
                                       const Schedule& schedule, const GpuInfo& gpu, const Loader& load) {
  const bool interleaved = schedule.knobs.at("abreast") != 0;
  int64_t shared_bytes = kMaxSharedBytes;
  std::vector<Launch> functions;
  std::vector<Family> families;
  for (const auto& [body, members] : bundle.families) {
    const Assumptions& own = assumptions[families.size()];
    const std::optional<Launch> tiled = lower_tiled(body, own, schedule, gpu, shared_bytes);
    const auto [function, units] = tiled ? std::pair(*tiled, tiled->blocks) : lower_member(body, own, schedule, gpu);
    functions.push_back(function);
    functions.back().name = text("family", families.size());
    families.push_back({members, body.buffers.size(), body.sizes.size(), units, interleaved ? function.blocks : 0});
  }
  const int threads = interleaved ? schedule.knob("threads") : functions[0].threads;
  const size_t words = schedule.knobs.at("table_words");
  Entry entry{kName};
  for (const Launch& function : functions) {
    FUSILE_CHECK((interleaved || function.threads == threads) && function.cluster == functions[0].cluster, schedule);
    entry.dynamic_shared_bytes = std::max(entry.dynamic_shared_bytes, dynamic_shared_bytes(function));
  }
  std::string source =
      print(functions, Linkage::Inline) + Table::print_kernel(kName, functions, words, threads, interleaved);
  Module module = load(source, {entry});
  return std::make_unique<BundleKernel>(bundle.families[0].body.device, std::move(families), words, threads,
                                        interleaved, std::move(source), std::move(module));
}

}  // namespace fusile::gpu
