#include "backend/cpu/schedules/stencil.h"

#include <algorithm>

#include "backend/cpu/schedules/choose.h"
#include "kernel/code/emitter.h"
#include "kernel/patterns/gemm.h"

namespace fusile::cpu {
namespace {

/// Of a tile, where the number of positions is dynamic.
constexpr int kUsualHeight = 8;
/// More taps than this along one axis would make the code long.
constexpr int64_t kMaxUnrolled = 16;
/// The products that are worth a thread.
constexpr int64_t kStencilGrain = 1 << 16;
/// A task has at most so many vectors, which bounds the imbalance between threads.
constexpr int64_t kMaxVectors = 64;
constexpr int64_t kLeastPrefetchBytes = 4096;

/// Each list but `outer`, `inner` and `taps` has one axis, or none.
struct StencilAxes {
  std::vector<int> outer;
  std::vector<int> tile;
  std::vector<int> inner;  ///< those that lie between the tile's and the vectors' in memory
  std::vector<int> vector;
  std::vector<int> taps;
  std::vector<int> unrolled;  ///< the taps that move the image as the tile's axis does
};

StencilAxes sort_axes(const Gemm& gemm) {
  const Body& body = gemm.body;
  const int side = gemm.stencil_image().value();
  const Access& image = gemm.factor(side).load;
  StencilAxes axes{.outer = by_stride(body, image, ~body.reduced_axes()),
                   .taps = by_stride(body, image, body.reduced_axes())};
  const auto move_last = [](std::vector<int>& from, std::vector<int>& to, const auto& suits) {
    const auto found = std::find_if(from.rbegin(), from.rend(), suits);
    if (found == from.rend()) return;
    to = {*found};
    std::erase(from, to[0]);
  };
  const auto stride = [&](int axis) { return typical_stride(body, image, axis); };
  move_last(axes.outer, axes.vector, [&](int axis) { return stride(axis) > 0; });
  move_last(axes.outer, axes.tile, [&](int axis) { return (gemm.factor(1 - side).load.axes >> axis & 1) == 0; });
  while (!axes.tile.empty() && !axes.outer.empty() && stride(axes.outer.back()) < stride(axes.tile[0])) {
    axes.inner.insert(axes.inner.begin(), axes.outer.back());
    axes.outer.pop_back();
  }
  const auto is_short = [&](int tap) {
    return body.axes[tap].extent.constant().value_or(kMaxUnrolled + 1) <= kMaxUnrolled;
  };
  const double pitch =
      axes.vector.empty() ? 0 : stride(axes.vector[0]) * static_cast<double>(gemm.count(axes.vector).hint());
  move_last(axes.taps, axes.unrolled, [&](int tap) { return is_short(tap) && 2 * stride(tap) > pitch; });
  if (axes.unrolled.empty()) move_last(axes.taps, axes.unrolled, is_short);
  return axes;
}

/// The tests in the conjunction `guard` that vary along none of the axes.
std::vector<TermId> tests_apart_from(const Body& body, TermId guard, AxisSet axes) {
  if (guard == kNoTerm) return {};
  const Term& term = body.terms[guard];
  if (term.as<term::NonNegative>() != nullptr && (term.axes & axes) == 0) return {guard};
  if (!term.applies(ScalarOp::And)) return {};
  std::vector<TermId> tests = tests_apart_from(body, term.operands[0], axes);
  std::ranges::copy(tests_apart_from(body, term.operands[1], axes), std::back_inserter(tests));
  return tests;
}

/// Whether running a point twice does no more than running it once.
bool is_idempotent(const Body& body) {
  const auto reads_own_result = [&](const Access& access) {
    return !access.is_store && body.buffers[access.buffer].written;
  };
  const auto combines = [](const Body::Store& store) { return store.combine.has_value(); };
  return std::ranges::none_of(body.buffers, &Body::Buffer::shares_memory) &&
         std::ranges::none_of(accesses(body), reads_own_result) && std::ranges::none_of(body.stores, combines);
}

/// So many neighbours along an axis: the lanes of a vector, or the positions of a tile.
struct Run {
  Expr first;
  bool is_whole;
};

/// If `may_overlap`, the last run reaches back into the one before it, and so needs no mask.
Run run_at(CodeBuilder& code, const Expr& number, int length, const Expr& extent, bool may_overlap) {
  const bool divides = exact_div(extent, length).has_value();
  if (divides || !may_overlap || !known_at_most(length, extent)) return {number * length, divides};
  return {code.name(code.index(min(number * length, extent - length)), extent - length + 1), true};
}

class StencilWriter {
 public:
  StencilWriter(const Gemm& gemm, const Stencil& how)
      : gemm_(gemm),
        image_(gemm.factor(gemm.stencil_image().value()).load),
        padding_guard_(gemm.body.terms[image_.id].guard),
        axes_(sort_axes(gemm)),
        lanes_(how.lanes),
        height_(axes_.tile.empty() ? 1 : how.height),
        positions_(gemm.count(axes_.tile)),
        length_(gemm.count(axes_.vector)),
        grid_{gemm.count(axes_.outer), ceil_div(positions_, height_), gemm.count(axes_.inner),
              ceil_div(length_, kMaxVectors * lanes_)} {}

  Expr tasks() const { return element_count(grid_); }

  void emit(CodeBuilder& code, const Expr& task) const {
    const Shape place = unflatten_index(task, grid_);
    const Emitter outer = Emitter(gemm_.body, code).at(axes_.outer, place[0]).at(axes_.inner, place[2]);
    const Expr first = place[3] * kMaxVectors;
    const Run tile = run_at(code, place[1], height_, positions_, true);
    const auto take_vector = [&](const Expr& number) {
      const Run vector = run_at(code, first + number, lanes_, length_, grid_[3] == 1 && is_idempotent(gemm_.body));
      const Expr lanes = vector.first + CodeBuilder::lane(lanes_);
      const Emitter of_vector = outer.at(axes_.vector, lanes, vector.is_whole ? kNoReg : code.less(lanes, length_));
      emit_epilogue(code, sum_tile(code, of_vector, tile), of_vector, place[1] * height_, tile);
    };
    code.loop(0, min(kMaxVectors, ceil_div(length_, lanes_) - first), take_vector, 1,
              min(kMaxVectors, ceil_div(length_, lanes_)));
  }

 private:
  /// Returns the buffer of the sums.
  int sum_tile(CodeBuilder& code, const Emitter& of_vector, const Run& tile) const {
    std::vector<Reg> sums(height_);
    for (Reg& sum : sums) sum = code.variable(code.constant(0.0, {DType::Float32, lanes_}));
    // One branch for a whole row of taps spares each of its loads a mask.
    const std::vector<TermId> tests = tests_apart_from(
        gemm_.body, padding_guard_, set_of(axes_.tile) | set_of(axes_.unrolled) | set_of(axes_.vector));
    code.loop(0, gemm_.count(axes_.taps), [&](const Expr& tap) {
      Emitter row = of_vector.at(axes_.taps, tap);
      Reg is_inside = kNoReg;
      for (const TermId test : tests) is_inside = code.both(is_inside, row.value(test));
      if (!tests.empty())
        code.when(code.apply(ScalarOp::Not, {is_inside}), [&] { add_row(code, row, tile, sums, true); });
      for (const TermId test : tests) row.bind(test, code.constant(int64_t{1}, {DType::Bool}));
      code.when(is_inside, [&] { add_row(code, row, tile, sums, false); });
    });
    const int buffer = code.allocate(Code::Buffer::Space::Local, DType::Float32, int64_t{height_} * lanes_);
    for (int i = 0; i < height_; ++i) code.store(buffer, i * lanes_ + CodeBuilder::lane(lanes_), code.read(sums[i]));
    return buffer;
  }

  void add_row(CodeBuilder& code, const Emitter& row, const Run& tile, std::span<const Reg> sums,
               bool is_padding) const {
    // LLVM merges the loads of one address, so each position can ask for all of its taps.
    for (int i = 0; i < height_; ++i) {
      const Expr position = tile.first + i;
      const Emitter of_position =
          row.at(axes_.tile, position, tile.is_whole ? kNoReg : code.less(position, positions_));
      Reg sum = code.read(sums[i]);
      for (int64_t unrolled = 0; unrolled < gemm_.count(axes_.unrolled).hint(); ++unrolled) {
        Emitter point = of_position.at(axes_.unrolled, unrolled);
        if (is_padding) point.bind(padding_guard_, code.constant(int64_t{0}, {DType::Bool}));
        sum = code.apply(ScalarOp::Fma, {point.value(gemm_.factor(0).value), point.value(gemm_.factor(1).value), sum});
      }
      code.write(sums[i], sum);
    }
  }

  /// For the positions from `first` on. It is a loop, since the rest of the body may be long.
  void emit_epilogue(CodeBuilder& code, int sums, Emitter of_vector, const Expr& first, const Run& tile) const {
    of_vector.hoist();
    const auto finish = [&](const Expr& number) {
      Emitter points = of_vector.at(axes_.tile, first + number);
      points.bind(gemm_.products[0].sum,
                  code.load(sums, (first - tile.first + number) * lanes_ + CodeBuilder::lane(lanes_)));
      if (walks_across_memory()) prefetch(code, points);
      points.store_all();
    };
    code.loop(0, min(height_, positions_ - first), finish, 1, height_);
  }

  /// In channels-last, a tile takes one vector from each pixel in turn, which the hardware's prefetcher cannot follow.
  bool walks_across_memory() const {
    return !axes_.tile.empty() && !axes_.unrolled.empty() && stride_of(image_, axes_.unrolled) == length_.hint() &&
           !image_.offset.mentions(Role::Data) && prefetch_distance(gemm_.body, (positions_ * length_).hint()) > 0;
  }
  int64_t stride_of(const Access& access, std::span<const int> axis) const {
    return hinted_stride(gemm_.body, access, axis[0]);
  }

  /// What a later tile stores at this point, and those of its taps that no earlier row of results has read.
  void prefetch(CodeBuilder& code, const Emitter& points) const {
    const auto fetch = [&](const Access& access, Emitter at) {
      const int64_t least = kLeastPrefetchBytes / byte_size(gemm_.body.buffers[access.buffer].dtype);
      const int64_t ahead = round_up(least, std::max<int64_t>(stride_of(access, axes_.tile), 1) * height_);
      const Expr offset = substitute(at.locate(access.offset), Role::Lane, Shape{0}) + ahead;
      code.append({ins::Prefetch{access.buffer}, {}, {code.index(offset)}});
    };
    if (!gemm_.body.stores[0].scatters) fetch(first_store(gemm_.body), points);
    const Expr rows = gemm_.count(axes_.taps);
    const int64_t step = std::min(stride_of(image_, axes_.tile) / length_.hint(), gemm_.count(axes_.unrolled).hint());
    for (int64_t row = 0; row < std::min(step, rows.hint()); ++row) {
      for (int64_t column = 0; column < step; ++column)
        fetch(image_, points.at(axes_.taps, max(rows - 1 - row, 0)).at(axes_.unrolled, column));
    }
  }

  const Gemm& gemm_;
  const Access& image_;
  const TermId padding_guard_;
  const StencilAxes axes_;
  const int lanes_;
  const int height_;
  const Expr positions_;  ///< along the tile's axis
  const Expr length_;     ///< along the vectors'
  const Shape grid_;
};

}  // namespace

bool is_stencil(const Bundle& kernel) {
  const std::optional<Gemm> gemm = find_gemm(kernel.body());
  return gemm && gemm->dtype() == DType::Float32 && gemm->stencil_image();
}

Offer choose_stencil(const Bundle& kernel, const CpuInfo& cpu) {
  const Gemm gemm = find_gemm(kernel.body()).value();
  const StencilAxes axes = sort_axes(gemm);
  int lanes = cpu.lanes();
  while (lanes > 4 && known_at_most(gemm.count(axes.vector), lanes / 2)) lanes /= 2;
  const std::optional<int64_t> positions = gemm.count(axes.tile).constant();
  // The sums take half the registers.
  const int64_t tallest = cpu.vector_registers() / 2;
  const int height = positions ? static_cast<int>(even_part(std::max<int64_t>(*positions, 1), tallest)) : kUsualHeight;
  return encode(Stencil{lanes, height, kStencilGrain});
}

Lowered lower_stencil(const Bundle& kernel, const Schedule& schedule, const CpuInfo& /*cpu*/) {
  const Gemm gemm = find_gemm(kernel.body()).value();
  const StencilWriter writer(gemm, decode<Stencil>(schedule));
  return {{make_launch(signature_of(gemm.body, kernel.assumptions()), writer.tasks(), gemm.body.points(),
                       [&](CodeBuilder& code, const Expr& task) { writer.emit(code, task); })}};
}

}  // namespace fusile::cpu
