#pragma once

#include <map>

#include "backend/gpu/schedules/steps.h"
#include "kernel/patterns/stages.h"

namespace fusile::gpu {

/// The loads that are each row's own, and that several walks over a row would repeat if it is not in registers.
std::vector<TermId> repeated_loads(const Body& body);

/// The body's stages, in which those loads are all that is kept and reused.
Stages stages_keeping_loads(const Body& body);

/// Shared memory in which each thread keeps vectors for itself, so it needs no barrier.
class SharedRowCache {
 public:
  SharedRowCache(CodeBuilder& code, int threads, int lanes, int64_t slots_per_thread);

  void save(TermId term, const Expr& slot, Reg value, Reg mask);
  Reg fetch(TermId term, const Expr& slot, Reg mask);

 private:
  Expr offset(const Expr& slot) const;

  CodeBuilder& code_;
  int threads_;
  int lanes_;
  int64_t slots_;
  std::map<TermId, int> buffers_;
};

}  // namespace fusile::gpu
