#include "backend/gpu/schedules/reduction/shared_row_cache.h"

#include <algorithm>
#include <bit>

#include "backend/gpu/schedules/reduction/paired_passes.h"

namespace fusile::gpu {

Stages stages_keeping_loads(const Body& body) {
  Stages stages = split_into_stages(body);
  std::vector<Stage>& passes = stages.passes;
  for (Stage& stage : passes) stage.keeps = stage.reuses = {};

  std::map<TermId, size_t> first_pass;
  for (size_t pass = 0; pass < passes.size(); ++pass) {
    for (const TermId load : loads_behind(body, results_of(body, passes[pass]))) {
      // What rows have in common stays in the cache.
      if (std::popcount(body.terms[load].axes) < body.axes.size()) continue;
      const size_t first = first_pass.try_emplace(load, pass).first->second;
      if (first == pass) continue;
      passes[pass].reuses.push_back(load);
      if (std::ranges::count(passes[first].keeps, load) == 0) passes[first].keeps.push_back(load);
    }
    const auto pair =
        pass + 1 < passes.size() ? find_paired_passes(body, passes[pass], passes[pass + 1]) : std::nullopt;
    if (pair && !pair->counts()) ++pass;
  }
  return stages;
}

std::vector<TermId> repeated_loads(const Body& body) {
  std::vector<TermId> loads;
  for (const Stage& stage : stages_keeping_loads(body).passes) {
    loads.insert(loads.end(), stage.keeps.begin(), stage.keeps.end());
  }
  return loads;
}

SharedRowCache::SharedRowCache(CodeBuilder& code, int threads, int lanes, int64_t slots_per_thread)
    : code_(code), threads_(threads), lanes_(lanes), slots_(slots_per_thread) {}

void SharedRowCache::save(TermId term, const Expr& slot, Reg value, Reg mask) {
  if (!buffers_.contains(term)) {
    buffers_[term] = code_.allocate(Code::Buffer::Space::Shared, code_.type(value).dtype, slots_ * threads_ * lanes_);
  }
  code_.store(buffers_[term], offset(slot), value, mask);
}

Reg SharedRowCache::fetch(TermId term, const Expr& slot, Reg mask) {
  return code_.load(buffers_.at(term), offset(slot), mask);
}

Expr SharedRowCache::offset(const Expr& slot) const {
  const Expr thread = code_.coordinate(ins::Coordinate::Kind::Thread, threads_);
  return (slot * threads_ + thread) * lanes_ + CodeBuilder::lane(lanes_);
}

}  // namespace fusile::gpu
