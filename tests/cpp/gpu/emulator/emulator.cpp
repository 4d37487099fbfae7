#include "gpu/emulator/emulator.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <mutex>

#include <map>
#include "backend/gpu/target.h"
#include "gpu/emulator/scheduler.h"
#include "support/error.h"

namespace fusile::gpu {
namespace {

/// So small that the tensors of a test fill it, and get the schedules that large ones would.
constexpr GpuInfo kEmulatedGpu{.architecture = 90,
                               .multiprocessors = 2,
                               .threads_per_multiprocessor = 64,
                               .cycles_per_second = 1e11,
                               .bytes_per_second = 3e12,
                               .shared_bytes = 65 << 10,
                               .has_clusters = true,
                               .starts_kernels_early = true,
                               .makes_tensor_maps = true};

/// The blocks in a cluster, as the source declares them for a function.
unsigned cluster_of(const std::string& source, const std::string& name) {
  for (unsigned blocks = 2; blocks <= kMaxClusterBlocks; ++blocks) {
    if (source.find(text("__cluster_dims__(", blocks, ", 1, 1) ", name, '(')) != std::string::npos) return blocks;
  }
  return 1;
}

/// The numbers that follow each occurrence of `label`.
std::vector<int64_t> numbers_after(const std::string& source, const std::string& label) {
  std::vector<int64_t> numbers;
  for (size_t at = 0; (at = source.find(label, at)) != std::string::npos;)
    numbers.push_back(std::stoll(source.substr(at += label.size(), 20)));
  return numbers;
}

/// The threads that a function is compiled for. It also checks that launches supply the shared memory that the source
/// uses, and ask for no more than the device has.
int64_t checked_bound(const std::string& source, const std::vector<Entry>& entries, size_t entry) {
  const int64_t supplied = std::ranges::max(entries, {}, &Entry::dynamic_shared_bytes).dynamic_shared_bytes;
  for (const int64_t end : numbers_after(source, "// ends at "))
    FUSILE_CHECK(end <= supplied, "a launch lacks shared memory");
  FUSILE_CHECK(supplied <= kEmulatedGpu.shared_bytes, "a launch asks for too much shared memory");
  return numbers_after(source, "__launch_bounds__(").at(entry);
}

class TemporaryDirectory {
 public:
  TemporaryDirectory() : path_(std::filesystem::temp_directory_path() / "fusile-XXXXXX") {
    FUSILE_CHECK(mkdtemp(path_.data()) != nullptr, path_);
  }
  ~TemporaryDirectory() { std::filesystem::remove_all(path_); }
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  TemporaryDirectory& operator=(const TemporaryDirectory&) = delete;

  const std::string& path() const { return path_; }

 private:
  std::string path_;
};

/// Sources wait in a batch until one of them runs, since starting the host compiler takes longer than most kernels.
class Emulator {
 public:
  /// The position of the source's first entry.
  size_t add(std::string source, const std::vector<Entry>& functions) {
    const std::lock_guard lock(mutex_);
    const auto [known, is_new] = firsts_.try_emplace(source, count_);
    if (!is_new) return known->second;
    const size_t first = count_;
    // All sources use the same names, which only C++ linkage keeps apart.
    constexpr std::string_view kLinkage = "extern \"C\"";
    for (size_t at = 0; (at = source.find(kLinkage, at)) != std::string::npos;) {
      source.replace(at, kLinkage.size(), "static");
    }
    batch_ += text("namespace source", first, " {\n", source, "}\n");
    for (const Entry& function : functions) {
      batch_ += text("extern \"C\" void entry", count_++, "(EmulatedThread* thread, void** arguments) { start(source",
                     first, "::", function.name, ", thread, arguments); }\n");
    }
    return first;
  }

  void launch(size_t entry, const Grid& grid, void** arguments) {
    // Shared memory is static, so one kernel runs at a time.
    const std::lock_guard lock(mutex_);
    if (entry >= entries_.size()) compile_batch();
    run_grid(entries_[entry], grid, arguments);
  }

 private:
  void compile_batch() {
    const std::string stem = text(directory_.path(), "/batch", entries_.size());
    std::ofstream(stem + ".cpp") << batch_;
    const std::string command = text(FUSILE_EMULATOR_COMMAND, " '", stem, ".cpp' -o '", stem, ".so'");
    FUSILE_CHECK(std::system(command.c_str()) == 0, command);
    void* library = dlopen((stem + ".so").c_str(), RTLD_NOW);
    FUSILE_CHECK(library != nullptr, dlerror());
    libraries_.emplace_back(library, dlclose);
    while (entries_.size() < count_) {
      entries_.push_back(reinterpret_cast<EmulatedEntry*>(dlsym(library, text("entry", entries_.size()).c_str())));
    }
    batch_.clear();
  }

  std::mutex mutex_;
  TemporaryDirectory directory_;
  std::string batch_;
  size_t count_ = 0;
  std::map<std::string, size_t> firsts_;  ///< by source
  std::vector<std::shared_ptr<void>> libraries_;
  std::vector<EmulatedEntry*> entries_;
};

}  // namespace

std::shared_ptr<const Target> make_emulator() {
  const auto emulator = std::make_shared<Emulator>();
  const auto load = [=](const std::string& source, const std::vector<Entry>& entries) -> Module {
    const size_t first = emulator->add(source, entries);
    std::vector<unsigned> clusters;
    std::vector<int64_t> bounds;
    for (const Entry& entry : entries) {
      clusters.push_back(cluster_of(source, entry.name));
      bounds.push_back(checked_bound(source, entries, bounds.size()));
    }
    return [=](int entry, unsigned blocks, unsigned threads, void** arguments, void* /*stream*/, bool /*early*/) {
      FUSILE_CHECK(threads <= bounds[entry], "a launch has more threads than its kernel was compiled for");
      const auto shared_bytes = static_cast<size_t>(entries[entry].dynamic_shared_bytes);
      emulator->launch(first + entry, {blocks, threads, clusters[entry], shared_bytes}, arguments);
    };
  };
  return std::make_shared<GpuTarget>(kEmulatedGpu, std::identity(), load);
}

}  // namespace fusile::gpu
