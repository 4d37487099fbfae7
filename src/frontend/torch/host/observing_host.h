#pragma once

#include <chrono>

#include "frontend/torch/host/host.h"
#include "frontend/torch/python.h"

namespace fusile::torch {

/// What one call is asked to show.
struct Observation {
  std::vector<Device> devices;
  nb::handle inspect;           ///< None, or a function of a step, a probe and its tensor
  std::vector<double> seconds;  ///< by step
};

/// Runs one step at a time, even on a GPU.
class ObservingHost final : public TorchHost {
 public:
  explicit ObservingHost(Observation& observation) : TorchHost(false), observation_(observation) {}

  Handle begin_step(size_t number, const std::string& name) override;
  void inspect(size_t step, int probe, const Handle& tensor) override;

 private:
  std::chrono::steady_clock::time_point once_idle();

  Observation& observation_;
  size_t step_ = 0;
  std::chrono::steady_clock::time_point start_;
};

}  // namespace fusile::torch
