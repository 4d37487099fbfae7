#include "backend/cpu/schedules/stencil.h"

#include <algorithm>

#include "kernel/code/emitter.h"
#include "kernel/patterns/gemm.h"

namespace fusile::cpu {
namespace {

constexpr int64_t kMaxStencilHeight = 8;
/// More taps than this along one axis would make the code long.
constexpr int64_t kMaxUnrolled = 16;
/// The products that are worth a thread.
constexpr int64_t kStencilGrain = 1 << 16;
/// A task has at most so many vectors, which bounds the imbalance between threads.
constexpr int64_t kMaxVectors = 64;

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

class StencilWriter {
 public:
  StencilWriter(const Gemm& gemm, const Stencil& how)
      : gemm_(gemm),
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
    const auto take_vector = [&](const Expr& vector) {
      const Expr lanes = (first + vector) * lanes_ + CodeBuilder::lane(lanes_);
      const Emitter of_vector =
          outer.at(axes_.vector, lanes, exact_div(length_, lanes_) ? kNoReg : code.less(lanes, length_));
      const auto at_position = [&](int number) {
        const Expr position = place[1] * height_ + number;
        return of_vector.at(axes_.tile, position,
                            exact_div(positions_, height_) ? kNoReg : code.less(position, positions_));
      };
      emit_epilogue(code, sum_tile(code, at_position), of_vector, place[1]);
    };
    code.loop(0, min(kMaxVectors, ceil_div(length_, lanes_) - first), take_vector, 1,
              min(kMaxVectors, ceil_div(length_, lanes_)));
  }

 private:
  /// Returns the buffer of the sums.
  int sum_tile(CodeBuilder& code, const std::function<Emitter(int)>& at_position) const {
    std::vector<Reg> sums(height_);
    for (Reg& sum : sums) sum = code.variable(code.constant(0.0, {DType::Float32, lanes_}));
    code.loop(0, gemm_.count(axes_.taps), [&](const Expr& tap) {
      // LLVM merges the loads of one address, so each position can ask for all of its taps.
      for (int i = 0; i < height_; ++i) {
        const Emitter of_tap = at_position(i).at(axes_.taps, tap);
        Reg sum = code.read(sums[i]);
        for (int64_t unrolled = 0; unrolled < gemm_.count(axes_.unrolled).hint(); ++unrolled) {
          Emitter point = of_tap.at(axes_.unrolled, unrolled);
          sum =
              code.apply(ScalarOp::Fma, {point.value(gemm_.factor(0).value), point.value(gemm_.factor(1).value), sum});
        }
        code.write(sums[i], sum);
      }
    });
    const int buffer = code.allocate(Code::Buffer::Space::Local, DType::Float32, int64_t{height_} * lanes_);
    for (int i = 0; i < height_; ++i) code.store(buffer, i * lanes_ + CodeBuilder::lane(lanes_), code.read(sums[i]));
    return buffer;
  }

  /// A loop, since the rest of the body may be long.
  void emit_epilogue(CodeBuilder& code, int sums, Emitter of_vector, const Expr& tile) const {
    of_vector.hoist();
    const auto finish = [&](const Expr& number) {
      Emitter points = of_vector.at(axes_.tile, tile * height_ + number);
      points.bind(gemm_.products[0].sum, code.load(sums, number * lanes_ + CodeBuilder::lane(lanes_)));
      points.store_all();
    };
    code.loop(0, min(height_, positions_ - tile * height_), finish, 1, height_);
  }

  const Gemm& gemm_;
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
  return encode(Stencil{
      lanes,
      static_cast<int>(even_part(std::max<int64_t>(positions.value_or(kMaxStencilHeight), 1), kMaxStencilHeight)),
      kStencilGrain});
}

Lowered lower_stencil(const Bundle& kernel, const Schedule& schedule, const CpuInfo& /*cpu*/) {
  const Gemm gemm = find_gemm(kernel.body()).value();
  const StencilWriter writer(gemm, decode<Stencil>(schedule));
  return {{make_launch(signature_of(gemm.body, kernel.assumptions()), writer.tasks(), gemm.body.points(),
                       [&](CodeBuilder& code, const Expr& task) { writer.emit(code, task); })}};
}

}  // namespace fusile::cpu
