#include "frontend/torch/host/observing_host.h"

#include "support/error.h"

namespace fusile::torch {

std::chrono::steady_clock::time_point ObservingHost::once_idle() {
  for (const Device device : observation_.devices) wait_for(device);
  return std::chrono::steady_clock::now();
}

Handle ObservingHost::begin_step(size_t number, const std::string& /*name*/) {
  step_ = number;
  start_ = once_idle();
  return {this, [](void* host) {
            auto& self = *static_cast<ObservingHost*>(host);
            try {
              self.observation_.seconds[self.step_] =
                  std::chrono::duration<double>(self.once_idle() - self.start_).count();
            } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a GPU that has failed fails the next call too
            }
          }};
}

void ObservingHost::inspect(size_t step, int probe, const Handle& tensor) {
  const nb::gil_scoped_acquire gil;
  if (!observation_.inspect.is_none())
    observation_.inspect(step, probe, to_python({&tensor, 1}, std::array{Kind::Tensor})[0]);
}

}  // namespace fusile::torch
