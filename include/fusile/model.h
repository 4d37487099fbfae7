// Runs a file that `fusile.export` wrote. See docs/guide/export.md.
// Every function throws Error for a file or for arguments that make no sense.

#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "fusile/basics.h"

namespace fusile {

/// A tensor. A copy refers to the same elements.
struct Array {
  DType dtype = DType::Float32;
  std::vector<int64_t> sizes = {};
  void* data = nullptr;
  /// In elements. Row-major if there are none, as every output is.
  std::vector<int64_t> strides = {};
  /// Keeps an output's elements alive. An input needs none, but a GPU holds on to one for as long as it reads.
  std::shared_ptr<void> owner = {};
  /// Whose memory `data` points into.
  Device device = {};
};

/// Copies a row-major array from the CPU to a GPU, or back, after the earlier work of a `cudaStream_t`. It waits for
/// that.
FUSILE_EXPORT Array copy_to(Device device, const Array& array, void* stream = nullptr);

/// They apply only to a model that was exported for a GPU.
struct GpuOptions {
  int index = 0;
  /// Whether calls that repeat are replayed as CUDA graphs. No other thread may then wait for the whole device while
  /// the model is called: CUDA fails such a wait during a capture.
  bool cuda_graphs = false;
};

/// An input or an output of a program.
struct Parameter {
  std::string name;
  DType dtype;
  std::vector<int64_t> sizes;  ///< -1 where it varies
};

/// Some named programs, with their weights and one state: the buffers that they write to, such as a cache.
///
/// Any number of threads may use a Model at once. Calls that need the state take turns, so give each thread its own
/// with `fresh`. A copy shares the state. Where the file has just one program, an empty name stands for it.
///
/// On a GPU, `run` queues its work on the Environment's stream and returns. Inputs may be on the CPU or on that GPU,
/// where they must stay as they are until the stream has done the work. Outputs are on the GPU, for use on that stream.
/// All calls of one Model take turns there, whatever their streams.
class FUSILE_EXPORT Model {
 public:
  /// Takes the fastest kernels that this processor can run, or those of the `target` that is named.
  explicit Model(const std::filesystem::path& file, const std::string& target = {}, const GpuOptions& gpu = {});

  std::vector<Array> run(const std::vector<Array>& inputs, const Environment& environment = {}) const;
  std::vector<Array> run(const std::string& program, const std::vector<Array>& inputs,
                         const Environment& environment = {}) const;

  /// The same weights and kernels, with a new state as it was exported.
  Model fresh() const;
  /// Puts the state back as it was exported.
  void reset() const;
  /// Makes the random numbers of the calls that follow repeatable.
  void seed(uint64_t value) const;

  std::vector<std::string> programs() const;
  std::vector<Parameter> inputs(const std::string& program = {}) const;
  std::vector<Parameter> outputs(const std::string& program = {}) const;
  /// What the kernels were compiled for, such as "avx2" or "sm_90".
  std::string target() const;
  Device device() const;

 private:
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace fusile
