#include "runtime/kernel.h"

#include "runtime/cpu/kernel.h"
#include "runtime/gpu/module.h"
#include "support/text.h"

namespace fusile {

std::string to_text(const Schedule& schedule) {
  std::string result = schedule.kind;
  for (const auto& [knob, value] : schedule.knobs) result += text(' ', knob, '=', value);
  return result;
}

std::unique_ptr<Kernel> load_kernel(KernelImage image) {
  if (image.device == kHost) return cpu::load(std::move(image));
  const gpu::Loader loader = gpu::driver_loader(std::make_shared<const gpu::Context>(image.device.index));
  return gpu::load(std::move(image), loader);
}

}  // namespace fusile
