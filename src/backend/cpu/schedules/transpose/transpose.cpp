#include "backend/cpu/schedules/transpose/transpose.h"

#include <algorithm>
#include <numeric>

#include "backend/cpu/schedules/tiling.h"
#include "backend/cpu/schedules/transpose/reorder.h"

namespace fusile::cpu {
namespace {

/// A line shorter than this goes on into the next dimension, if memory does.
constexpr int64_t kShortTransposedLine = 64;
constexpr int kTilesAhead = 2;
/// In additions, for each value that is sent.
constexpr int kMaxDirectWork = 8;

/// Shuffles of bytes are much cheaper than those of masks.
DType stored_as(DType dtype) { return dtype == DType::Bool ? DType::UInt8 : dtype; }

/// The code of one task.
class TileWriter {
 public:
  TileWriter(const Body& body, const Transposition& transposition, const Tiles& tiles, const Transpose& how,
             const CpuInfo& cpu, CodeBuilder& code)
      : body_(body),
        transposition_(transposition),
        tiles_(tiles),
        masks_narrow_loads_(cpu.has("avx512bw")),
        lanes_(how.lanes),
        streams_(how.stream),
        prefetches_(how.prefetch),
        code_(code) {}

  void write(const std::vector<TilePhase>& phases, const Expr& tile) {
    leading_side_ = phases[0].side;
    origin_ = tiles_.origin(tile, leading_side_);
    for (int dimension = 0; dimension < 4; ++dimension) {
      const Expr& extent = tiles_.extent(dimension);
      const int64_t length = tiles_.length(dimension);
      used_.push_back(exact_div(extent, length) ? length : min(length, extent - origin_[dimension]));
    }
    for (const TilePhase& phase : phases) perform(phase);
  }

 private:
  void perform(const TilePhase& phase) {
    const int other = 1 - phase.side;
    const Matrices matrices{
        tiles_.length(Tiles::kRest), tiles_.length(other), tiles_.length(phase.side), tiles_.length(Tiles::kCommon),
        used_[Tiles::kRest],         used_[other],         used_[phase.side]};
    const auto allocate = [&](TermId term) {
      return code_.allocate(Code::Buffer::Space::Local, stored_as(body_.terms[term].dtype),
                            matrices.buffer_elements(lanes_));
    };
    const bool is_direct = sends_directly(phase, matrices.method());
    staged_.clear();
    if (!is_direct) {
      std::ranges::transform(phase.sends, std::back_inserter(staged_), allocate);
      walk(phase, true);
    }
    std::vector<int> sent;
    for (size_t i = 0; i < phase.sends.size(); ++i) {
      const auto read = [&](const Expr& matrix, const Expr& row, const Expr& positions) {
        if (is_direct) return compute(phase, i, matrices.method(), matrix, row, positions);
        return code_.load(staged_[i], (matrix * matrices.rows + row) * matrices.columns * matrices.depth + positions);
      };
      sent.push_back(allocate(phase.sends[i]));
      // A square of 64-bit elements would not fit in the registers.
      const bool is_wide = byte_size(code_.buffer(sent[i]).dtype) == 8 && lanes_ > 1;
      emit_reorder(code_, read, sent[i], matrices, is_wide ? lanes_ / 2 : lanes_);
    }
    if (is_direct && !phase.stores.empty()) walk(phase, false);
    received_ = sent;
  }

  /// Whether the values go from memory straight into the shuffles, which then hide behind the wait for it. Their code
  /// is repeated for each row of a square, so it must be short.
  bool sends_directly(const TilePhase& phase, Matrices::Method method) const {
    using enum Matrices::Method;
    if (!phase.receives.empty() || method == Tiny || method == Runs) return false;
    if (!tiles_.axes(Tiles::kCommon).empty() || (method == Deinterleave && line_of(phase.side).first > 1)) return false;
    std::vector<bool> needed(body_.terms.size());
    for (const TermId term : phase.sends) needed[term] = true;
    int work = 0;
    for (auto id = static_cast<TermId>(needed.size()) - 1; id >= 0; --id) {
      const Term& term = body_.terms[id];
      if (!needed[id]) continue;
      const bool is_hard_to_mask =
          term.as<term::Load>() != nullptr && byte_size(term.dtype) < 4 && !masks_narrow_loads_;
      if (is_hard_to_mask || term.guard != kNoTerm) return false;
      for (const TermId operand : term.operands) needed[operand] = true;
      work += work_of(term);
    }
    return work <= kMaxDirectWork * std::ssize(phase.sends);
  }

  /// What the phase sends, at some positions past the start of a row.
  Reg compute(const TilePhase& phase, size_t send, Matrices::Method method, const Expr& matrix, const Expr& row,
              const Expr& positions) {
    const int other = 1 - phase.side;
    Emitter points = Emitter(body_, code_).at(tiles_.axes(Tiles::kRest), origin_[Tiles::kRest] + matrix);
    if (method == Matrices::Method::Deinterleave) {
      std::vector<int> axes = tiles_.axes(other);
      axes.insert(axes.end(), tiles_.axes(phase.side).begin(), tiles_.axes(phase.side).end());
      const int64_t columns = tiles_.length(phase.side);
      const Expr position = row * columns + positions;
      points = points.at(axes, origin_[other] * columns + position, code_.less(position, used_[other] * columns));
    } else {
      // Past the edge, the last row is read again.
      const bool is_inside = known_less(row, used_[other]);
      const Expr clamped = is_inside ? row : code_.name(code_.index(min(row, used_[other] - 1)), tiles_.length(other));
      points =
          points.at(tiles_.axes(other), origin_[other] + clamped)
              .at(tiles_.axes(phase.side), origin_[phase.side] + positions, code_.less(positions, used_[phase.side]));
    }
    if (send == 0) prefetch(phase, points, false);
    const Reg value = code_.cast(points.value(phase.sends[send]), stored_as(body_.terms[phase.sends[send]].dtype));
    return code_.widen(value, code_.type(code_.index(positions)).lanes);
  }

  /// The innermost dimensions of a walk, which vectors run along. All but the first of them are whole.
  struct Line {
    int first;  ///< its position in the walk
    std::vector<int> axes;
    int64_t inner_points = 1;
  };

  Line line_of(int side) const {
    const std::array<int, 4> order = Tiles::walk(side);
    Line line{3, tiles_.axes(Tiles::kCommon)};
    for (; line.first > 0 && tiles_.is_whole(order[line.first]); --line.first) {
      const int64_t points = line.inner_points * tiles_.length(order[line.first]);
      std::vector<int> axes = tiles_.axes(order[line.first - 1]);
      axes.insert(axes.end(), line.axes.begin(), line.axes.end());
      const auto goes_on = [&](const Access& access) { return is_linear(body_, access, axes); };
      // A broadcast operand would become a gather, which only a short line makes worthwhile.
      const auto is_done_with = [&](const Access& access) {
        return goes_on(access) ||
               std::ranges::count(transposition_.sides[1 - side].accesses, access.offset, &Access::offset) > 0;
      };
      const bool extends = points < kShortTransposedLine
                               ? std::ranges::all_of(transposition_.sides[side].accesses, goes_on)
                               : std::ranges::all_of(accesses(body_), is_done_with);
      if (line.first < 3 && !extends) break;
      line.axes = axes;
      line.inner_points = points;
    }
    return line;
  }

  void walk(const TilePhase& phase, bool prefetches) {
    const Line line = line_of(phase.side);
    const std::array<int, 4> order = Tiles::walk(phase.side);
    const std::function<void(int, Emitter, const Expr&)> descend = [&](int depth, Emitter emitter, const Expr& outer) {
      const int dimension = order[depth];
      const int64_t length = tiles_.length(dimension);
      if (depth == line.first)
        return sweep(phase, line, dimension, emitter, outer * length * line.inner_points, prefetches);
      const auto one_step = [&](const Expr& step) {
        descend(depth + 1, emitter.at(tiles_.axes(dimension), origin_[dimension] + step), outer * length + step);
      };
      code_.loop(0, used_[dimension], one_step, 1, length);
    };
    descend(0, Emitter(body_, code_), 0);
  }

  /// `start` is where the line lies in the buffers. Lines are written in order, so the last vector needs no mask there.
  void sweep(const TilePhase& phase, const Line& line, int dimension, const Emitter& emitter, const Expr& start,
             bool prefetches) {
    const int64_t columns = tiles_.length(dimension) * line.inner_points;
    const Tiling tiling(body_, line.axes, {std::ssize(line.axes), 1, columns, lanes_});
    const Segment segment{emitter, 0, origin_[dimension] * line.inner_points, used_[dimension] * line.inner_points,
                          std::gcd(known_divisor(tiling.line_length()), columns)};
    const bool streams = streams_ && !phase.stores.empty();
    const auto visit = [&](Points& points) {
      const Expr at = start + points.column - segment.first;
      if (prefetches) prefetch(phase, points.emitter, !streams);
      for (size_t i = 0; i < received_.size(); ++i) {
        const Reg value = code_.load(received_[i], at, points.emitter.mask());
        points.emitter.bind(phase.receives[i], code_.cast(value, body_.terms[phase.receives[i]].dtype));
      }
      for (size_t i = 0; i < staged_.size(); ++i) {
        code_.store(staged_[i], at, code_.cast(points.emitter.value(phase.sends[i]), code_.buffer(staged_[i]).dtype));
      }
      points.emitter.store(phase.stores, streams);
    };
    if (!streams) return tiling.sweep(code_, segment, 1, visit);
    tiling.sweep_aligned(code_, segment, body_.stores[phase.stores[0]].offset, 1, visit);
  }

  /// Lines are too short for the hardware to see a stream in them, so each point asks for its twin in a later tile.
  void prefetch(const TilePhase& phase, Emitter& points, bool stores_too) {
    const std::array<int, 4> order = Tiles::walk(leading_side_);
    const auto next =
        std::find_if(order.rbegin(), order.rend(), [&](int dimension) { return !tiles_.is_whole(dimension); });
    if (!prefetches_ || next == order.rend()) return;
    for (const Access& access : transposition_.sides[phase.side].accesses) {
      if (access.is_store && !stores_too) continue;
      prefetch_along(body_, code_, points, access, tiles_.axes(*next).back(), tiles_.length(*next) * kTilesAhead);
    }
  }

  const Body& body_;
  const Transposition& transposition_;
  const Tiles& tiles_;
  bool masks_narrow_loads_;
  int lanes_;
  bool streams_;
  bool prefetches_;
  CodeBuilder& code_;
  int leading_side_ = 0;  ///< the one in whose order tiles are numbered
  Shape origin_;
  Shape used_;  ///< by dimension: how much of the tile lies within the domain
  std::vector<int> staged_;
  std::vector<int> received_;
};

}  // namespace

Lowered lower_transpose(const Bundle& kernel, const Schedule& schedule, const CpuInfo& cpu) {
  const Body& body = kernel.body();
  const auto how = decode<Transpose>(schedule);
  const Transposition transposition = find_transposition(body).value();
  const Tiles tiles(body, transposition, how.tile);
  const auto write_tile = [&](CodeBuilder& code, const Expr& tile) {
    TileWriter(body, transposition, tiles, how, cpu, code).write(split_into_phases(body, transposition), tile);
  };
  return {{make_launch(signature_of(body, kernel.assumptions()), tiles.count(), body.points(), write_tile)}};
}

}  // namespace fusile::cpu
