#include "backend/gpu/schedules/matmul/box_copies.h"

#include <limits>

namespace fusile::gpu {
namespace {

constexpr size_t kMostDims = 5;
constexpr int kMapBytes = 128;
constexpr int64_t kMostCoordinate = std::numeric_limits<int32_t>::max();

}  // namespace

std::optional<StridedFactor> as_strided_factor(const Tiling& tiling, const Tiling::Side& side, TermId factor,
                                               const Assumptions& assumptions) {
  const Body& body = tiling.gemm.body;
  const Term& term = body.terms[factor];
  const auto* load = term.as<term::Load>();
  if (load == nullptr || !term.operands.empty() || term.guard != kNoTerm) return {};
  const Access access{load->buffer, load->offset, term.axes};
  StridedFactor tensor{load->buffer, substitute(load->offset, Role::Axis, Shape(body.axes.size()))};
  std::vector<std::vector<int>> dims{tiling.depth, side.axes};
  if (side.rows_are_steps) std::swap(dims[0], dims[1]);
  for (const int axis : listed(term.axes & set_of(tiling.gemm.outer))) {
    tensor.outer.push_back(axis);
    dims.push_back({axis});
  }
  for (const std::vector<int>& axes : dims) {
    const std::optional<Expr> stride = stride_along(body, access, axes.back());
    if (!stride || stride->mentions(Role::Axis) || !is_linear(body, access, axes)) return {};
    tensor.sizes.push_back(tiling.gemm.count(axes));
    tensor.strides.push_back(*stride);
  }
  const auto is_aligned = [](const Expr& distance) { return known_divisor(distance) % kRun == 0; };
  const auto is_pitch = [&](const Expr& stride) { return is_aligned(stride) && known_at_most(0, stride); };
  const auto is_short = [&](const Expr& size) {
    return assumptions.narrow_indices || known_at_most(size, kMostCoordinate / 2);
  };
  const bool has_aligned_rows = assumptions.alignments[load->buffer] >= kWidestAccess && is_aligned(tensor.offset) &&
                                std::all_of(tensor.strides.begin() + 1, tensor.strides.end(), is_pitch);
  const bool has_sizes = dims.size() <= kMostDims && std::ranges::all_of(tensor.sizes, is_short) &&
                         known_less(0, tiling.gemm.count(tiling.depth));
  return tensor.strides[0] == 1 && has_aligned_rows && has_sizes ? std::optional(tensor) : std::nullopt;
}

int64_t BoxCopies::scratch_bytes(const Tiling& tiling) {
  // One more leaves room to align them.
  return kMapBytes * (std::ssize(tiling.rows.factors) + std::ssize(tiling.columns.factors) + 1);
}

BoxCopies::BoxCopies(CodeBuilder& code, const Tiling& tiling, const Assumptions& assumptions, const SharedFactor& left,
                     const SharedFactor& right, const Expr& block, const Expr& thread)
    : code_(code), tiling_(tiling), block_(block), thread_(thread), maps_(std::ssize(tiling.gemm.body.buffers)) {
  const int draft = code.allocate(Code::Buffer::Space::Shared, DType::Int32, kWarpThreads, kMapBytes);
  counters_ = code.allocate(Code::Buffer::Space::Shared, DType::Int64, tiling.how.stages);
  int boxes = 0;
  for (const bool is_left : {true, false}) {
    const Tiling::Side& side = is_left ? tiling.rows : tiling.columns;
    const int count = is_left ? tiling.how.rows() : tiling.how.columns;
    for (int k = 0; k < std::ssize(side.factors); ++k) {
      sources_.push_back({as_strided_factor(tiling, side, side.factors[k], assumptions).value(),
                          is_left ? &left : &right, is_left, side.rows_are_steps, count, k * count});
      boxes += count / sources_.back().box_rows();
    }
  }
  code.when(code.less(thread, kWarpThreads), [&] {
    for (size_t id = 0; id < sources_.size(); ++id) {
      const StridedFactor& tensor = sources_[id].tensor;
      std::vector<Reg> operands{map_of(id), code.index(tensor.offset)};
      for (size_t dim = 0; dim < tensor.sizes.size(); ++dim) {
        const int box = dim == 0 ? kBoxSide : dim == 1 ? sources_[id].box_rows() : 1;
        operands.insert(operands.end(),
                        {code.index(box), code.index(tensor.sizes[dim]), code.data(tensor.strides[dim])});
      }
      code.append({ins::MakeTensorMap{maps_, draft, tensor.buffer}, {}, operands});
    }
  });
  code.when(code.less(thread, tiling.how.stages), [&] {
    code.append({ins::ExpectBoxes{counters_, boxes}, {}, {code.index(thread)}});
  });
  code.append({ins::Barrier{}});
}

Reg BoxCopies::map_of(size_t source) const {
  return code_.index(block_ * scratch_bytes(tiling_) + static_cast<int64_t>(source) * kMapBytes);
}

void BoxCopies::start(const Expr& turn, const TilePlace& place, const Expr& step, Reg exists) const {
  code_.when(code_.both(code_.less(thread_, 1), exists), [&] {
    const Body& body = tiling_.gemm.body;
    Emitter entry = Emitter(body, code_).at(tiling_.gemm.outer, place.entry);
    for (size_t id = 0; id < sources_.size(); ++id) {
      const Source& source = sources_[id];
      const int bytes = source.box_rows() * kBoxSide * byte_size(tiling_.element);
      for (int first = 0; first < source.count; first += source.box_rows()) {
        Shape corner{step * kBoxSide, (source.is_left ? place.first_row : place.first_column) + first};
        if (source.rows_are_steps) std::swap(corner[0], corner[1]);
        for (const int axis : source.tensor.outer) corner.push_back(entry.locate(body.variable(axis)));
        // Either way, its rows or columns come one after another, each with the depth of a step.
        const Expr slot = mod(turn, tiling_.how.stages);
        const Expr to = slot * source.shared->sizes().slot_elements() + (source.first + first) * kBoxSide;
        std::vector<Reg> operands{code_.index(to), map_of(id), code_.index(slot)};
        for (const Expr& coordinate : corner) operands.push_back(code_.index(coordinate));
        code_.append({ins::StartBoxCopy{source.shared->buffer(), maps_, counters_, bytes}, {}, operands});
      }
    }
  });
}

void BoxCopies::await(const Expr& turn) const {
  const Division round = divide(turn, tiling_.how.stages);
  code_.append({ins::AwaitBoxes{counters_}, {}, {code_.index(round.remainder), code_.index(mod(round.quotient, 2))}});
}

}  // namespace fusile::gpu
