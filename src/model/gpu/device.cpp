#include "model/gpu/device.h"

#include <algorithm>

#include "model/arguments.h"
#include "runtime/archive.h"
#include "runtime/arena.h"
#include "runtime/gpu/blas.h"
#include "runtime/gpu/memory.h"
#include "runtime/gpu/streams.h"
#include "runtime/plain_host.h"
#include "support/error.h"

namespace fusile::model {
namespace {

/// Its tensors may outlive it, and any stream.
class LoadingHost final : public PlainHost {
 public:
  explicit LoadingHost(std::shared_ptr<const gpu::Context> context) : context_(std::move(context)) {}

  void* stream(Device /*device*/) override { return nullptr; }

 private:
  std::shared_ptr<void> allocate_bytes(Device /*device*/, int64_t bytes) override {
    return gpu::allocate(context_, bytes);
  }

  std::shared_ptr<const gpu::Context> context_;
};

}  // namespace

GpuDevice::GpuDevice(int index) : index_(index), context_(std::make_shared<const gpu::Context>(index)) {}

std::string GpuDevice::target() const { return text("sm_", context_->architecture()); }

gpu::Module GpuDevice::load_module(const std::string& code, const std::vector<gpu::Entry>& entries) const {
  const std::shared_ptr<void> module = gpu::owned(context_, context_->load(code), gpu::unload_after_waiting);
  std::vector<void*> functions;
  for (const gpu::Entry& entry : entries) functions.push_back(context_->function(module.get(), entry));
  return [module, functions, entries](int entry, unsigned blocks, unsigned threads, void** arguments, void* stream,
                                      bool early) {
    gpu::launch(functions[entry], entries[entry], blocks, threads, arguments, stream, early);
  };
}

Program GpuDevice::read(std::string_view program) const {
  Program loaded = read_program(program, [&](KernelImage image) {
    require(image.device != kHost, "it has a kernel for the CPU among those for a GPU");
    return gpu::load(std::move(image), std::bind_front(&GpuDevice::load_module, this));
  });
  const gpu::CurrentContext current(*context_);
  for (ExecutionPlan::Step& step : loaded.plan.steps) {
    auto* call = std::get_if<ExecutionPlan::Call>(&step.work);
    if (call == nullptr) continue;
    gpu::open_blas();
    // A program is handed only addresses, so the plan must give each of these its geometry.
    for (ExecutionPlan::Tensor& operand : call->operands) operand.whole = false;
    for (auto& [position, result] : call->results) result.whole = false;
  }
  return loaded;
}

Program GpuDevice::load(std::string_view program) const {
  Program loaded = read(program);
  pool_all_memory(loaded.plan);
  return loaded;
}

std::pair<std::shared_ptr<void>, std::vector<const void*>> GpuDevice::upload(
    std::span<const std::string_view> weights) const {
  const gpu::CurrentContext current(*context_);
  int64_t bytes = 0;
  for (const std::string_view weight : weights) bytes += round_up(std::ssize(weight), gpu::kAlignment);
  const std::shared_ptr<void> block = gpu::allocate(context_, bytes);
  std::vector<const void*> addresses;
  auto* next = static_cast<char*>(block.get());
  for (const std::string_view weight : weights) {
    gpu::queue_copy(next, weight.data(), std::ssize(weight), nullptr);
    addresses.push_back(next);
    next += round_up(std::ssize(weight), gpu::kAlignment);
  }
  gpu::wait_for_stream(nullptr);
  return {block, addresses};
}

std::vector<Handle> GpuDevice::run_once(std::string_view program, std::vector<Handle> operands) const {
  const gpu::CurrentContext current(*context_);
  LoadingHost host(context_);
  std::vector<Handle> results = read(program).run(host, std::move(operands), {});
  gpu::wait_for_stream(nullptr);
  return results;
}

const gpu::StridedCopy& GpuDevice::strided_copy() const {
  const std::lock_guard lock(copy_mutex_);
  if (!strided_copy_) strided_copy_.emplace(std::bind_front(&GpuDevice::load_module, this));
  return *strided_copy_;
}

Array copied_to(Device device, const Array& array, void* stream) {
  require((device == kHost) != (array.device == kHost), "an array is copied between the CPU and a GPU, and not from ",
          array.device, " to ", device);
  const int64_t bytes = checked_bytes(array);
  require(array.strides.empty() || array.strides == row_major_strides(array.sizes),
          "only a row-major array is copied to another device");
  const auto context = std::make_shared<const gpu::Context>(device == kHost ? array.device.index : device.index);
  const gpu::CurrentContext current(*context);
  require(bytes == 0 || gpu::is_addressable(array.data, array.device), "the array is not in the memory of ",
          array.device);
  Array copy{.dtype = array.dtype, .sizes = array.sizes, .device = device};
  copy.owner = device == kHost ? host_bytes(bytes) : gpu::allocate(context, bytes);
  copy.data = copy.owner.get();
  gpu::queue_copy(copy.data, array.data, bytes, stream);
  gpu::wait_for_stream(stream);
  return copy;
}

}  // namespace fusile::model
