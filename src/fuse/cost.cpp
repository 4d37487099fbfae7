#include "fuse/cost.h"

#include <algorithm>
#include <numeric>

#include "kernel/patterns/attention.h"
#include "kernel/patterns/gemv.h"
#include "kernel/patterns/stencil.h"
#include "kernel/patterns/transposition.h"

namespace fusile {
namespace {

/// How much more a byte costs when neighbouring lanes do not touch neighbouring elements.
constexpr double kScatteredPenalty = 3;
/// How much of that a transposing tile saves.
constexpr double kTiledShare = 0.9;

/// Arithmetic mostly hides behind memory traffic, or the reverse. This much of the lesser still shows.
constexpr double kExposedShare = 0.25;

/// Each entry of the batch computes the weight again, even if they all share it.
double gemv_work(const Gemv& gemv) {
  const std::vector<bool> is_weight = gemv.weight_terms();
  double work = total_work(gemv.body);
  for (size_t id = 0; id < is_weight.size(); ++id) {
    const Term& term = gemv.body.terms[id];
    AxisSet axes = term.axes;
    for (const int axis : gemv.outer) axes |= AxisSet{1} << axis;
    if (is_weight[id]) work += work_of(term) * (point_count(gemv.body, axes) - point_count(gemv.body, term.axes));
  }
  return work;
}

/// Axes of which the last is the one that the results' vectors run along.
std::vector<int> vector_order(const Gemm& gemm) {
  if (gemm.reuses_both()) return gemm.own[gemm.inner_factor()];
  const std::optional<int> image = gemm.stencil_image();
  return image ? by_stride(gemm.body, gemm.factor(*image).load, ~gemm.body.reduced_axes()) : memory_order(gemm.body);
}

double bytes_of_spilled_totals(const Body& body) {
  const auto most = static_cast<double>(body.target->max_totalled_row_bytes);
  if (most == 0 || !body.totals_columns()) return 0;
  const Access largest =
      std::ranges::max(accesses(body), {}, [](const Access& each) { return each.is_store ? 0 : each.bytes; });
  if (point_count(body, body.reduced_axes()) * byte_size(body.buffers[largest.buffer].dtype) <= most) return 0;
  double bytes = 0;
  for (const Body::Store& store : body.stores) {
    if (store.totals_columns())
      bytes += 2 * point_count(body, ~AxisSet{0}) * byte_size(body.buffers[store.buffer].dtype);
  }
  return bytes;
}

}  // namespace

double distinct_bytes(const Body& body) {
  std::vector<double> bytes(body.buffers.size());
  for (const Access& access : accesses(body)) {
    const Body::Buffer& buffer = body.buffers[access.buffer];
    const double whole = static_cast<double>(buffer.span.hint()) * byte_size(buffer.dtype);
    bytes[access.buffer] = std::min(bytes[access.buffer] + access.bytes, whole);
  }
  return std::accumulate(bytes.begin(), bytes.end(), 0.0);
}

Features features_of(const Body& body) {
  if (const std::optional<Gemv> gemv = find_gemv(body)) return {distinct_bytes(body), 0, 0, gemv_work(*gemv)};
  // A matrix product packs its factors, and then walks its results.
  const std::optional<Attention> attention = find_attention(body);
  const std::optional<Gemm> gemm = attention ? attention->last_product() : find_gemm(body);
  const std::vector<int> order = gemm ? vector_order(*gemm) : memory_order(body);
  Features features{distinct_bytes(body) + (gemm ? 0 : bytes_of_spilled_totals(body)), 0, 0, total_work(body)};
  const auto count = [&](const Access& access, double scattered_share, double distant_share) {
    const int64_t stride = order.empty() ? 0 : hinted_stride(body, access, order.back());
    if (stride > 1) features.scattered_bytes += scattered_share * access.bytes;
    // Its lanes are a line apart, and its lines do not stay in the cache for their neighbours.
    const bool is_distant = stride * byte_size(body.buffers[access.buffer].dtype) >= body.target->line_bytes &&
                            2 * access.bytes > static_cast<double>(body.target->core_cache_bytes);
    if (is_distant) features.distant_bytes += distant_share * access.bytes;
  };
  for (const Access& access : accesses(body)) {
    if (!gemm || (access.axes & body.reduced_axes()) == 0) count(access, 1, 1);
  }
  // A stencil's tile has vectors along any axis.
  if (features.scattered_bytes > 0 && body.has_reduction() && shares_windows(*body.target)) {
    if (const std::optional<Window> window = find_window(body); window && (window->overlaps || window->crosses))
      return {features.bytes, (1 - kTiledShare) * std::min(features.scattered_bytes, features.bytes), 0, features.work};
  }
  // A tile brings its two groups in line.
  if (const auto transposition = features.scattered_bytes > 0 && !gemm ? find_transposition(body) : std::nullopt) {
    for (const Transposition::Side& side : transposition->sides) {
      for (const Access& access : side.accesses) count(access, -kTiledShare, -1);
    }
  }
  return features;
}

double estimate_seconds(const Body& body) {
  const TargetInfo& machine = *body.target;
  const auto [bytes, scattered_bytes, distant_bytes, work] = features_of(body);
  const double traffic =
      bytes + scattered_bytes * (kScatteredPenalty - 1) + distant_bytes * machine.uncoalesced_penalty;
  const double moving = traffic / machine.bytes_per_second;
  const double computing = work / machine.additions_per_second;
  return machine.launch_seconds + std::max(moving, computing) + kExposedShare * std::min(moving, computing);
}

}  // namespace fusile
