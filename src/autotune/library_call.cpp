#include "autotune/library_call.h"

#include <algorithm>

namespace fusile::autotune {

bool is_safe_to_time(const Plan::CallStep& step) {
  const auto holds_floats = [](const Place& place) { return is_float(place.dtype); };
  return !step.call.has_effects && step.call.sizes_read.empty() && step.call.sizes_bound.empty() &&
         step.call.callee != nullptr && step.call.callee->traits().result_count == 1 && step.results.size() == 1 &&
         std::ranges::all_of(buffers_of(step), holds_floats);
}

std::vector<Place> buffers_of(const Plan::CallStep& step) {
  std::vector<Place> buffers = step.operands;
  if (step.call.fills_result) buffers.push_back(step.results[0].place);
  return buffers;
}

Runnable as_runnable(const Plan::CallStep& step, Host& host) {
  std::vector<std::tuple<DType, std::vector<int64_t>, std::vector<int64_t>>> layouts;
  for (const Place& place : buffers_of(step))
    layouts.emplace_back(place.dtype, hinted(place.sizes), hinted(place.layout.strides));
  return [step, layouts, &host](std::span<void* const> buffers, std::span<const int64_t> /*sizes*/) {
    std::vector<Handle> operands;
    std::vector<Handle> results(1);
    for (size_t i = 0; i < buffers.size(); ++i) {
      const auto& [dtype, sizes, strides] = layouts[i];
      (i < step.operands.size() ? operands.emplace_back() : results[0]) =
          host.wrap(buffers[i], {dtype, sizes, strides});
    }
    step.call.callee->run(host, operands, results, {});
  };
}

}  // namespace fusile::autotune
