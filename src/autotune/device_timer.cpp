#include <algorithm>
#include <chrono>

#include "autotune/benchmark_inputs.h"
#include "autotune/library_call.h"
#include "autotune/timer.h"
#include "support/error.h"

namespace fusile::autotune {
namespace {

/// A sample of the slower side lasts about this long, which dwarfs reading the clock and waiting for a GPU.
constexpr double kSampleSeconds = 1e-3;
constexpr int64_t kMaxRepeats = 1000;
/// About what a program spends on a step besides its kernel: finding memory, and checking the variant's assumptions.
constexpr double kStepSeconds = 2e-7;

std::string code_of(const TimedKernel& call) { return text(call.id, ' ', call.changes); }

/// A GPU that fails an assertion is lost to the process, so no index that made-up data leads to may be a fault.
Runnable compile_without_faults(const TimedKernel& call, Host& host) {
  Instance instance = *call.instance;
  const Schedule schedule = instance.schedule(call.changes).value();
  for (Bundle::Family& family : instance.bundle.families) {
    for (Term& term : family.body.terms) {
      if (auto* check = std::get_if<term::CheckedIndex>(&term.op)) check->faults = false;
    }
  }
  return [kernel = std::shared_ptr(instance.build(schedule)), &host](auto buffers, auto sizes) {
    kernel->run(buffers, sizes, host);
  };
}

class DeviceTimer final : public Timer {
 public:
  explicit DeviceTimer(Host& host) : host_(host), inputs_(host) {}

  void prepare(std::span<const Comparison> comparisons, const Interruption& interruption) override {
    std::vector<std::pair<const TimedKernel*, Compiled*>> missing;
    for (const Comparison& comparison : comparisons) {
      for (const Candidate& side : comparison) {
        for (const TimedKernel& call : side.calls) {
          const auto [entry, is_new] = compiled_.try_emplace(code_of(call));
          if (is_new) missing.emplace_back(&call, &entry->second);
        }
      }
    }
    const auto compile = [&](size_t number) {
      const auto [call, compiled] = missing[number];
      try {
        compiled->kernel =
            call->library != nullptr ? as_runnable(*call->library, host_) : compile_without_faults(*call, host_);
      } catch (const std::exception& failure) {
        compiled->failure = failure.what();
      }
    };
    run_in_parallel(missing.size(), compile, interruption);
  }

  Sampler start(const Comparison& comparison) override {
    std::array<std::vector<BenchmarkInputs::Pointers>, 2> pointers = inputs_.provide(comparison);
    double slower_seconds = 0;
    for (const int side : {0, 1}) {
      Runner& runner = runners_[side] = {.side = &comparison[side], .pointers = std::move(pointers[side])};
      for (const TimedKernel& call : comparison[side].calls) {
        const auto& [kernel, failure] = compiled_.at(code_of(call));
        if (kernel == nullptr) throw Error(failure);
        runner.kernels.push_back(kernel);
      }
      // A GPU that has been idle takes more than one run to wake up.
      slower_seconds = std::max(slower_seconds, std::min({time(runner, 1), time(runner, 1), time(runner, 1)}));
    }
    // Both sides repeat equally often, or the wait at the end of a sample would weigh more on one of them.
    const int64_t repeats = std::min(static_cast<int64_t>(kSampleSeconds / slower_seconds) + 1, kMaxRepeats);
    return [this, repeats](int side) {
      // The first run pays for what the other side left in the caches.
      time(runners_[side], 1);
      return time(runners_[side], repeats);
    };
  }

 private:
  struct Compiled {
    Runnable kernel;
    std::string failure;
  };
  struct Runner {
    const Candidate* side = nullptr;
    std::vector<BenchmarkInputs::Pointers> pointers;
    std::vector<Runnable> kernels = {};
    size_t runs = 0;
  };

  void run(Runner& runner) {
    const std::vector<TimedKernel>& calls = runner.side->calls;
    const int64_t rounds = std::ranges::max_element(calls, {}, &TimedKernel::count)->count();
    const BenchmarkInputs::Pointers& pointers = runner.pointers[runner.runs++ % runner.pointers.size()];
    for (int64_t round = 0; round < rounds; ++round) {
      for (size_t i = 0; i < calls.size(); ++i) {
        if (round >= calls[i].count()) continue;
        runner.kernels[i](pointers[i][round], calls[i].sizes);
        host_.release_scratch();
      }
    }
  }

  double time(Runner& runner, int64_t repeats) {
    std::vector<Device> devices;
    double step_seconds = 0;
    for (const TimedKernel& call : runner.side->calls) {
      step_seconds += kStepSeconds * static_cast<double>(call.count());
      const Device device = call.library != nullptr ? kHost : call.instance->bundle.body().device;
      if (std::ranges::find(devices, device) == devices.end()) devices.push_back(device);
    }
    const auto start = std::chrono::steady_clock::now();
    for (int64_t repeat = 0; repeat < repeats; ++repeat) run(runner);
    for (const Device device : devices) host_.wait_for(device);
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    return elapsed.count() / static_cast<double>(repeats) + step_seconds;
  }

  Host& host_;
  BenchmarkInputs inputs_;
  std::map<std::string, Compiled> compiled_;
  std::array<Runner, 2> runners_;
};

}  // namespace

std::unique_ptr<Timer> make_device_timer(Host& host) { return std::make_unique<DeviceTimer>(host); }

}  // namespace fusile::autotune
