#include "backend/gpu/target.h"

#include <algorithm>
#include <limits>
#include <mutex>
#include <unordered_map>

#include "backend/gpu/printer.h"
#include "backend/gpu/schedules/choose.h"
#include "backend/gpu/schedules/horizontal/horizontal.h"
#include "backend/gpu/schedules/neighbours.h"
#include "backend/gpu/schedules/pointwise.h"
#include "backend/gpu/schedules/reduction/reduction.h"
#include "backend/gpu/schedules/scan.h"
#include "backend/gpu/schedules/transpose/transpose.h"
#include "kernel/patterns/column_totals.h"
#include "support/error.h"

namespace fusile::gpu {
namespace {

constexpr int64_t kMaxBlocks = std::numeric_limits<int32_t>::max();
/// What one more kernel on a stream costs, on the host or on the device.
constexpr double kLaunchSeconds = 3e-6;
constexpr int kAdditionsPerCycle = 128;
/// Fitted to an H200 by benchmarks/calibrate.py.
constexpr double kUncoalescedPenalty = 12;

Lowered lower(const Body& body, const Assumptions& assumptions, const Schedule& schedule) {
  if (schedule.kind == Pointwise::kKind) return lower(body, assumptions, Pointwise::from(schedule));
  if (schedule.kind == Tiles::kKind) return lower_transpose(body, assumptions, schedule);
  if (schedule.kind == Scan::kKind) return lower(body, assumptions, Scan::from(schedule));
  if (schedule.kind == Reduction::kKind) return lower(body, assumptions, Reduction::from(schedule));
  FUSILE_FAIL("no such CUDA schedule: ", schedule);
}

/// For Nsight, such as "_max_exp_add". Equal groups share a kernel, so it cannot be named after the user's operators.
std::string name_suffix(const Body& body) {
  constexpr size_t kMaxWords = 5;
  std::vector<std::string_view> words;
  for (const Term& term : body.terms) {
    const auto* apply = term.as<term::Apply>();
    const auto* reduce = term.as<term::Reduce>();
    const ScalarOp op = reduce != nullptr ? reduce->combine : apply != nullptr ? precise(apply->op) : ScalarOp::Copy;
    if (op > ScalarOp::Select && words.size() < kMaxWords && std::ranges::count(words, info(op).name) == 0)
      words.push_back(info(op).name);
  }
  return words.empty() ? "" : "_" + join(words, "_");
}

class CudaKernel final : public Kernel {
 public:
  CudaKernel(Device device, const Lowered& lowered, std::string source, Module module)
      : device_(device), scratch_bytes_(lowered.scratch_bytes), source_(std::move(source)), module_(std::move(module)) {
    for (const Launch& launch : lowered.launches) grids_.push_back({launch.blocks, launch.threads});
  }

  void run(std::span<void* const> buffers, std::span<const int64_t> sizes, Launcher& launcher) const override {
    std::vector<void*> scratch;
    for (const Expr& bytes : scratch_bytes_) scratch.push_back(launcher.scratch(device_, evaluate(bytes, sizes)));

    // The driver only reads through these.
    std::vector<void*> arguments;
    arguments.reserve(buffers.size() + scratch.size() + sizes.size());
    for (void* const& buffer : buffers) arguments.push_back(const_cast<void**>(&buffer));
    for (void*& buffer : scratch) arguments.push_back(&buffer);
    for (const int64_t& size : sizes) arguments.push_back(const_cast<int64_t*>(&size));

    void* stream = launcher.stream(device_);
    for (int entry = 0; entry < grids_.size(); ++entry) {
      start(module_, entry, evaluate(grids_[entry].blocks, sizes), grids_[entry].threads, arguments.data(), stream);
    }
  }

  const std::string& source() const override { return source_; }

 private:
  struct Grid {
    Expr blocks;
    int threads;
  };
  Device device_;
  std::vector<Grid> grids_;
  std::vector<Expr> scratch_bytes_;
  std::string source_;
  Module module_;
};

class Backend final : public Target {
 public:
  Backend(const GpuInfo& gpu, Loader load)
      : gpu_(gpu),
        hardware_(text("sm_", gpu.architecture, " GPU with ", gpu.multiprocessors, " multiprocessors and ",
                       static_cast<int64_t>(gpu.bytes_per_second / 1e9), " GB/s")),
        load_(std::move(load)) {}

  TargetInfo info() const override {
    return {.launch_seconds = kLaunchSeconds,
            .bytes_per_second = gpu_.bytes_per_second,
            .additions_per_second = gpu_.cycles_per_second * gpu_.multiprocessors * kAdditionsPerCycle,
            .wide_alignment = kWidestAccess,
            .narrows_indices = true,
            .uncoalesced_penalty = kUncoalescedPenalty,
            .hardware = hardware_};
  }

  Schedule choose(const Body& body, const Assumptions& assumptions) const override {
    return choose_schedule(body, assumptions, gpu_);
  }

  std::vector<Schedule> alternatives(const Body& body, const Assumptions& /*assumptions*/) const override {
    return alternative_schedules(body, gpu_);
  }

  std::vector<Schedule> neighbours(const Body& body, const Assumptions& assumptions,
                                   const Schedule& schedule) const override {
    return neighbours_of(body, assumptions, schedule, gpu_);
  }

  std::unique_ptr<Kernel> compile(const Body& body, const Assumptions& assumptions,
                                  const Schedule& schedule) const override {
    Lowered lowered = lower(body, assumptions_for_parts(body, assumptions, info()), schedule);
    for (Launch& launch : lowered.launches) launch.name += name_suffix(body);
    std::string source = print(lowered.launches);
    std::vector<Entry> entries;
    for (const Launch& launch : lowered.launches) {
      entries.push_back({launch.name, dynamic_shared_bytes(launch)});
      FUSILE_CHECK(launch.cluster == 1 || gpu_.has_clusters, schedule);
    }
    Module module = load_once(source, entries);
    auto kernel = std::make_unique<CudaKernel>(body.device, lowered, std::move(source), std::move(module));
    if (!body.totals_columns()) return kernel;
    return with_column_totals(std::move(kernel), body, assumptions,
                              schedule.knobs.at("blocks") * schedule.knobs.at("teams"), *this);
  }

  std::vector<Schedule> bundle_schedules(const Bundle& bundle) const override {
    return gpu::bundle_schedules(bundle, gpu_);
  }

  std::unique_ptr<Kernel> compile_bundle(const Bundle& bundle, std::span<const Assumptions> assumptions,
                                         const Schedule& schedule) const override {
    return gpu::compile_bundle(bundle, assumptions, schedule, gpu_, std::bind_front(&Backend::load_once, this));
  }

 private:
  /// Equal sources share their code, for as long as any kernel holds it.
  Module load_once(const std::string& source, const std::vector<Entry>& entries) const {
    if (entries.empty()) return {};
    std::string key = source;
    for (const Entry& entry : entries) {
      FUSILE_CHECK(entry.dynamic_shared_bytes <= gpu_.shared_bytes, entry.name);
      key += text(' ', entry.dynamic_shared_bytes);
    }
    const std::shared_ptr<Loaded> loaded = find_or_add(key);
    const std::lock_guard lock(loaded->mutex);
    if (!loaded->module) loaded->module = load_(source, entries);
    return [loaded](auto... arguments) { loaded->module(arguments...); };
  }

  struct Loaded {
    std::mutex mutex;
    Module module;
  };

  std::shared_ptr<Loaded> find_or_add(const std::string& key) const {
    const std::lock_guard lock(mutex_);
    std::shared_ptr<Loaded> loaded = loaded_[key].lock();
    if (loaded) return loaded;
    std::erase_if(loaded_, [](const auto& entry) { return entry.second.expired(); });
    loaded_[key] = loaded = std::make_shared<Loaded>();
    return loaded;
  }

  GpuInfo gpu_;
  std::string hardware_;
  Loader load_;
  mutable std::mutex mutex_;
  mutable std::unordered_map<std::string, std::weak_ptr<Loaded>> loaded_;
};

}  // namespace

void start(const Module& module, int entry, int64_t blocks, int threads, void** arguments, void* stream) {
  if (blocks > kMaxBlocks) throw Error(text("A kernel needs ", blocks, " blocks, more than CUDA can launch"));
  if (blocks > 0) module(entry, blocks, threads, arguments, stream);
}

std::shared_ptr<const Target> make_backend(const GpuInfo& gpu, Loader load) {
  return std::make_shared<Backend>(gpu, std::move(load));
}

}  // namespace fusile::gpu
