#pragma once

#include <functional>
#include <memory>
#include <span>

#include "runtime/image.h"

namespace fusile {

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
  /// Asked just before each launch on a GPU: whether no unfinished work can be writing these buffers of the kernel.
  virtual bool are_settled(Device /*device*/, std::span<const int> /*buffers*/) { return false; }
};

/// An image that its device has loaded. It may run on many threads at once.
class Kernel {
 public:
  explicit Kernel(KernelImage image) : image_(std::move(image)) {}
  virtual ~Kernel() = default;

  /// Throws IndexError or Error if a CPU kernel faults.
  virtual void run(std::span<void* const> buffers, std::span<const int64_t> sizes, Launcher& launcher) const = 0;
  const KernelImage& image() const { return image_; }

 protected:
  /// Finds the scratch memory, and calls `start(number, buffers)` for each launch.
  void for_each_launch(std::span<void* const> buffers, std::span<const int64_t> sizes, Launcher& launcher,
                       const auto& start) const {
    std::vector<void*> with_scratch;
    if (!image_.scratch_bytes.empty()) {
      with_scratch.assign(buffers.begin(), buffers.end());
      for (const Expr& bytes : image_.scratch_bytes)
        with_scratch.push_back(launcher.scratch(image_.device, evaluate(bytes, sizes)));
      buffers = with_scratch;
    }
    for (size_t number = 0; number < image_.launches.size(); ++number) {
      std::vector<void*> own;
      for (const int position : image_.launches[number].buffers) own.push_back(buffers[position]);
      start(number, own.empty() ? buffers : own);
    }
  }

 private:
  KernelImage image_;
};

/// Loads an image onto its device in this machine.
std::unique_ptr<Kernel> load_kernel(KernelImage image);

}  // namespace fusile
