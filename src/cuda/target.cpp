#include "cuda/target.h"

#include "cuda/backend.h"
#include "cuda/driver.h"
#include "cuda/module.h"
#include "cuda/nvrtc.h"

namespace fusile::cuda {

std::shared_ptr<const Target> make_target(int device_index) {
  const auto context = std::make_shared<const Context>(device_index);
  const Gpu gpu = context->describe();
  compiled_architecture(gpu.architecture);  // refuses a GPU that is too old
  return make_backend(gpu, [=](const std::string& source, const std::vector<Entry>& entries) {
    return load_module(context, compile_image(source, gpu.architecture), entries);
  });
}

}  // namespace fusile::cuda
