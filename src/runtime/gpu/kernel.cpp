#include "runtime/gpu/kernel.h"

#include <algorithm>
#include <limits>

#include "runtime/gpu/table.h"
#include "support/error.h"

namespace fusile::gpu {
namespace {

constexpr int64_t kMaxBlocks = std::numeric_limits<int32_t>::max();

class GpuKernel final : public Kernel {
 public:
  GpuKernel(KernelImage loaded, const Loader& loader) : Kernel(std::move(loaded)) {
    std::vector<std::vector<Entry>> entries(image().modules.size());
    for (const KernelImage::Launch& launch : image().launches) {
      entry_of_.push_back(static_cast<int>(entries[launch.module].size()));
      entries[launch.module].push_back({launch.families[0].function, launch.local_bytes, launch.shared_percent});
    }
    for (size_t i = 0; i < entries.size(); ++i) modules_.push_back(loader(image().modules[i], entries[i]));
  }

  void run(std::span<void* const> buffers, std::span<const int64_t> sizes, Launcher& launcher) const override {
    for_each_launch(buffers, sizes, launcher, [&](size_t number, std::span<void* const> own) {
      image().launches[number].table_words == 0 ? start_directly(number, own, sizes, launcher)
                                                : start_by_table(number, own, sizes, launcher);
    });
  }

 private:
  void start(size_t number, int64_t blocks, void** arguments, Launcher& launcher) const {
    const KernelImage::Launch& launch = image().launches[number];
    require(blocks <= kMaxBlocks, "A kernel needs ", blocks, " blocks, more than CUDA can launch");
    if (blocks == 0) return;
    const bool early = launcher.are_settled(image().device, launch.early_buffers) && launch.starts_early;
    modules_[launch.module](entry_of_[number], blocks, launch.threads, arguments, launcher.stream(image().device),
                            early);
  }

  void start_directly(size_t number, std::span<void* const> buffers, std::span<const int64_t> sizes,
                      Launcher& launcher) const {
    // The driver only reads through these.
    std::vector<void*> arguments;
    arguments.reserve(buffers.size() + sizes.size());
    for (void* const& buffer : buffers) arguments.push_back(const_cast<void**>(&buffer));
    for (const int64_t& size : sizes) arguments.push_back(const_cast<int64_t*>(&size));
    start(number, evaluate(image().launches[number].families[0].tasks, sizes), arguments.data(), launcher);
  }

  /// Once for each full table.
  void start_by_table(size_t number, std::span<void* const> buffers, std::span<const int64_t> sizes,
                      Launcher& launcher) const {
    const KernelImage::Launch& launch = image().launches[number];
    Table table(launch.table_words);
    int64_t bands = 0;
    const auto flush = [&] {
      void* argument = table.data();
      start(number, launch.interleaved ? divide_up(table.units() * bands, launch.threads) : table.units(), &argument,
            launcher);
    };
    for (size_t id = 0; id < launch.families.size(); ++id) {
      const KernelImage::Family& family = launch.families[id];
      for (int member = 0; member < family.members; ++member) {
        if (!table.has_room(family.buffer_count + family.size_count)) {
          flush();
          table = Table(launch.table_words);
        }
        const int64_t units = evaluate(family.tasks, sizes);
        if (units > 0) table.add(id, units, buffers.first(family.buffer_count), sizes.first(family.size_count));
        bands = std::max(bands, evaluate(family.weight, sizes));
        buffers = buffers.subspan(family.buffer_count);
        sizes = sizes.subspan(family.size_count);
      }
    }
    flush();
  }

  std::vector<Module> modules_;
  std::vector<int> entry_of_;  ///< by launch: its function's position in its module
};

}  // namespace

std::unique_ptr<Kernel> load(KernelImage image, const Loader& loader) {
  return std::make_unique<GpuKernel>(std::move(image), loader);
}

}  // namespace fusile::gpu
