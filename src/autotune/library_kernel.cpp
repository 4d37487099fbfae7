#include "autotune/library_kernel.h"

#include <algorithm>

namespace fusile::autotune {
namespace {

class LibraryKernel final : public Kernel {
 public:
  LibraryKernel(Plan::CallStep step, Host& host) : step_(std::move(step)), host_(host) {
    for (const Place& place : buffers_of(step_))
      tensors_.push_back({hinted(place.sizes), hinted(place.layout.strides)});
  }

  void run(std::span<void* const> buffers, std::span<const int64_t> /*sizes*/, Launcher& /*launcher*/) const override {
    std::vector<Handle> operands;
    std::vector<Handle> results(1);
    for (size_t i = 0; i < buffers.size(); ++i) {
      (i < step_.operands.size() ? operands.emplace_back() : results[0]) =
          host_.wrap(buffers[i], {DType::Float32, tensors_[i].sizes, tensors_[i].strides});
    }
    step_.call.callee->run(host_, operands, results, {});
  }

  const std::string& source() const override { return step_.call.name; }

 private:
  struct Tensor {
    std::vector<int64_t> sizes;
    std::vector<int64_t> strides;
  };

  Plan::CallStep step_;
  Host& host_;
  std::vector<Tensor> tensors_;
};

}  // namespace

bool is_safe_to_time(const Plan::CallStep& step) {
  const auto is_float32 = [](const Place& place) { return place.dtype == DType::Float32; };
  return !step.call.has_effects && step.call.sizes_read.empty() && step.call.sizes_bound.empty() &&
         step.call.callee != nullptr && step.call.callee->traits().result_count == 1 && step.results.size() == 1 &&
         std::ranges::all_of(buffers_of(step), is_float32);
}

std::vector<Place> buffers_of(const Plan::CallStep& step) {
  std::vector<Place> buffers = step.operands;
  if (step.call.fills_result) buffers.push_back(step.results[0].place);
  return buffers;
}

std::unique_ptr<Kernel> as_kernel(Plan::CallStep step, Host& host) {
  return std::make_unique<LibraryKernel>(std::move(step), host);
}

}  // namespace fusile::autotune
