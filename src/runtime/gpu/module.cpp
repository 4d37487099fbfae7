#include "runtime/gpu/module.h"

#include <atomic>
#include <utility>

#include "support/fork.h"

namespace fusile::gpu {
namespace {

struct Code {
  std::shared_ptr<const Context> context;
  void* module;
};

struct DeadModules {
  ForkSafeMutex mutex;
  std::vector<Code> all;
};

/// Never destroyed: at exit, the driver may have shut down first.
DeadModules& dead_modules() {
  static auto* const instance = new DeadModules;
  return *instance;
}

class LoadedModule {
 public:
  LoadedModule(const std::shared_ptr<const Context>& context, const std::string& image, std::vector<Entry> entries)
      : code_{context, context->load(image)}, entries_(std::move(entries)) {
    for (const Entry& entry : entries_) functions_.push_back(context->function(code_.module, entry));
  }
  ~LoadedModule() {
    const std::lock_guard lock(dead_modules().mutex);
    if (!is_captured_) dead_modules().all.push_back(code_);
  }
  LoadedModule(const LoadedModule&) = delete;
  LoadedModule& operator=(const LoadedModule&) = delete;

  void start(int entry, unsigned blocks, unsigned threads, void** arguments, void* stream, bool early) {
    if (is_capturing(stream)) is_captured_ = true;
    launch(functions_[entry], entries_[entry], blocks, threads, arguments, stream, early);
  }

 private:
  Code code_;
  std::vector<Entry> entries_;
  std::vector<void*> functions_;
  std::atomic<bool> is_captured_ = false;
};

}  // namespace

Loader driver_loader(std::shared_ptr<const Context> context) {
  return [context = std::move(context)](const std::string& code, const std::vector<Entry>& entries) -> Module {
    return std::bind_front(&LoadedModule::start, std::make_shared<LoadedModule>(context, code, entries));
  };
}

void unload_dead_modules(size_t tolerated) {
  std::unique_lock lock(dead_modules().mutex);
  if (dead_modules().all.size() <= tolerated) return;
  const std::vector<Code> dead = std::exchange(dead_modules().all, {});
  lock.unlock();
  for (const auto& [context, module] : dead) context->unload(module);
}

}  // namespace fusile::gpu
