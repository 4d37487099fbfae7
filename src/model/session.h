#pragma once

#include <unistd.h>

#include <atomic>
#include <mutex>

#include "fusile/model.h"
#include "model/gpu/runner.h"

namespace fusile::model {

/// A child of `fork` gets an Error if its parent held this, where it would wait for ever for a half-written state.
class StateMutex {
 public:
  void lock();
  void unlock();

 private:
  std::mutex mutex_;
  std::atomic<int> users_ = 0;
  std::atomic<pid_t> process_ = 0;
};

/// A package with one state. It may be used from many threads at once.
class Session {
 public:
  explicit Session(std::shared_ptr<const Package> package);

  std::vector<Array> run(const std::string& name, std::span<const Array> inputs, const Environment& environment);
  void reset();
  void seed(uint64_t value);
  const std::shared_ptr<const Package>& package() const { return package_; }

 private:
  std::vector<uint64_t> draw_seeds(int64_t count);
  std::vector<Array> run_on_cpu(const Package::Loaded& loaded, std::span<const Array> inputs,
                                std::vector<int64_t> sizes, const Environment& environment);

  std::shared_ptr<const Package> package_;
  StateMutex state_mutex_;
  Mapping state_;                   ///< of a model for the CPU
  std::unique_ptr<GpuRunner> gpu_;  ///< of any other
  std::atomic<uint64_t> next_seed_ = 0;
};

}  // namespace fusile::model
