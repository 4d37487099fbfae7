#include "backend/gpu/schedules/stencil/tile_cost.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/gpu/schedules/stencil/tile_grid.h"

namespace fusile::gpu {
namespace {

constexpr int kMaxPeriod = 4;
constexpr double kBaseRegisters = 24;
/// A buffer with less than one in so many of the bytes stays in the first-level cache.
constexpr double kSmallStream = 16;
constexpr int64_t kBytesOfLine = 128;
constexpr int64_t kBytesOfSector = 32;

// The rest are fitted to 300 timings on an H100, of 50 kernels.

/// Of a multiprocessor, for all its threads, in the units of `work_of`.
constexpr double kWorkPerCycle = 160;
/// Of finding a tile's place along one axis, of an access with its address and mask, and of a step in combining a
/// total.
constexpr double kWorkOfAxis = 4;
constexpr double kWorkOfLoad = 5;
constexpr double kWorkOfStore = 1.5;
constexpr double kWorkOfExchange = 6.5;
/// What a warp's access takes in the first-level cache. A store passes through to the second.
constexpr double kCyclesOfLoadedLine = 0.25;
constexpr double kCyclesOfLoneSector = 1;
constexpr double kCyclesOfStoredLine = 5;
constexpr double kCyclesOfStoredSector = 0.5;
/// Of a byte that a neighbouring tile loads too, beside one from memory.
constexpr double kCostOfCachedByte = 0.3;
/// The time that memory takes beside its peak rate. It grows with a thread's registers, as fewer threads share it.
constexpr double kMemorySlowdown = 1.1;
constexpr double kSlowdownPerRegister = 0.0012;
/// What a multiprocessor must be waiting for, to cover the latency of memory.
constexpr double kBytesAwaited = 23 << 10;
/// The last threads finish alone.
constexpr double kCyclesOfLastWork = 2;
constexpr double kCyclesOfLastTrip = 125;

void keep_distinct(std::vector<int64_t>& numbers) {
  std::ranges::sort(numbers);
  numbers.erase(std::unique(numbers.begin(), numbers.end()), numbers.end());
}

/// How many different blocks of `size` the numbers lie in.
double blocks_among(std::vector<int64_t> numbers, int64_t size) {
  for (int64_t& number : numbers) number &= -size;
  keep_distinct(numbers);
  return static_cast<double>(numbers.size());
}

/// The least divisor of the axis that is left in the offset, or 1.
int period_in(const Expr& offset, int axis) {
  if ((axes_in(offset) >> axis & 1) == 0) return 1;
  int period = 1;
  for (const Expr& operand : offset.operands()) period = std::lcm(period, period_in(operand, axis));
  const bool divides = offset.kind() == Expr::Kind::FloorDiv || offset.kind() == Expr::Kind::Mod;
  const int64_t divisor = divides ? offset.operands()[1].constant().value_or(1) : 1;
  return divisor <= kMaxPeriod ? std::lcm(period, static_cast<int>(divisor)) : period;
}

/// The first load that moves as this one does. Or none, if it is a channel's scale, which a window's points all share.
TermId source_of_load(const Body& body, TermId id) {
  const Term& term = body.terms[id];
  const auto is_within = [&](const Term& other) {
    return other.as<term::Load>() != nullptr && other.axes != term.axes && (other.axes & term.axes) == term.axes;
  };
  if ((term.axes & body.reduced_axes()) == 0 && std::ranges::any_of(body.terms, is_within)) return kNoTerm;
  const auto moves_alike = [&](const Term& other) {
    return other.as<term::Load>() != nullptr && other.as<term::Load>()->offset == term.as<term::Load>()->offset;
  };
  return static_cast<TermId>(std::ranges::find_if(body.terms, moves_alike) - body.terms.begin());
}

}  // namespace

TileCost::TileCost(const Bundle& kernel, const GpuInfo& gpu)
    : body_(kernel.body()), gpu_(gpu), order_(thread_order(body_)), periods_(body_.axes.size(), 1) {
  for (const Access& access : accesses(body_)) add_access(access, kernel.assumptions());
  share_out_work();
}

void TileCost::add_access(const Access& access, const Assumptions& assumptions) {
  const std::vector<int64_t> origin = inner_point(body_);
  const int64_t start = offset_at(access.offset, origin);
  for (const int axis : listed(access.axes)) periods_[axis] = std::max(periods_[axis], period_in(access.offset, axis));
  const auto known = std::ranges::find_if(streams_, [&](const Stream& stream) {
    return stream.first.buffer == access.buffer && stream.first.axes == access.axes;
  });
  if (known != streams_.end()) return known->starts.push_back(start);

  const int bytes = byte_size(body_.buffers[access.buffer].dtype);
  Stream stream{
      access, {start}, {}, bytes, std::clamp(assumptions.alignments[access.buffer], bytes, kWidestAccess) / bytes};
  for (size_t axis = 0; axis < origin.size(); ++axis) {
    std::vector<int64_t>& steps = stream.steps.emplace_back();
    for (std::vector<int64_t> point = origin; steps.size() <= kMaxLength; ++point[axis])
      steps.push_back(offset_at(access.offset, point) - start);
  }
  streams_.push_back(std::move(stream));
}

void TileCost::share_out_work() {
  constexpr TermId kSeveral = -2;
  // By term: the one load that it is computed from. Tests of positions are shared too, or fold away.
  std::vector<TermId> source(body_.terms.size(), kNoTerm);
  for (TermId id = 0; id < body_.terms.size(); ++id) {
    const Term& term = body_.terms[id];
    const bool reduces = term.as<term::Reduce>() != nullptr;
    source[id] = term.as<term::Load>() != nullptr ? source_of_load(body_, id) : reduces ? kSeveral : kNoTerm;
    for (const TermId operand : term.operands) {
      if (source[operand] == kNoTerm || source[operand] == source[id]) continue;
      source[id] = source[id] == kNoTerm ? source[operand] : kSeveral;
    }
    const auto is_padding = [&] { return term.applies(ScalarOp::Select) && source[term.operands[0]] == kNoTerm; };
    if (source[id] == kNoTerm || term.as<term::Load>() != nullptr || is_padding()) continue;
    if (source[id] == kSeveral) {
      // A product and its sum are mostly one instruction.
      if (!reduces || !body_.terms[term.operands[0]].applies(ScalarOp::Mul))
        work_[term.axes | (reduces ? body_.reduced_axes() : 0)] += work_of(term);
      continue;
    }
    const Term& load = body_.terms[source[id]];
    std::ranges::find_if(streams_, [&](const Stream& stream) {
      return stream.first.buffer == load.as<term::Load>()->buffer && stream.first.axes == load.axes;
    })->work += work_of(term);
  }
}

TileCost::Footprint TileCost::footprint(const Stream& stream, const Stencil& how) const {
  std::vector<int64_t> offsets = stream.starts;
  int64_t width = stream.widest;
  for (const int axis : listed(stream.first.axes)) {
    const int length = how.lengths[axis];
    if (body_.axes[axis].extent != length) {
      const std::optional<Expr> stride = stride_along(body_, stream.first, axis);
      width = std::gcd(width, stride ? known_divisor(*stride) * length : stream.steps[axis][length]);
    }
    const size_t count = offsets.size();
    for (int step = 1; step < length; ++step) {
      for (size_t i = 0; i < count; ++i) offsets.push_back(offsets[i] + stream.steps[axis][step]);
    }
    keep_distinct(offsets);
  }
  const auto elements = static_cast<double>(offsets.size());
  const double words = blocks_among(offsets, std::clamp<int64_t>(4 / stream.element_bytes, 1, width));
  return {elements, blocks_among(offsets, width), words * std::max(1, stream.element_bytes / 4)};
}

/// The first point of each thread's tile.
std::vector<std::vector<int64_t>> TileCost::first_warp(const Stencil& how) const {
  const bool across = lies_across(body_, how, order_);
  const int teams = how.threads / how.team;
  const std::array grids{TileGrid(body_, how, order_, ~body_.reduced_axes()),
                         TileGrid(body_, how, order_, body_.reduced_axes())};
  std::vector<std::vector<int64_t>> points;
  for (int thread = 0; thread < kWarpThreads; ++thread) {
    const std::array numbers{across ? thread % teams : thread / how.team, across ? thread / teams : thread % how.team};
    std::vector<int64_t>& point = points.emplace_back(body_.axes.size());
    for (const int side : {0, 1}) {
      const Shape place = grids[side].place_of(numbers[side] % std::max<int64_t>(grids[side].count().hint(), 1));
      for (const int axis : grids[side].axes()) point[axis] = place[axis].hint() * how.lengths[axis];
    }
  }
  return points;
}

double TileCost::cycles_of_access(const Stream& stream, bool is_large, std::span<const std::vector<int64_t>> warp) {
  std::vector<int64_t> addresses;
  for (const std::vector<int64_t>& point : warp)
    addresses.push_back(offset_at(stream.first.offset, point) * stream.element_bytes);
  const double lines = blocks_among(addresses, kBytesOfLine);
  const double sectors = blocks_among(addresses, kBytesOfSector);
  if (stream.first.is_store) return kCyclesOfStoredLine * lines + kCyclesOfStoredSector * sectors;
  return (lines > 1 && sectors == lines && is_large ? kCyclesOfLoneSector : kCyclesOfLoadedLine) * lines;
}

double TileCost::bytes_of(const Stream& stream) const {
  const auto whole = static_cast<double>(body_.buffers[stream.first.buffer].span.hint() * stream.element_bytes);
  return std::min(stream.first.bytes * static_cast<double>(stream.starts.size()), whole);
}

TileCost::Estimate TileCost::estimate(const Stencil& how) const {
  const auto over = [&](AxisSet axes, const auto& each) {
    double product = 1;
    for (const int axis : order_) product *= (axes >> axis & 1) != 0 ? static_cast<double>(each(axis)) : 1;
    return product;
  };
  const auto length = [&](int axis) { return how.lengths[axis]; };
  const auto tiles = [&](int axis) { return divide_up(body_.axes[axis].extent.hint(), how.lengths[axis]); };
  const AxisSet reduced = body_.reduced_axes();
  const double sharers = how.team * how.split;
  const double threads = over(~reduced, tiles) * sharers;
  const double trips = std::ceil(over(reduced, tiles) / sharers);
  const auto repeats = [&](AxisSet axes) { return (axes & reduced) != 0 ? trips : 1; };
  const double rows = over(~reduced, length);

  double moved = 0;
  for (const Stream& stream : streams_) moved += bytes_of(stream);

  // For one thread.
  double work = rows * kWorkOfExchange * std::log2(sharers);
  for (const int axis : order_) work += tiles(axis) > 1 ? kWorkOfAxis * repeats(AxisSet{1} << axis) : 0;
  for (const auto& [axes, each] : work_) work += each * over(axes, length) * repeats(axes);
  double cache_cycles = 0;
  double requested = 0;
  double registers = kBaseRegisters + (trips > 1 ? rows : 0);
  const std::vector<std::vector<int64_t>> warp = first_warp(how);
  for (const Stream& stream : streams_) {
    const Footprint own = footprint(stream, how);
    const double times = repeats(stream.first.axes);
    work += times * own.accesses * (stream.first.is_store ? kWorkOfStore : kWorkOfLoad);
    work += times * own.elements * stream.work / static_cast<double>(stream.starts.size());
    const bool is_large = kSmallStream * stream.first.bytes > moved;
    cache_cycles += times * own.accesses * cycles_of_access(stream, is_large, warp) / kWarpThreads;
    if (stream.first.is_store) continue;
    // Some narrow elements are live in their widened form too.
    registers += own.words * (stream.element_bytes < 4 ? 1.5 : 1);
    if (is_large) requested += times * own.elements * stream.element_bytes;
  }

  const double cycles_per_byte = gpu_.cycles_per_second / gpu_.bytes_per_second;
  const double share = threads / gpu_.multiprocessors;
  const double resident = std::min(
      {share, static_cast<double>(gpu_.threads_per_multiprocessor), gpu_.registers_per_multiprocessor / registers});
  const std::array bounds{moved * cycles_per_byte * kMemorySlowdown * (1 + kSlowdownPerRegister * registers),
                          threads * requested * cycles_per_byte * kCostOfCachedByte,
                          threads * trips / resident * kBytesAwaited * cycles_per_byte, share * work / kWorkPerCycle,
                          share * cache_cycles};
  // The greatest bound hides most of the others.
  double cubes = 0;
  for (const double cycles : bounds) cubes += cycles * cycles * cycles;
  return {std::cbrt(cubes) + kCyclesOfLastWork * work + kCyclesOfLastTrip * trips, registers};
}

}  // namespace fusile::gpu
