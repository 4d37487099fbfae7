#include "backend/gpu/target.h"

#include <algorithm>

#include "backend/gpu/printer.h"
#include "backend/gpu/schedules/horizontal/dispatcher.h"
#include "backend/gpu/schedules/kinds.h"
#include "kernel/patterns/column_totals.h"
#include "support/error.h"

namespace fusile::gpu {
namespace {

/// For Nsight, such as "_max_exp_add". Equal groups share a kernel, so it cannot be named after the user's operators.
std::string name_suffix(const Body& body) {
  constexpr size_t kMaxWords = 5;
  std::vector<std::string_view> words;
  for (const Term& term : body.terms) {
    const auto* apply = term.as<term::Apply>();
    const auto* reduce = term.as<term::Reduce>();
    const ScalarOp op = reduce != nullptr ? reduce->combine : apply != nullptr ? precise(apply->op) : ScalarOp::Copy;
    if (op > ScalarOp::Select && words.size() < kMaxWords && std::ranges::count(words, info(op).name) == 0)
      words.push_back(info(op).name);
  }
  return words.empty() ? "" : "_" + join(words, "_");
}

/// It takes no longer than a launch, so it gains most by starting while the last kernel ends. So does the next.
bool is_tiny(const Bundle::Family& family) {
  constexpr int64_t kMostPoints = 1 << 16;
  return known_at_most(family.members * family.body.points(), kMostPoints);
}

KernelImage::Family family_of(const Bundle::Family& family, std::string function, const Expr& tasks) {
  return {std::move(function), family.members, static_cast<int>(family.body.buffers.size()),
          static_cast<int>(family.body.sizes.size()), tasks};
}

/// Of all members of a family, whose buffers start at `first`. Returns where they end.
int add_early_buffers(KernelImage::Launch& launch, const Launch& function, int first) {
  const KernelImage::Family& family = launch.families.back();
  const std::set<int> buffers = function.early_buffers();
  for (int member = 0; member < family.members; ++member, first += family.buffer_count) {
    for (const int buffer : buffers) launch.early_buffers.push_back(first + buffer);
  }
  return first;
}

void add_launches(KernelImage& image, const Bundle& kernel, Lowered& lowered, const GpuInfo& gpu) {
  for (Launch& launch : lowered.launches) {
    launch.name += name_suffix(kernel.body());
    image.launches.push_back({.families = {family_of(kernel.families[0], launch.name, launch.blocks)},
                              .local_bytes = dynamic_shared_bytes(launch),
                              .threads = launch.threads,
                              .starts_early = launch.starts_early()});
    add_early_buffers(image.launches.back(), launch, 0);
    const int64_t needed = launch.awaits_first ? launch.resident_blocks * dynamic_shared_bytes(launch) : 0;
    image.launches.back().shared_percent =
        static_cast<int>(std::min<int64_t>(divide_up(100 * needed, gpu.shared_bytes), 100));
  }
  image.source = print(lowered.launches);
}

void add_dispatcher(KernelImage& image, const Bundle& kernel, const Lowered& lowered) {
  const std::string name = "fusile_horizontal";
  const auto& [threads, table_words, interleaved, units] = lowered.dispatch.value();
  KernelImage::Launch launch{.threads = threads,
                             .table_words = table_words,
                             .interleaved = interleaved,
                             .starts_early = lowered.launches[0].starts_early()};
  int buffers = 0;
  for (size_t id = 0; id < kernel.families.size(); ++id) {
    const Launch& function = lowered.launches[id];
    FUSILE_CHECK((interleaved || function.threads == threads) && function.cluster == lowered.launches[0].cluster);
    launch.families.push_back(family_of(kernel.families[id], name, units[id]));
    launch.families.back().weight = interleaved ? function.blocks : 0;
    buffers = add_early_buffers(launch, function, buffers);
    launch.local_bytes = std::max(launch.local_bytes, dynamic_shared_bytes(function));
  }
  image.launches = {launch};
  image.source = print(lowered.launches, Linkage::Inline) +
                 print_dispatcher(name, lowered.launches, table_words, threads, interleaved);
}

}  // namespace

Schedule GpuTarget::choose(const Bundle& kernel) const { return kKinds.choose(kernel, gpu_); }

std::vector<Schedule> GpuTarget::neighbours(const Bundle& kernel, const Schedule& schedule) const {
  return kKinds.neighbours(kernel, schedule, gpu_);
}

KernelImage GpuTarget::compile(const Bundle& kernel, const Schedule& schedule) const {
  if (!kernel.body().totals_columns()) return compile_launches(kernel, schedule);
  return with_column_totals(compile_launches(writing_parts(kernel), schedule), kernel,
                            schedule.knobs.at("blocks") * schedule.knobs.at("teams"), *this);
}

KernelImage GpuTarget::compile_launches(const Bundle& kernel, const Schedule& schedule) const {
  Lowered lowered = kKinds.lower(kernel, schedule, gpu_);
  const bool awaits_first = gpu_.starts_kernels_early && std::ranges::all_of(kernel.families, is_tiny) &&
                            std::ranges::none_of(lowered.launches, &Launch::starts_early);
  for (Launch& launch : lowered.launches) {
    launch.awaits_first |= awaits_first;
    FUSILE_CHECK(dynamic_shared_bytes(launch) <= gpu_.shared_bytes && (launch.cluster == 1 || gpu_.has_clusters),
                 schedule);
  }
  KernelImage image{.device = kernel.body().device, .scratch_bytes = lowered.scratch_bytes, .schedule = schedule};
  lowered.dispatch ? add_dispatcher(image, kernel, lowered) : add_launches(image, kernel, lowered, gpu_);
  if (!image.launches.empty()) image.modules = {compiler_(image.source)};
  return image;
}

}  // namespace fusile::gpu
