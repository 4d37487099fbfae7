#pragma once

#include <deque>
#include <list>
#include <mutex>
#include <thread>

#include "frontend/torch/cuda_graphs/recording.h"

namespace fusile::torch {

/// Decides, call by call, whether a program runs normally, is recorded as a CUDA graph, or is replayed.
///
/// A recording has every address built in. An input is taken to stay where it is, as a parameter does, and is checked
/// on each call. One that has moved twice is copied into a buffer from then on. A call is recorded when its sizes and
/// addresses come for the second time, so the first run compiles variants and warms libraries up.
class Replayer {
 public:
  /// There is no obstacle to capturing the program, which outlives this.
  Replayer(const CompiledProgram& program, Signature signature, Device device, bool is_backward);

  /// Returns the outputs, or nothing if the call is to run normally.
  std::optional<std::vector<nb::object>> replay(const std::vector<nb::object>& arguments,
                                                std::span<const Handle> inputs, std::vector<int64_t>& sizes);

 private:
  /// The address of each tensor, or 0 if it is copied; then the stream, and whether inference mode is on.
  using Key = std::vector<uintptr_t>;
  /// What is known of the calls with one set of sizes.
  struct History {
    Key addresses;
    std::vector<int> moves;
    std::deque<Key> seen = {};
    std::set<std::thread::id> threads = {};
    std::list<std::pair<Key, Recording>> recordings = {};
    int made = 0;
  };

  const Recording* find_recording(const std::vector<nb::object>& arguments, std::span<const RawTensor> tensors,
                                  const std::vector<int64_t>& sizes, uintptr_t stream);
  std::vector<size_t> inputs_to_copy(History& history, const Key& addresses,
                                     std::span<const nb::object> arguments) const;
  /// Warns once for each reason.
  const Recording* decline(const std::string& reason);

  const CompiledProgram& program_;
  Signature signature_;
  Device device_;
  bool is_backward_;
  std::set<size_t> pinned_;
  nb::object python_device_ = to_python(device_);
  nb::object current_stream_ = pytorch_helper("capture", "current_stream");
  nb::object is_inference_mode_ = nb::module_::import_("torch").attr("is_inference_mode_enabled");
  std::mutex mutex_;
  std::map<std::vector<int64_t>, History> histories_;
  std::set<std::string> told_;
};

}  // namespace fusile::torch
