#include "testing/sample_schedules.h"

#include <numeric>

#include "backend/cpu/schedules/attention/attention.h"
#include "backend/cpu/schedules/gemv/gemv.h"
#include "backend/cpu/schedules/horizontal.h"
#include "backend/cpu/schedules/matmul/matmul.h"
#include "backend/cpu/schedules/stencil.h"
#include "backend/cpu/schedules/transpose/transpose.h"
#include "backend/gpu/schedules/attention/attention.h"
#include "backend/gpu/schedules/choose.h"
#include "backend/gpu/schedules/gemv/gemv.h"
#include "backend/gpu/schedules/horizontal/horizontal.h"
#include "backend/gpu/schedules/matmul/matmul.h"
#include "backend/gpu/schedules/stencil/stencil.h"
#include "backend/gpu/schedules/transpose/transpose.h"
#include "backend/gpu/target.h"
#include "kernel/patterns/stencil.h"
#include "runtime/gpu/table.h"
#include "testing/forwarding_target.h"

namespace fusile {
namespace {

using Schedules = std::vector<Schedule>;

/// Small tiles, which have ragged edges and several neighbours even in a small body.
std::vector<Tiles> sample_tiles(const Body& body, int64_t most_bytes) {
  const std::optional<Transposition> transposition = find_transposition(body);
  if (!transposition) return {};
  const int bytes = crossing_bytes(body, split_into_phases(body, *transposition));
  std::vector<Tiles> all;
  for (const auto& lengths : {Tiles::Lengths{4, 4, 64, 1}, {8, 3, 2, 2}, {16, 32, 3, 1}, {7, 6, 4, 8}}) {
    if (const Tiles tiles(body, *transposition, lengths); tiles.points() * bytes <= most_bytes) all.push_back(tiles);
  }
  return all;
}

std::vector<cpu::Knobs> cpu_knobs(const Body& body) {
  const auto all = std::max<int64_t>(std::ssize(body.axes), 1);
  const int64_t keep = cpu::keep_bytes(*body.target);
  std::vector<cpu::Knobs> knobs{
      {.lanes = 4, .rows = 2, .columns = 8, .unroll = 2, .split = 3},
      {.lanes = 8, .inner_axes = all, .rows = 3, .columns = 16, .stream = 1, .keep_bytes = keep, .prefetch_pass = 2},
      {.lanes = 16,
       .rows = 64,
       .columns = 4096,
       .unroll = 2,
       .grain = 64,
       .stream = 1,
       .keep_bytes = keep,
       .online = 1},
      {.lanes = 1, .rows = 1, .columns = 5, .online = 1}};
  if (body.totals_columns()) {
    for (int64_t i = 0; i < std::ssize(knobs); ++i) std::tie(knobs[i].split, knobs[i].parts) = std::pair(1, 1 + i * i);
  } else if (body.has_reduction()) {
    knobs.push_back({.lanes = 4, .inner_axes = all, .rows = 2, .columns = 8, .across = 1});
    knobs.push_back({.lanes = 8, .rows = 3, .columns = 8, .across = 1, .split = 2});
    knobs.push_back({.lanes = 16, .rows = 8, .columns = 64, .stream = 1, .across = 1});
  }
  return knobs;
}

/// Under every atom that suits, whether or not the processor has its instruction.
Schedules matmul_samples(const Gemm& gemm) {
  Schedules schedules;
  for (int64_t number = 0; number < std::ssize(cpu::kAtoms); ++number) {
    const cpu::Atom& atom = cpu::kAtoms[number];
    for (int64_t i = 0; i < (suits(atom, gemm) ? 12 : 0); ++i) {
      cpu::Matmul how{i % 2,     4 << i % 3, 1 + i / 5, 1 + i % 5, 1 + 3 * i, 1 + 2 * i, 1 + 16 * (i % 3),
                      i / 2 % 3, i / 4 % 2,  1,         number};
      if (number > 0 && (i % 3 > 0 || atom.has_tiles)) how.lanes = atom.lanes;
      if (atom.has_tiles) std::tie(how.vectors, how.height) = std::pair(1 + i / 5 % 2, cpu::kSquare << i / 3 % 2);
      schedules.push_back(encode(how));
    }
  }
  return schedules;
}

/// Likewise.
Schedules attention_samples(const Attention& attention) {
  Schedules schedules;
  for (int64_t number = 0; number < std::ssize(cpu::kAtoms); ++number) {
    const cpu::Atom& atom = cpu::kAtoms[number];
    const int64_t second = cpu::suits_all(atom, attention.of_values) ? number : 0;
    for (int64_t i = 0; i < (cpu::suits_all(atom, attention.of_keys) && (second > 0 || !atom.has_tiles) ? 6 : 0); ++i) {
      cpu::FlashAttention how{4 << i % 3,
                              1 + i,
                              1 + i % 3,
                              3 - i % 3,
                              number,
                              i == 1 && !atom.has_tiles ? 0 : second,
                              1 + 7 * i,
                              1 + 20 * i,
                              i < 2 ? 1 : 100,
                              i % 2 == 0 ? 1 : 100,
                              i / 2 % 2,
                              1 + i % 3,
                              1};
      if (number > 0 && (i > 0 || atom.has_tiles)) how.lanes = atom.lanes;
      if (atom.has_tiles)
        std::tie(how.key_vectors, how.value_vectors, how.height) =
            std::tuple(1 + i % 2, 2 - i / 3, cpu::kSquare << i / 2 % 2);
      schedules.push_back(encode(how));
    }
  }
  return schedules;
}

Schedules cpu_samples(const Bundle& kernel) {
  if (const std::optional<Attention> attention = find_attention(kernel.body())) return attention_samples(*attention);
  if (is_gemv(kernel)) {
    return {encode(cpu::GemvKnobs{4, 1, 1, 5, 7, 0, 1}), encode(cpu::GemvKnobs{8, 2, 3, 16, 40, 64, 1}),
            encode(cpu::GemvKnobs{16, 4, 2, 100, 1000, 64, 64})};
  }
  if (!kernel.is_single()) return {encode(cpu::Horizontal{4, 1, false, 0}), encode(cpu::Horizontal{8, 100, true, 300})};
  Schedules schedules = cpu::is_matmul(kernel) ? matmul_samples(find_gemm(kernel.body()).value()) : Schedules();
  if (!cpu::is_matmul(kernel) && cpu::is_stencil(kernel))
    return {encode(cpu::Stencil{4, 1, 1}), encode(cpu::Stencil{8, 3, 1}), encode(cpu::Stencil{16, 8, 64})};
  // No other schedule takes a product's totals.
  if (!schedules.empty() && kernel.body().stores[0].combine) return schedules;
  for (const Tiles& tiles : sample_tiles(kernel.body(), cpu::kTileBytes)) {
    const auto i = std::ssize(schedules);
    schedules.push_back(encode(cpu::Transpose{tiles.lengths(), 4 << i % 3, 1 + i, i % 2 == 1, i < 2}));
  }
  for (const cpu::Knobs& knobs : cpu_knobs(kernel.body())) schedules.push_back(to_schedule(knobs, kernel.body()));
  return schedules;
}

std::vector<gpu::Reduction> gpu_reductions(const Body& body, const gpu::GpuInfo& device) {
  const AxisOrder order = order_axes(body);
  std::vector<gpu::Reduction> legal;
  // clang-format off
  for (gpu::Reduction how : std::vector<gpu::Reduction>{
      // across lanes team teams unroll split blocks peel cluster stash
      {false, 8, 4,   16, 2, 1},
      {false, 1, 64,  2,  3, 1},
      {false, 2, 256, 1,  1, 1},
      {false, 2, 2,   2,  1, 3},
      {true,  4, 1,   32, 2, 1},
      {true,  2, 32,  8,  1, 2},
      {true,  4, 2,   32, 1, 5},
      {false, 8, 8,   8,  2, 1, 1, true},
      {false, 4, 4,   4,  1, 2, 1, true},
      {false, 2, 64,  2,  1, 1, 1, false, 4},
      {false, 4, 2,   16, 2, 1, 1, true,  2, true}}) {
    // clang-format on
    if (body.totals_columns()) how.blocks = std::exchange(how.split, 1) + how.unroll - 1;
    // What the body or the device cannot have is left out, so that the rest is still tried.
    while (!how.peel && !exact_div(how.across ? order.row_count : order.row_length, how.lanes)) how.lanes /= 2;
    if (order.kept.empty()) how.teams = 1;
    if (order.reduced.empty()) how.team = how.unroll = how.split = 1;
    if (!device.has_clusters) how.cluster = 1;
    if (!is_legal(body, how, device)) how.stash = false;
    const auto is_same = [&](const gpu::Reduction& other) { return encode(other) == encode(how); };
    if (is_legal(body, how, device) && std::ranges::none_of(legal, is_same)) legal.push_back(how);
  }
  return legal;
}

/// Small tiles with ragged edges: with all taps, with a loop over some, and with that loop shared.
Schedules gpu_stencils(const Bundle& kernel) {
  if (!gpu::is_stencil(kernel)) return {};
  const Body& body = kernel.body();
  const std::vector<int> taps = find_window(body).value().taps;
  const std::vector<int> order = memory_order(body);
  Schedules schedules;
  for (const auto& [inner, second, cut, band, team, split] :
       {std::array{4, 2, 0, 0, 1, 1}, {2, 3, 1, 2, 1, 1}, {8, 1, 1, 0, 16, 3}}) {
    gpu::Stencil how{std::vector<int>(body.axes.size(), 1), 64, band, team, split};
    std::vector<int> lengths{second, inner};
    for (auto axis = order.rbegin(); axis != order.rend() && !lengths.empty(); ++axis) {
      if (std::ranges::count(taps, *axis) > 0) continue;
      how.lengths[*axis] = lengths.back();
      lengths.pop_back();
    }
    for (size_t i = cut; i < taps.size(); ++i)
      how.lengths[taps[i]] = static_cast<int>(body.axes[taps[i]].extent.hint());
    if (is_legal(body, how)) schedules.push_back(encode(how));
  }
  return schedules;
}

Schedules gpu_bundle_samples(const Bundle& bundle, const gpu::GpuTarget& target) {
  const auto words = static_cast<int>(target.choose(bundle).knobs.at("table_words"));
  size_t longest = 0;
  for (const Bundle::Family& family : bundle.families)
    longest = std::max(longest, family.body.buffers.size() + family.body.sizes.size());
  // Such a table takes several launches.
  const auto few_words = static_cast<int>(gpu::Table::words_for(2, 2 * longest));
  if (!bundle.body().has_reduction())
    return {encode(gpu::Horizontal{true, 32, 2, 2, 6, words}), encode(gpu::Horizontal{false, 8, 4, 1, 1, few_words})};
  Schedules schedules;
  for (gpu::Reduction how : gpu_reductions(bundle.body(), target.gpu())) {
    how.split = 1;
    schedules.push_back(encode(gpu::HorizontalRows{how, schedules.empty() ? few_words : words}));
  }
  return schedules;
}

Schedules tiled_samples(const Gemm& gemm, const Assumptions& assumptions, const gpu::GpuInfo& device) {
  using enum gpu::Atom;
  Schedules schedules;
  for (const gpu::TiledMatmul& how : {gpu::TiledMatmul{4, 1, 32, 32, 2, 2, 1, GroupMma},
                                      {4, 2, 64, 64, 3, 1, 2, GroupMma, 1},
                                      {8, 1, 96, 32, 4, 3, 3, GroupMma},
                                      {4, 1, 64, 64, 2, 1, 2, GroupMma, 1, 2},
                                      {4, 1, 64, 64, 3, 1, 1, GroupMma, 1, 4},
                                      {8, 1, 64, 64, 2, 1, 3, GroupMma, 1, 4},
                                      {4, 1, 128, 64, 2, 1, 2, GroupMma, 1, 2},
                                      {4, 1, 192, 64, 2, 1, 1, GroupMma, 1, 6},
                                      {8, 1, 256, 64, 4, 1, 2, GroupMma, 1, 16},
                                      {8, 1, 128, 64, 4, 1, 2, GroupMma, 1, 8},
                                      {2, 1, 32, 32, 3, 2, 2, Mma},
                                      {1, 2, 64, 64, 2, 1, 1, Mma},
                                      {2, 1, 32, 32, 2, 1, 1, Fma}}) {
    if (gpu::fits(gemm, assumptions, how, device)) schedules.push_back(encode(how));
  }
  return schedules;
}

Schedules gpu_samples(const Bundle& kernel, const gpu::GpuTarget& target) {
  using gpu::Pointwise;
  using gpu::Scan;
  const Body& body = kernel.body();
  if (const std::optional<Attention> attention = find_attention(body)) {
    using enum gpu::Atom;
    Schedules schedules;
    for (const gpu::FlashAttention& how : {gpu::FlashAttention{1, 1, 32, 32, 32, 2, 1, Mma},
                                           {2, 2, 64, 64, 64, 3, 1, Mma},
                                           {3, 1, 32, 64, 32, 2, 3, Mma},
                                           {2, 1, 32, 32, 32, 4, 2, Fma},
                                           {4, 1, 32, 96, 96, 2, 2, GroupMma, 1, true},
                                           {4, 2, 64, 32, 32, 3, 1, GroupMma},
                                           {8, 1, 64, 64, 64, 2, 1, GroupMma}}) {
      if (gpu::fits(*attention, how, target.gpu())) schedules.push_back(encode(how));
    }
    return schedules;
  }
  if (is_gemv(kernel)) {
    const auto words = static_cast<int>(target.choose(kernel).knobs.at("table_words"));
    return {encode(gpu::GemvKnobs{4, 1, 2, 1, 2, 8, true, false, words}),
            encode(gpu::GemvKnobs{8, 2, 1, 3, 1, 16, true, true, words, 2, true}),
            encode(gpu::GemvKnobs{2, 2, 4, 1, 1, 3, false, true, words}),
            encode(gpu::GemvKnobs{2, 1, 2, 1, 1, 5, false, false, words, 1, true})};
  }
  if (gpu::is_matmul(kernel)) return tiled_samples(find_gemm(body).value(), kernel.assumptions(), target.gpu());
  if (!kernel.is_single()) return gpu_bundle_samples(kernel, target);
  if (body.scan() != kNoTerm) return {encode(Scan{1, 32, 2}), encode(Scan{4, 16, 1}), encode(Scan{32, 2, 3})};
  Schedules schedules = gpu_stencils(kernel);
  if (body.has_reduction()) {
    for (const gpu::Reduction& how : gpu_reductions(body, target.gpu())) schedules.push_back(encode(how));
    return schedules;
  }
  std::array<int64_t, 3> widths{4, 1, 8};
  for (const Tiles& tiles : sample_tiles(body, gpu::kMaxTileBytes)) {
    const auto lanes = [&](int side) { return static_cast<int>(std::gcd(widths[side], tiles.points())); };
    schedules.push_back(encode(gpu::Transpose{tiles.lengths(), tiles.points() > 128 ? 256 : 32, {lanes(0), lanes(1)}}));
    std::rotate(widths.begin(), widths.begin() + 1, widths.end());
  }
  for (const Pointwise& how : {Pointwise{32, 1, 3}, {4, 4, 2}, {64, 8, 1}})
    schedules.push_back(encode(made_legal(how, body)));
  for (const int lanes : {4, 1}) {
    const Pointwise how = by_columns(body, Pointwise{32, lanes, 3});
    if (how.column_axes > 0) schedules.push_back(encode(how));
  }
  return schedules;
}

}  // namespace

std::vector<Schedule> sample_schedules(const Target& target, const Bundle& kernel) {
  if (const auto* outer = dynamic_cast<const ForwardingTarget*>(&target))
    return sample_schedules(*outer->inner, kernel);
  const auto* gpu = dynamic_cast<const gpu::GpuTarget*>(&target);
  return gpu != nullptr ? gpu_samples(kernel, *gpu) : cpu_samples(kernel);
}

}  // namespace fusile
