#include "backend/gpu/schedules/gemv/layout.h"

#include <algorithm>
#include <bit>
#include <set>

namespace fusile::gpu {

std::vector<Reg> scalars_of(CodeBuilder& code, Reg vector, int lanes) {
  std::vector<Reg> scalars(lanes, vector);
  for (int lane = 0; lane < lanes && code.type(vector).lanes > 1; ++lane)
    scalars[lane] = code.shuffle({vector}, {lane});
  return scalars;
}

GemvLayout::GemvLayout(const Gemv& gemv, const GemvKnobs& knobs, const GpuInfo& gpu)
    : how(knobs),
      features_of_thread(gemv.across ? how.lanes : 2 * how.tiles),
      codes(static_cast<int>(gemv.count(gemv.unrolled).hint())),
      depth_lanes(gemv.across ? static_cast<int>(std::bit_ceil<unsigned>(divide_up(4, codes))) : how.lanes),
      line(gemv.count(gemv.line)),
      pieces(gemv.count(gemv.groups) * ceil_div(line, depth_lanes)) {
  how.mma &= gemv.narrow_dtype && gpu.has_mma();
  how.early &= gpu.starts_kernels_early;
  how.resident = std::clamp(gpu.threads_per_multiprocessor / threads(), 1, how.resident);

  // The rest is for the norms.
  const int64_t room = gpu.shared_bytes - kMaxSharedBytes / 8;
  const auto bytes_of_sums = [&] {
    return std::ssize(gemv.products) * how.split * how.rows * features() * byte_size(gemv.dtype());
  };
  const int step = how.mma ? kGroups : 1;
  const int64_t most_rows = std::max<int64_t>(gemv.count(gemv.rows).range().max, 1);
  how.rows = static_cast<int>(round_up(std::min<int64_t>(most_rows, how.rows), step));
  while (how.rows > step && bytes_of_sums() > room) how.rows -= step;
  live_rows = std::min<int64_t>(most_rows, how.rows);
  fits = bytes_of_sums() <= room;

  std::set<TermId> activations;
  int64_t bytes = bytes_of_sums();
  for (const Gemv::Product& product : gemv.products) activations.insert(factors(product)[0]);
  for (const TermId each : activations) bytes += staged_elements() * byte_size(gemv.body.terms[each].dtype);
  how.staged &= pieces.constant() > 0 && bytes <= room;
}

GemvLayout::Piece GemvLayout::piece(CodeBuilder& code, const Expr& unit, const Expr& quarter, bool may_be_last) const {
  const bool fills_lanes = exact_div(line, depth_lanes).has_value();
  const bool is_whole = !may_be_last || (fills_lanes && exact_div(pieces, kQuarters));
  const Expr wanted = unit * kQuarters + quarter;
  const Expr number = is_whole ? wanted : code.name(code.index(min(wanted, pieces - 1)), pieces);
  const auto [group, within] = divide(number, ceil_div(line, depth_lanes));
  Piece result{unit, group, within * depth_lanes};
  if (!fills_lanes) result.in_line = code.less(result.first + CodeBuilder::lane(depth_lanes), line);
  if (!is_whole) result.mask = code.both(result.in_line, code.less(wanted, pieces));
  return result;
}

Fragment GemvLayout::masked(CodeBuilder& code, Fragment fragment, const Piece& piece) const {
  if (piece.mask == kNoReg) return fragment;
  const std::vector<Reg> masks = scalars_of(code, piece.mask, depth_lanes);
  for (size_t i = 0; i < fragment.size(); ++i) fragment[i] = or_zero(code, masks[i % masks.size()], fragment[i]);
  return fragment;
}

}  // namespace fusile::gpu
