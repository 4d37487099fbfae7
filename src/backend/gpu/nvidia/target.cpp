#include "backend/gpu/nvidia/target.h"

#include "backend/gpu/nvidia/driver.h"
#include "backend/gpu/nvidia/module.h"
#include "backend/gpu/nvidia/nvrtc.h"
#include "backend/gpu/target.h"

namespace fusile::gpu {

std::shared_ptr<const Target> make_target(int device_index) {
  const auto context = std::make_shared<const Context>(device_index);
  const GpuInfo gpu = context->describe();
  compiled_architecture(gpu.architecture);  // refuses a GPU that is too old
  return make_backend(gpu, [=](const std::string& source, const std::vector<Entry>& entries) {
    return load_module(context, compile_image(source, gpu.architecture), entries);
  });
}

}  // namespace fusile::gpu
