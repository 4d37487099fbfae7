#include <algorithm>
#include <bit>

#include "backend/gpu/schedules/attention/key_pipeline.h"

namespace fusile::gpu {
namespace {

/// Wider blocks leave a thread too few registers.
constexpr int kMaxWidth = 128;
constexpr int kMaxKeys = 128;
constexpr int64_t kManyKeys = 1024;
constexpr int kMaxStages = 4;
constexpr int kMaxParts = 64;
constexpr int kMaxRegisters = 255;
/// For the votes, and to align the factors.
constexpr int64_t kSpareBytes = 2048;

bool is_on_tensor_cores(const Attention& attention, Atom atom) {
  return is_half(element_of(attention.of_keys[0], atom));
}

int width_for(const Expr& count, int most) {
  return static_cast<int>(std::clamp<int64_t>(round_up(count.hint(), kUnit), kUnit, most));
}

/// For addresses, statistics, and the steps of a score.
int spare_registers(const Attention& attention) {
  constexpr int kFew = 36;
  constexpr int kMany = 48;
  const auto is_heavy = [&](TermId id) {
    // A tile reads only a few cells of a table.
    if (std::ranges::count(attention.mask.for_block.lookups, id, &Lookup::load) > 0) return false;
    const Term& term = attention.body().terms[id];
    const auto* apply = term.as<term::Apply>();
    const bool is_of_scores =
        (term.axes & attention.body().key_axes()) != 0 && (term.axes & set_of(attention.queries())) != 0;
    return is_of_scores && (term.as<term::Load>() != nullptr || (apply != nullptr && info(apply->op).work > 4));
  };
  for (TermId id = 0; id < std::ssize(attention.body().terms); ++id) {
    if (is_heavy(id)) return kMany;
  }
  return kFew;
}

/// A tile of 16 rows has half a register for each float32 column, and a quarter for a 16-bit one.
int registers_for(const Attention& attention, const FlashAttention& how) {
  const bool is_half_width = is_on_tensor_cores(attention, how.atom);
  const int of_queries = !is_half_width ? how.depth / 2 : how.atom == Atom::Mma ? how.depth / 4 : 0;
  const auto sums = static_cast<int>(attention.features.empty() ? 0 : attention.of_values.size());
  // The gradients of keys and values also hold three statistics of each query.
  const int statistics = sums == 2 ? 3 * how.keys / 4 : 0;
  const int of_tile =
      static_cast<int>(attention.of_keys.size()) * (of_queries + how.keys / 2) + sums * how.features / 2;
  return how.tiles * of_tile + statistics + spare_registers(attention);
}

int resident_blocks(const Attention& attention, const FlashAttention& how, const GpuInfo& gpu) {
  const int64_t by_registers =
      gpu.registers_per_multiprocessor / (how.threads() * std::min(registers_for(attention, how), kMaxRegisters));
  return static_cast<int>(std::max<int64_t>(
      std::min(by_registers, gpu.shared_bytes / (StagingPlan(attention, how).bytes() + kSpareBytes)), 1));
}

/// Few queries leave multiprocessors idle, unless their keys are shared out.
void split_keys(FlashAttention& how, int64_t blocks, int64_t queries, int64_t keys, const GpuInfo& gpu) {
  // Saving and combining the sums of whole tiles takes as long as several blocks of keys.
  const int64_t least_blocks = queries <= kTileRows ? 1 : 8;
  const int64_t most = std::clamp<int64_t>(keys / how.keys / least_blocks, 1, kMaxParts);
  how.parts = static_cast<int>(std::bit_floor<uint64_t>(std::clamp<int64_t>(gpu.multiprocessors / blocks, 1, most)));
  // With one block on a multiprocessor, nothing else keeps memory busy.
  if (blocks <= gpu.multiprocessors)
    how.stages = static_cast<int>(std::clamp<int64_t>(keys / how.keys / how.parts / 3, 2, kMaxStages));
  // A second launch takes as long as a few more blocks of keys.
  constexpr int64_t kShortPart = 8;
  const bool is_short =
      keys <= kShortPart * kMaxClusterBlocks * how.keys || blocks * kMaxClusterBlocks >= gpu.multiprocessors;
  if (gpu.has_clusters && is_short) how.parts = std::min(how.parts, kMaxClusterBlocks);
  how.has_cluster = gpu.has_clusters && how.parts > 1 && how.parts <= kMaxClusterBlocks;
}

}  // namespace

bool fits(const Attention& attention, const FlashAttention& how, const GpuInfo& gpu) {
  if (how.atom > best_atom(gpu) || (how.atom == Atom::GroupMma && how.warps % kWarpsOfGroup != 0)) return false;
  if (how.has_cluster && (!gpu.has_clusters || how.parts > kMaxClusterBlocks)) return false;
  return StagingPlan(attention, how).bytes() + kSpareBytes <= gpu.shared_bytes;
}

Offer choose_attention(const Bundle& kernel, const GpuInfo& gpu) {
  const Attention attention = find_attention(kernel.body()).value();
  const Atom atom = best_atom(gpu);
  const bool is_half_width = is_on_tensor_cores(attention, atom);
  const int64_t queries = attention.count(attention.queries()).hint();
  // The same kernel serves a long prompt after a short one.
  const int64_t most_queries = std::min<int64_t>(attention.count(attention.queries()).range().max, kManyKeys);
  const int64_t keys = attention.count(attention.keys()).hint();
  const int widest =
      is_half_width && attention.score != kNoTerm && attention.of_keys.size() == 1 ? 2 * kMaxWidth : kMaxWidth;
  FlashAttention how{.warps = kWarpsOfGroup,
                     .tiles = 1,
                     .keys = is_half_width && keys > kUnit ? 2 * kUnit : kUnit,
                     .depth = width_for(attention.count(attention.depth()), widest),
                     .features = width_for(attention.count(attention.features), widest),
                     .stages = 2,
                     .parts = 1,
                     .atom = atom};
  if (registers_for(attention, how) > kMaxRegisters) how.keys = kUnit;
  if (!is_half_width)
    how.warps = static_cast<int>(std::clamp<int64_t>(divide_up(most_queries, kTileRows), 1, how.warps));
  if (how.warps != kWarpsOfGroup) how.atom = std::min(atom, Atom::Mma);
  const int64_t heads = std::max<int64_t>(attention.count(attention.outer()).hint(), 1);
  const int64_t blocks = heads * std::max<int64_t>(divide_up(queries, how.queries()), 1);
  // A second tile halves the loads from shared memory.
  const bool has_room_for_tile = 2 * registers_for(attention, how) - spare_registers(attention) <= kMaxRegisters;
  if (is_half_width && atom == Atom::Mma && has_room_for_tile && queries > how.queries() &&
      blocks >= int64_t{4} * gpu.multiprocessors)
    how.tiles = 2;
  if (attention.score != kNoTerm && most_queries < kManyKeys) split_keys(how, blocks, most_queries, keys, gpu);
  // Few queries wait for each block in turn.
  if (is_half_width && most_queries <= kTileRows && how.parts == 1 && keys >= kManyKeys &&
      std::max(how.depth, how.features) <= kMaxWidth / 2)
    how.keys = kMaxKeys;
  while (!fits(attention, how, gpu) && how.stages > 2) --how.stages;
  while (!fits(attention, how, gpu))
    (how.keys > kUnit ? how.keys : how.depth > how.features ? how.depth : how.features) -= kUnit;
  how.resident = resident_blocks(attention, how, gpu);
  if (most_queries <= kTileRows)
    how.resident =
        static_cast<int>(std::min<int64_t>(how.resident, divide_up(blocks * how.parts, gpu.multiprocessors)));
  return encode(how);
}

void vary_attention(const Bundle& kernel, const Schedule& schedule, const GpuInfo& gpu, Neighbours& neighbours) {
  const Attention attention = find_attention(kernel.body()).value();
  const auto how = decode<FlashAttention>(schedule);
  Neighbours near(schedule);
  near.scale("warps", 2, 2, 8);
  near.scale("tiles", 2, 1, 2);
  near.scale("keys", 2, kUnit, kMaxKeys);
  near.set("stages", how.stages < kMaxStages ? how.stages + 1 : 2);
  if (how.parts > 1) near.scale("parts", 2, 1, kMaxParts);
  for (const Schedule& each : std::move(near).finish()) {
    auto other = decode<FlashAttention>(each);
    other.has_cluster = gpu.has_clusters && other.parts > 1 && other.parts <= kMaxClusterBlocks;
    other.resident = resident_blocks(attention, other, gpu);
    if (fits(attention, other, gpu)) neighbours.add(encode(other));
  }
  if (how.resident > 1) neighbours.set("resident", how.resident - 1);
}

}  // namespace fusile::gpu
