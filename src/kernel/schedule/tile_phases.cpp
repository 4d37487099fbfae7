#include "kernel/schedule/tile_phases.h"

#include <algorithm>

#include "kernel/schedule/min_cut.h"

namespace fusile {
namespace {

/// A side shorter than this runs its vectors across rows, where a broadcast operand would be a gather.
constexpr int64_t kShortSide = 16;

std::vector<TermId> inputs_of(const Term& term) {
  std::vector<TermId> inputs = term.operands;
  if (term.guard != kNoTerm) inputs.push_back(term.guard);
  return inputs;
}

std::vector<int> ids_of(const Transposition::Side& side, bool stores) {
  std::vector<int> ids;
  for (const Access& access : side.accesses) {
    if (access.is_store == stores) ids.push_back(access.id);
  }
  return ids;
}

/// By term: whether it is one of `loads`, or needs one.
std::vector<bool> dependents(const Body& body, const std::vector<TermId>& loads) {
  std::vector<bool> depends(body.terms.size());
  for (const TermId load : loads) depends[load] = true;
  for (TermId id = 0; id < body.terms.size(); ++id) {
    for (const TermId input : inputs_of(body.terms[id])) depends[id] = depends[id] || depends[input];
  }
  return depends;
}

/// The lightest terms that stand between `loads` and `wanted`, leaving out those that are `pinned` after the cut.
std::vector<TermId> cut_between(const Body& body, std::vector<TermId> loads, std::vector<TermId> wanted,
                                const std::vector<bool>& pinned, bool late) {
  std::vector<int> weights;
  std::vector<std::pair<int, int>> edges;
  for (TermId id = 0; id < body.terms.size(); ++id) {
    weights.push_back(pinned[id] ? kUncuttable : byte_size(body.terms[id].dtype));
    for (const TermId input : inputs_of(body.terms[id])) {
      edges.push_back(late ? std::pair(id, input) : std::pair(input, id));
    }
  }
  std::erase_if(loads, [&](TermId load) { return pinned[load]; });
  return late ? min_cut(weights, edges, wanted, loads) : min_cut(weights, edges, loads, wanted);
}

std::vector<TilePhase> starting_on(int side, const Body& body, const Transposition& transposition) {
  const Transposition::Side& first = transposition.sides[side];
  const std::vector<TermId> first_loads = ids_of(first, false);
  const std::vector<int> first_stores = ids_of(first, true);
  const std::vector<bool> needs_second = dependents(body, ids_of(transposition.sides[1 - side], false));
  const bool loads_are_done = std::ranges::none_of(first_loads, [&](TermId load) { return needs_second[load]; });

  std::vector<TilePhase> phases{{side}, {1 - side}, {side}};
  for (int id = 0; id < body.stores.size(); ++id) {
    const Body::Store& store = body.stores[id];
    if (std::ranges::count(first_stores, id) == 0) {
      phases[1].stores.push_back(id);
    } else if (!needs_second[store.value] && (loads_are_done || !body.buffers[store.buffer].shares_memory)) {
      phases[0].stores.push_back(id);
    } else {
      phases[2].stores.push_back(id);
      if (std::ranges::count(phases[1].sends, store.value) == 0) phases[1].sends.push_back(store.value);
    }
  }
  // Of equal cuts, a late one shares the most work with the first phase's own stores. But shuffling registers repeats
  // the code before the cut for each row of a square.
  const bool late = !body.target->shuffles_lanes && !phases[0].stores.empty() &&
                    element_count(extents(body, first.axes)).hint() >= kShortSide;
  phases[1].receives = phases[0].sends = cut_between(body, first_loads, phases[1].results(body), needs_second, late);
  phases[2].receives = phases[1].sends;
  if (phases[2].stores.empty()) phases.pop_back();
  return phases;
}

}  // namespace

std::vector<TermId> TilePhase::results(const Body& body) const {
  std::vector<TermId> terms = sends;
  for (const int store : stores) terms.push_back(body.stores[store].value);
  return terms;
}

std::vector<TilePhase> split_into_phases(const Body& body, const Transposition& transposition) {
  const auto cost = [&](const std::vector<TilePhase>& phases) {
    return std::pair(crossing_bytes(body, phases), phases.size());
  };
  return std::ranges::min(starting_on(0, body, transposition), starting_on(1, body, transposition), {}, cost);
}

int crossing_bytes(const Body& body, const std::vector<TilePhase>& phases) {
  int bytes = 0;
  for (const TilePhase& phase : phases) {
    for (const TermId term : phase.sends) bytes += byte_size(body.terms[term].dtype);
  }
  return bytes;
}

}  // namespace fusile
