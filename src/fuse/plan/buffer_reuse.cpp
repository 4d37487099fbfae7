#include "fuse/plan/buffer_reuse.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <utility>

#include "kernel/patterns/gemm.h"
#include "runtime/host.h"

namespace fusile {
namespace {

/// A smaller input is not worth asking the host who owns it.
constexpr int64_t kMinDonatedBytes = 1 << 20;

struct Lifetime {
  size_t first_step = SIZE_MAX;
  size_t last_step = 0;
  /// The caller or a library may look at it after its last step.
  bool is_shared = false;
};

std::vector<Lifetime> lifetimes_in(const Plan& plan) {
  std::vector<Lifetime> lifetimes(plan.storages.size());
  for (size_t number = 0; number < plan.steps.size(); ++number) {
    const auto touch = [&](const Place& place, bool shares) {
      Lifetime& lifetime = lifetimes[place.storage];
      lifetime = {std::min(lifetime.first_step, number), number, lifetime.is_shared || shares};
    };
    if (const auto* call = std::get_if<Plan::CallStep>(&plan.steps[number])) {
      const bool shares = lets_memory_escape(*call);
      for (const Place& place : call->operands) touch(place, shares);
      for (const Plan::CallStep::Result& result : call->results) touch(result.place, shares);
    } else {
      for (const Place& place : std::get<Plan::KernelStep>(plan.steps[number]).buffers) touch(place, false);
    }
  }
  for (const Place& place : plan.outputs) lifetimes[place.storage].is_shared = true;
  for (const Plan::Probe& probe : plan.probes) {
    Lifetime& lifetime = lifetimes[probe.place.storage];
    lifetime.last_step = std::max(lifetime.last_step, probe.step);
  }
  return lifetimes;
}

/// Whether the store can replace the input without a race, and without waiting for a later pass over the row.
bool can_replace(const Body& body, const Body::Store& store, int input) {
  if (store.combine || (body.has_reduction() && !has_dot(body) && (store.axes & body.reduced_axes()) == 0))
    return false;
  return std::ranges::all_of(body.terms, [&](const Term& term) {
    const auto* load = term.as<term::Load>();
    return term.stage <= body.terms[store.value].stage &&
           (load == nullptr || load->buffer != input || load->offset == store.offset);
  });
}

class Reuser {
 public:
  Reuser(Plan plan, const std::set<int>& donated)
      : plan_(std::move(plan)), donated_(donated), lifetimes_(lifetimes_in(plan_)), hosts_(plan_.storages.size()) {
    std::iota(hosts_.begin(), hosts_.end(), 0);
  }

  Plan run() && {
    const std::vector<Bundle> planned = std::exchange(plan_.kernels, {});
    std::map<std::pair<int, Pairs>, int> kernels;
    for (size_t number = 0; number < plan_.steps.size(); ++number) {
      auto* step = std::get_if<Plan::KernelStep>(&plan_.steps[number]);
      if (step == nullptr) continue;
      const Bundle& kernel = planned[step->kernel];
      const Pairs pairs = kernel.is_single() ? pair_up(kernel.body(), step->buffers, number) : Pairs();
      const auto [entry, is_new] = kernels.try_emplace({step->kernel, pairs}, static_cast<int>(kernels.size()));
      step->kernel = entry->second;
      if (is_new) plan_.kernels.push_back(kernel);
      for (const auto& [input, output] : pairs) {
        std::vector<Body::Buffer>& buffers = plan_.kernels[step->kernel].families[0].body.buffers;
        buffers[input].shares_memory = buffers[output].shares_memory = true;
        const StorageId old = step->buffers[input].storage;
        const StorageId fresh = step->buffers[output].storage;
        if (is_input(old)) {
          plan_.storages[fresh].donor = plan_.storages[old].position;
        } else {
          hosts_[fresh] = hosts_[old];
        }
      }
    }
    collect_storages(plan_, plan_.storages, hosts_);
    return std::move(plan_);
  }

 private:
  /// Buffers of one kernel: each input with the output that replaces it.
  using Pairs = std::map<int, int>;

  Pairs pair_up(const Body& body, const std::vector<Place>& buffers, size_t step) const {
    Pairs pairs;
    // Of all products, only a tiled one is sure to visit each result once.
    if (body.is_ordered() || body.totals_columns() || (has_dot(body) && !is_tiled_gemm(body))) return pairs;
    const auto is_sole_buffer = [&](const Place& place) {
      return std::ranges::count(buffers, place.storage, &Place::storage) == 1;
    };
    // What was made last is likeliest to be in the cache, and is the same in each layer, the first one included.
    std::vector<int> newest_first(buffers.size());
    std::iota(newest_first.begin(), newest_first.end(), 0);
    std::ranges::stable_sort(newest_first, std::greater(), [&](int buffer) {
      const StorageId storage = buffers[buffer].storage;
      return std::pair(!is_input(storage), lifetimes_[storage].first_step);
    });
    for (const Body::Store& store : body.stores) {
      const Place& output = buffers[store.buffer];
      if (plan_.storages[output.storage].kind != Storage::Kind::Allocated ||
          lifetimes_[output.storage].first_step != step || !is_sole_buffer(output) ||
          std::ranges::count(body.stores, store.buffer, &Body::Store::buffer) > 1)
        continue;
      for (const int input : newest_first) {
        if (body.buffers[input].written || pairs.contains(input) || !dies(buffers[input].storage, step)) continue;
        if (lie_alike(buffers[input], output) && is_sole_buffer(buffers[input]) && can_replace(body, store, input)) {
          pairs[input] = store.buffer;
          break;
        }
      }
    }
    return pairs;
  }

  bool is_input(StorageId storage) const { return plan_.storages[storage].kind == Storage::Kind::Input; }

  bool dies(StorageId storage, size_t step) const {
    const Storage& memory = plan_.storages[storage];
    const bool is_donated = donated_.contains(memory.position) && memory.hinted_bytes() >= kMinDonatedBytes;
    return (!is_input(storage) || is_donated) && !lifetimes_[storage].is_shared &&
           lifetimes_[storage].last_step == step;
  }

  bool lie_alike(const Place& input, const Place& output) const {
    const Storage& old = plan_.storages[hosts_[input.storage]];
    const Storage& fresh = plan_.storages[output.storage];
    // A library's result may be a part of something larger, which must not reach the caller.
    if (old.kind == Storage::Kind::Result && lifetimes_[output.storage].is_shared) return false;
    return old.dtype == fresh.dtype && old.elements == fresh.elements && input.dtype == output.dtype &&
           input.layout.offset == output.layout.offset;
  }

  Plan plan_;
  const std::set<int>& donated_;
  const std::vector<Lifetime> lifetimes_;
  /// By storage: the one whose memory it takes over, or itself.
  std::vector<StorageId> hosts_;
};

}  // namespace

bool lets_memory_escape(const Plan::CallStep& step) {
  return step.call.callee->traits().keeps_operands ||
         std::ranges::any_of(step.results, &Plan::CallStep::Result::may_alias);
}

Plan reuse_dead_buffers(Plan plan, const std::set<int>& donated) { return Reuser(std::move(plan), donated).run(); }

}  // namespace fusile
