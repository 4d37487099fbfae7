#include "backend/gpu/schedules/stencil/tile_memory.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "backend/gpu/gpu_info.h"
#include "support/error.h"

namespace fusile::gpu {
namespace {

/// The elements of one buffer that lie at constant distances from `base`.
template <class Element>
struct Run {
  int buffer;
  Expr base;
  std::map<int64_t, Element> elements = {};

  /// The most elements that one aligned access holds.
  int width(const CodeBuilder& code) const {
    const Code::Buffer& memory = code.buffer(buffer);
    const int most = std::max(1, std::min(memory.alignment, kWidestAccess) / byte_size(memory.dtype));
    return static_cast<int>(std::gcd(most, known_divisor(base)));
  }
};

template <class Element>
Element& element_at(std::vector<Run<Element>>& runs, int buffer, const Expr& offset) {
  const Expr& last = offset.kind() == Expr::Kind::Sum ? offset.operands().back() : offset;
  const int64_t distance = last.constant().value_or(0);
  const Expr base = offset - distance;
  auto run = std::ranges::find_if(runs, [&](const auto& each) { return each.buffer == buffer && each.base == base; });
  if (run == runs.end()) run = runs.insert(run, {buffer, base});
  return run->elements[distance];
}

int64_t aligned_down(int64_t distance, int width) { return distance & -int64_t{width}; }

/// One point's wish for an element.
struct Reader {
  TilePoint* point;
  TermId load;
  Reg guard;
};

/// Without the tests that are proven, so that points which load the same element get the same register.
Reg guard_at(const ThreadTile& tile, Emitter& point, TermId guard) {
  if (guard == kNoTerm) return kNoReg;
  const Term& term = tile.body.terms[guard];
  const auto* test = term.as<term::NonNegative>();
  FUSILE_CHECK(test != nullptr || term.applies(ScalarOp::And));
  const Reg holds = test != nullptr ? tile.code.less(-1, point.locate(test->value))
                                    : tile.code.both(guard_at(tile, point, term.operands[0]),
                                                     guard_at(tile, point, term.operands[1]));
  point.bind(guard, holds != kNoReg ? holds : tile.code.constant(int64_t{1}, {DType::Bool}));
  return holds;
}

/// By load: the terms that choose between it and zero by its guard, as a masked load does by itself.
std::multimap<TermId, TermId> find_zero_pads(const Body& body) {
  std::multimap<TermId, TermId> pads;
  for (TermId id = 0; id < body.terms.size(); ++id) {
    const Term& term = body.terms[id];
    if (!term.applies(ScalarOp::Select)) continue;
    const Term& load = body.terms[term.operands[1]];
    const auto* fill = body.terms[term.operands[2]].as<term::Constant>();
    if (load.as<term::Load>() != nullptr && load.guard == term.operands[0] && fill != nullptr &&
        to_bits(fill->value, term.dtype) == 0)
      pads.emplace(term.operands[1], id);
  }
  return pads;
}

struct VectorMask {
  Reg reg;
  bool is_guard;  ///< of all readers, wherever they exist
};

/// What a point that is guarded off or does not exist gets is never used, so the mask need only keep to the buffer.
/// But a guard that all readers share also gives them their padding.
VectorMask mask_of(const ThreadTile& tile, std::span<const Reader> readers, int buffer, const Expr& first, int width) {
  CodeBuilder& code = tile.code;
  const Reg guard = readers[0].guard;
  const bool is_guard = std::ranges::all_of(readers, [&](const Reader& each) { return each.guard == guard; });
  std::vector<int> least = readers[0].point->ragged_steps;
  AxisSet axes = 0;
  for (const Reader& reader : readers) {
    axes |= tile.body.terms[reader.load].axes;
    std::ranges::transform(least, reader.point->ragged_steps, least.begin(), std::ranges::min);
  }
  const Reg mask = code.both(is_guard ? guard : kNoReg, tile.exists(least, axes));
  const auto needs_it = [&](const Reader& each) {
    return (is_guard || each.guard == kNoReg) && each.point->ragged_steps == least &&
           tile.body.terms[each.load].axes == axes;
  };
  const Expr& span = tile.body.buffers[buffer].span;
  const bool has_whole_vectors = exact_div(span, width).has_value();
  if (has_whole_vectors && std::ranges::any_of(readers, needs_it)) return {mask, is_guard};
  const Reg ends_inside = code.less(has_whole_vectors ? first : first + CodeBuilder::lane(width), span);
  return {code.both(code.both(mask, code.less(-1, first)), ends_inside), is_guard};
}

struct Written {
  Reg value = kNoReg;
  Reg mask = kNoReg;
};

/// A point past the end of an axis may have the offset of another point, but never do both exist.
Written either_of(CodeBuilder& code, const Written& one, const Written& other) {
  if (one.value == kNoReg || other.mask == kNoReg) return other;
  if (one.mask == kNoReg) return one;
  return {code.apply(ScalarOp::Select, {one.mask, one.value, other.value}),
          code.apply(ScalarOp::Or, {one.mask, other.mask})};
}

Reg vector_of(CodeBuilder& code, std::vector<Reg> scalars) {
  if (std::ranges::count(scalars, scalars[0]) == std::ssize(scalars)) return scalars[0];
  // One instruction rounds two lanes.
  const auto is_rounded = [&](Reg reg) {
    const Instruction& made = code.instruction(reg);
    const auto* apply = std::get_if<ins::Apply>(&made.op);
    return apply != nullptr && apply->op == ScalarOp::Cast && is_half(made.type.dtype) &&
           code.type(made.operands[0]).dtype == DType::Float32;
  };
  const DType dtype = code.type(scalars[0]).dtype;
  if (std::ranges::all_of(scalars, is_rounded)) {
    for (Reg& scalar : scalars) scalar = code.instruction(scalar).operands[0];
  }
  std::vector<int> lanes(scalars.size());
  std::iota(lanes.begin(), lanes.end(), 0);
  return code.cast(code.shuffle(std::move(scalars), std::move(lanes)), dtype);
}

void store_run(CodeBuilder& code, const Run<Written>& run, bool has_masks) {
  for (auto element = run.elements.begin(); element != run.elements.end();) {
    const int64_t start = element->first;
    int width = run.width(code);
    while (aligned_down(start, width) != start ||
           std::distance(element, run.elements.lower_bound(start + width)) < width)
      width /= 2;
    std::vector<Reg> values;
    std::vector<Reg> masks;
    for (int lane = 0; lane < width; ++lane, ++element) {
      values.push_back(element->second.value);
      masks.push_back(has_masks ? element->second.mask : kNoReg);
    }
    if (std::ranges::count(masks, kNoReg) < width)
      std::ranges::replace(masks, kNoReg, code.constant(int64_t{1}, {DType::Bool}));
    code.store(run.buffer, run.base + start + CodeBuilder::lane(width), vector_of(code, values),
               vector_of(code, masks));
  }
}

}  // namespace

TilePoint ThreadTile::start() const { return {Emitter(body, code), std::vector<int>(body.axes.size())}; }

std::vector<TilePoint> ThreadTile::spread(const TilePoint& from, std::span<const int> axes) const {
  std::vector<TilePoint> points{from};
  for (const int& axis : axes) {
    const bool is_ragged = !exact_div(body.axes[axis].extent, lengths[axis]);
    std::vector<TilePoint> further;
    for (const TilePoint& point : points) {
      for (int step = 0; step < lengths[axis]; ++step) {
        further.push_back({point.emitter.at({&axis, 1}, place[axis] * lengths[axis] + step), point.ragged_steps});
        further.back().ragged_steps[axis] = is_ragged ? step : 0;
      }
    }
    points = std::move(further);
  }
  return points;
}

Reg ThreadTile::exists(std::span<const int> ragged_steps, AxisSet axes) const {
  Reg mask = kNoReg;
  for (size_t axis = 0; axis < ragged_steps.size(); ++axis) {
    if (ragged_steps[axis] == 0 || (axes >> axis & 1) == 0) continue;
    mask =
        code.both(mask, code.less(place[axis], ceil_div(body.axes[axis].extent - ragged_steps[axis], lengths[axis])));
  }
  return mask;
}

void load_tile(const ThreadTile& tile, std::span<TilePoint> points, std::span<const TermId> loads) {
  CodeBuilder& code = tile.code;
  std::vector<Run<std::vector<Reader>>> runs;
  for (TilePoint& point : points) {
    for (const TermId id : loads) {
      const Term& term = tile.body.terms[id];
      const term::Load& load = *term.as<term::Load>();
      const Reader reader{&point, id, guard_at(tile, point.emitter, term.guard)};
      element_at(runs, load.buffer, point.emitter.locate(load.offset)).push_back(reader);
    }
  }
  const std::multimap<TermId, TermId> pads = find_zero_pads(tile.body);
  for (const auto& run : runs) {
    const int widest = run.width(code);
    for (auto element = run.elements.begin(); element != run.elements.end();) {
      const auto end = run.elements.lower_bound(aligned_down(element->first, widest) + widest);
      int width = 1;
      while (aligned_down(element->first, width) + width <= std::prev(end)->first) width *= 2;
      const int64_t start = aligned_down(element->first, width);
      std::vector<Reader> readers;
      for (auto each = element; each != end; ++each) std::ranges::copy(each->second, std::back_inserter(readers));

      const VectorMask mask = mask_of(tile, readers, run.buffer, run.base + start, width);
      const Reg vector = code.load(run.buffer, run.base + start + CodeBuilder::lane(width), mask.reg);
      for (; element != end; ++element) {
        const Reg value = width == 1 ? vector : code.shuffle({vector}, {static_cast<int>(element->first - start)});
        for (const Reader& reader : element->second) {
          reader.point->emitter.bind(reader.load, value);
          for (auto [pad, last] = pads.equal_range(reader.load); mask.is_guard && pad != last; ++pad)
            reader.point->emitter.bind(pad->second, value);
        }
      }
    }
  }
}

void store_tile(const ThreadTile& tile, std::span<TilePoint> points, std::span<const int> stores) {
  CodeBuilder& code = tile.code;
  std::vector<Run<Written>> runs;
  for (TilePoint& point : points) {
    for (const int id : stores) {
      const Body::Store& store = tile.body.stores[id];
      Written& element = element_at(runs, store.buffer, point.emitter.locate(store.offset));
      element = either_of(code, element, {point.emitter.value(store.value), tile.exists(point.ragged_steps)});
    }
  }
  const auto store_runs = [&](bool has_masks) {
    for (const Run<Written>& run : runs) store_run(code, run, has_masks);
  };
  const Reg is_whole = tile.exists(points.back().ragged_steps);
  if (is_whole == kNoReg || runs.empty()) return store_runs(false);
  // Were each value used under its own mask alone, the compiler would move its loads there, and wait for each in turn.
  code.when(is_whole, [&] { store_runs(false); });
  code.when(code.apply(ScalarOp::Not, {is_whole}), [&] { store_runs(true); });
}

}  // namespace fusile::gpu
