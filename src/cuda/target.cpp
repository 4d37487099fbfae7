#include "cuda/target.h"

#include "cuda/backend.h"
#include "cuda/driver.h"
#include "cuda/nvrtc.h"

namespace fusile::cuda {

std::shared_ptr<const Target> make_target(int device_index) {
  const auto context = std::make_shared<const Context>(device_index);
  const Gpu gpu = context->describe();
  return make_backend(gpu, [=](const std::string& source, const std::vector<Entry>& entries) -> Module {
    const std::vector<void*> functions = context->load(compile_to_cubin(source, gpu.architecture), entries);
    return [=](int entry, unsigned blocks, unsigned threads, void** arguments, void* stream) {
      launch(functions[entry], blocks, threads, entries[entry].dynamic_shared_bytes, arguments, stream);
    };
  });
}

}  // namespace fusile::cuda
