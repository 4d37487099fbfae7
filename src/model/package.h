#pragma once

#include <functional>

#include "model/gpu/device.h"
#include "model/manifest.h"
#include "model/zip.h"
#include "runtime/program.h"

namespace fusile::model {

/// Compiles a graph's text for a target, or for this processor if that is empty. The device is to run it.
using Compiler = std::function<Kernels(std::string_view graph, const std::string& target, Device device)>;

/// A model's file, loaded for one target. It never changes afterwards.
class Package {
 public:
  struct Loaded {
    const Entry& entry;
    Program program;
    /// The address of each operand that is the same in every call, and null for the others.
    std::vector<const void*> weights;
    std::vector<Handle> hoisted = {};

    /// What the program is run on. `find` gives the address of each that is read and is no weight, in order.
    std::vector<Handle> operands(Host& host, const std::function<void*(const Operand&)>& find) const;
  };

  /// With no `target`, it takes the best that this processor runs. `compile` may be empty, and is asked only for
  /// kernels that the file lacks.
  Package(const std::filesystem::path& file, std::string target, const GpuOptions& options, const Compiler& compile);
  Package(const Package&) = delete;
  Package& operator=(const Package&) = delete;

  const Manifest& manifest() const { return manifest_; }
  std::string_view manifest_text() const { return manifest_text_; }
  const std::string& target() const { return target_; }
  std::string_view weight(int64_t number) const { return weights_[number]; }
  /// Of each buffer in the state, and then of its end.
  const std::vector<int64_t>& state_offsets() const { return state_offsets_; }
  /// Null if the model is for the CPU.
  const GpuDevice* gpu() const { return gpu_.get(); }
  Device device() const { return gpu_ ? gpu_->device() : kHost; }
  bool replays_calls() const { return replays_calls_; }
  /// An empty name stands for the only one.
  const Loaded& program(const std::string& name) const;

 private:
  void choose_target();
  void find_weights();
  void upload_weights();
  Kernels kernels_of(const Entry& entry, const Compiler& compile);
  Loaded load(const Entry& entry, const Kernels& kernels) const;

  ZipArchive archive_;
  std::string_view manifest_text_;
  Manifest manifest_;
  std::string target_;
  std::vector<std::string_view> weights_;
  std::vector<int64_t> state_offsets_{0};
  std::unique_ptr<const GpuDevice> gpu_;
  bool replays_calls_;
  std::shared_ptr<void> uploaded_;
  std::vector<const void*> addresses_;  ///< of the weights, on the model's device
  std::vector<Loaded> programs_;
};

}  // namespace fusile::model
