#include "backend/cpu/schedules/matmul/packing.h"

#include <numeric>

#include "backend/cpu/schedules/transpose/reorder.h"
#include "runtime/cpu/kernel.h"

namespace fusile::cpu {
namespace {

/// The mask of positions in a vector, of which `multiple` divides the number that are visited.
Reg within(CodeBuilder& code, const Span& span, const Expr& positions, int64_t multiple) {
  const Expr& extent = span.dimension->extent;
  const bool fits = span.block() % multiple == 0 && exact_div(extent, multiple);
  return fits ? kNoReg : code.less(span.first + positions, extent);
}

void for_each_group(CodeBuilder& code, const Emitter& outer, const Depth& depth,
                    const std::function<void(const Expr& group, const Emitter& of_group)>& visit) {
  const auto one = [&](const Expr& group) { visit(group, outer.at(depth.groups.axes(), depth.groups.first + group)); };
  code.loop(0, depth.groups.used, one, 1, depth.groups.block());
}

/// So many positions of `span` from `first` on, as [step][position].
void pack_across(CodeBuilder& code, int lanes, const WordReader& words, const Emitter& of_group, const Span& span,
                 const Expr& first, int64_t count, const Span& line, const Panels& to) {
  std::vector<Emitter> vectors;
  for (int64_t i = 0; i < count; i += lanes) {
    const Expr positions = first + i + CodeBuilder::lane(lanes);
    vectors.push_back(of_group.at(span.axes(), span.first + positions, within(code, span, positions, count)));
  }
  const auto copy = [&](const Expr& step) {
    for (int64_t i = 0; i < std::ssize(vectors); ++i)
      code.store(to.buffer, to.start + step * count + i * lanes + CodeBuilder::lane(lanes),
                 words.across(vectors[i], step));
  };
  code.loop(0, line.used, copy, 1, line.block());
}

/// Makes the strips of a block's rows ready, each in its turn.
class StripWriter {
 public:
  using Visitor = std::function<void(const Expr& strip, const StripReader& rows)>;

  StripWriter(CodeBuilder& code, const Blocking& blocking, const Gemm::Product& product, const Block& block,
              const Depth& depth)
      : code_(code),
        blocking_(blocking),
        block_(block),
        depth_(depth),
        words_(code, blocking, product, blocking.of_rows, depth.line),
        height_(blocking.how.height),
        strips_(ceil_div(block.rows.used, height_)) {}

  void for_each_strip(const Visitor& visit) const {
    const bool lies_well = has_rows_in_place(blocking_.gemm, blocking_.atom, blocking_.of_rows);
    if (!lies_well && !words_.factor().runs_along_line && !blocking_.atom.has_tiles) return for_each_band(visit);
    const auto one = [&](const Expr& strip) {
      visit(strip, lies_well ? in_place(strip) : words_.factor().runs_along_line ? copied(strip) : transposed(strip));
    };
    code_.loop(0, strips_, one, 1, blocking_.strips());
  }

 private:
  Emitter row_of(const Expr& strip, const Expr& row) const {
    return block_.outer.clamped(block_.rows.axes(), block_.rows.first + strip * height_ + row, height_);
  }

  StripReader in_place(const Expr& strip) const {
    std::vector<Emitter> rows;
    for (int row = 0; row < (blocking_.atom.has_tiles ? 1 : height_); ++row) rows.push_back(row_of(strip, row));
    return [this, rows](const Expr& group) {
      std::vector<Emitter> of_group;
      for (const Emitter& row : rows) of_group.push_back(row.at(depth_.groups.axes(), depth_.groups.first + group));
      if (!blocking_.atom.has_tiles)
        return Lines{[this, of_group](int row, const Expr& step) { return words_.along(of_group[row], step, 1); }};
      const Access& load = words_.factor().load;
      return Lines{{},
                   load.buffer,
                   words_.offset(of_group[0], 0),
                   stride_along(blocking_.gemm.body, load, block_.rows.axes().back()).value()};
    };
  }

  /// Reads a buffer whose strides are given.
  StripReader reader(int buffer, const Expr& start, int64_t of_row, int64_t of_group, int64_t of_step) const {
    return [=, this](const Expr& group) {
      const Expr first = start + group * of_group;
      const auto read = [=, this](int row, const Expr& step) {
        return code_.load(buffer, first + row * of_row + step * of_step);
      };
      return Lines{read, buffer, first, of_row};
    };
  }

  /// As [row][group][step].
  StripReader copied(const Expr& strip) const {
    const int lanes = blocking_.lanes;
    const Span& line = depth_.line;
    // With a line more, the rows fall into different sets of the cache.
    const int64_t pitch = depth_.block() + kCacheLineBytes / sizeof(float);
    const int buffer = local(code_, blocking_.word_dtype(), height_ * pitch);
    code_.loop(0, height_, [&](const Expr& row) {
      for_each_group(code_, row_of(strip, row), depth_, [&](const Expr& group, const Emitter& of_group) {
        const auto copy = [&](const Expr& vector) {
          code_.store(buffer, row * pitch + group * line.block() + vector * lanes + CodeBuilder::lane(lanes),
                      words_.along(of_group, vector * lanes, lanes));
        };
        code_.loop(0, ceil_div(line.used, lanes), copy, 1, line.block() / lanes);
      });
    });
    return reader(buffer, 0, pitch, line.block(), 1);
  }

  /// As [group][row][step], which tiles need even where vectors run across the rows.
  StripReader transposed(const Expr& strip) const {
    const Span& line = depth_.line;
    const int buffer = local(code_, blocking_.word_dtype(), height_ * depth_.block());
    for_each_group(code_, block_.outer, depth_, [&](const Expr& group, const Emitter& of_group) {
      const auto read = [&](const Expr& /*matrix*/, const Expr& step, const Expr& rows) {
        const Expr positions = strip * height_ + rows;
        const Reg mask = within(code_, block_.rows, positions, height_);
        return code_.widen(words_.across(of_group.at(block_.rows.axes(), block_.rows.first + positions, mask), step),
                           blocking_.lanes);
      };
      emit_reorder(code_, read, buffer,
                   {1, line.block(), height_, 1, 1, line.used, height_, group * height_ * line.block()},
                   blocking_.lanes);
    });
    return reader(buffer, 0, line.block(), height_ * line.block(), 1);
  }

  /// Vectors run across the rows, so a band of strips is packed at once, as [group][step][row].
  void for_each_band(const Visitor& visit) const {
    const int lanes = blocking_.lanes;
    const int64_t band = std::min(std::lcm<int64_t>(height_, lanes) / height_, blocking_.strips());
    const int64_t pitch = round_up(band * height_, lanes);
    const int64_t of_group = depth_.line.block() * pitch;
    const int buffer = local(code_, blocking_.word_dtype(), depth_.block() * pitch);
    const auto one_band = [&](const Expr& number) {
      for_each_group(code_, block_.outer, depth_, [&](const Expr& group, const Emitter& place) {
        pack_across(code_, lanes, words_, place, block_.rows, number * band * height_, pitch, depth_.line,
                    {buffer, group * of_group});
      });
      const auto one_strip = [&](const Expr& strip) {
        visit(number * band + strip, reader(buffer, strip * height_, 1, of_group, pitch));
      };
      code_.loop(0, min(band, strips_ - number * band), one_strip, 1, band);
    };
    code_.loop(0, ceil_div(strips_, band), one_band, 1, divide_up(blocking_.strips(), band));
  }

  CodeBuilder& code_;
  const Blocking& blocking_;
  const Block& block_;
  const Depth& depth_;
  const WordReader words_;
  const int64_t height_;
  const Expr strips_;
};

/// A square is loaded whole, from one address.
bool has_whole_squares(const Gemm& gemm, const Atom& atom, int side) {
  const Expr& offset = gemm.factor(side).load.offset;
  const auto lies_alike = [&](const Gemm::Product& product) { return product.factors[side].load.offset == offset; };
  return std::ranges::all_of(gemm.products, lies_alike) && !offset.mentions(Role::Data) &&
         exact_div(gemm.count(gemm.line), kSquare * atom.elements());
}

/// Whether the words of a tile's columns lie side by side. A short last tile must have its whole width in the buffer.
bool has_whole_panels(const Gemm& gemm, const Atom& atom, int side) {
  constexpr int64_t kWidth = int64_t{2} * kSquare;
  if (gemm.own[side].empty()) return false;
  const Access& load = gemm.factor(side).load;
  const Expr inner = gemm.body.variable(gemm.own[side].back());
  const Expr column = Expr::variable(Role::Dim, 0, kWidth);
  const Expr position = Expr::variable(Role::Dim, 1, ceil_div(inner.extent(), kWidth)) * kWidth + column;
  const Expr offset = substitute(
      load.offset, [&](const Expr& variable) { return variable == inner ? std::optional(position) : std::nullopt; });
  const std::optional<Linear> linear = linear_in(offset, column);
  const bool has_room = gemm.own[side].size() == 1 && known_less(offset, gemm.body.buffers[load.buffer].span);
  return linear && linear->coefficient == atom.elements() && (exact_div(inner.extent(), kWidth) || has_room);
}

}  // namespace

bool has_rows_in_place(const Gemm& gemm, const Atom& atom, int side) {
  const Gemm::Factor& factor = gemm.factor(side);
  if (!gemm.is_plain(side, element_of(gemm, atom, side)) || biases_rows(gemm, atom)) return false;
  const int64_t stride = hinted_stride(gemm.body, factor.load, gemm.line.back());
  const bool has_taps_between = !gemm.groups.empty() && stride == gemm.count(gemm.groups).hint();
  if (atom.elements() == 1) return factor.runs_along_line || stride == 1 || has_taps_between;
  if (stride_along(gemm.body, factor.load, gemm.line.back()) != 1 || !is_linear(gemm.body, factor.load, gemm.line))
    return false;
  if (!atom.has_tiles) return exact_div(gemm.count(gemm.line), atom.elements()).has_value();
  return has_whole_squares(gemm, atom, side) && is_linear(gemm.body, factor.load, gemm.own[side]) &&
         exact_div(gemm.count(gemm.own[side]), 2 * kSquare);
}

bool has_columns_in_place(const Gemm& gemm, const Atom& atom, int side) {
  const Gemm::Factor& factor = gemm.factor(side);
  if (!gemm.is_plain(side, element_of(gemm, atom, side)) || factor.word != atom.elements()) return false;
  if (!atom.has_tiles) return true;
  const std::span steps = std::span(gemm.line).first(gemm.line.size() - 1);
  return has_whole_squares(gemm, atom, side) && has_whole_panels(gemm, atom, side) &&
         stride_along(gemm.body, factor.load, steps.back()) && is_linear(gemm.body, factor.load, steps) &&
         stride_along(gemm.body, factor.load, gemm.line.back()) == 1;
}

void pack_columns(CodeBuilder& code, const Blocking& blocking, const Gemm::Product& product, const Emitter& outer,
                  const Span& columns, const Depth& depth, const Panels& panels) {
  const int64_t width = blocking.width;
  const Span& line = depth.line;
  const WordReader words(code, blocking, product, blocking.of_columns, line);
  const Expr used_panels = ceil_div(columns.used, width);
  for_each_group(code, outer, depth, [&](const Expr& group, const Emitter& of_group) {
    const Expr start = panels.start + group * columns.block() * line.block();
    if (!words.factor().runs_along_line) {
      const auto pack_panel = [&](const Expr& panel) {
        pack_across(code, blocking.lanes, words, of_group, columns, panel * width, width, line,
                    {panels.buffer, start + panel * width * line.block()});
      };
      return code.loop(0, used_panels, pack_panel, 1, columns.block() / width);
    }
    const auto read = [&](const Expr& panel, const Expr& column, const Expr& steps) {
      return words.along(of_group.clamped(columns.axes(), columns.first + panel * width + column, width),
                         steps - CodeBuilder::lane(blocking.lanes), blocking.lanes);
    };
    emit_reorder(code, read, panels.buffer,
                 {columns.block() / width, width, line.block(), 1, used_panels, width, line.used, start},
                 blocking.lanes);
  });
}

PanelReader read_panels(CodeBuilder& code, const Blocking& blocking, const Panels& panels) {
  return [&code, &blocking, panels](const Expr& panel, const Expr& group, bool /*is_known_whole*/) {
    const Expr start = panels.start + (group * blocking.columns.block + panel * blocking.width) * blocking.line.block;
    const auto read = [=, &code, &blocking](int vector, const Expr& step) {
      return code.load(panels.buffer,
                       start + step * blocking.width + vector * blocking.lanes + CodeBuilder::lane(blocking.lanes));
    };
    return Lines{read, panels.buffer, start, blocking.width};
  };
}

PanelReader read_columns_in_place(CodeBuilder& code, const Blocking& blocking, const Gemm::Product& product,
                                  const Block& block, const Depth& depth) {
  return [&](const Expr& panel, const Expr& group, bool is_known_whole) {
    const WordReader words(code, blocking, product, blocking.of_columns, depth.line);
    const Emitter of_group = block.outer.at(depth.groups.axes(), depth.groups.first + group);
    const Span& columns = block.columns;
    if (blocking.atom.has_tiles) {
      const Access& load = words.factor().load;
      return Lines{{},
                   load.buffer,
                   words.offset(of_group.at(columns.axes(), columns.first + panel * blocking.width), 0),
                   stride_along(blocking.gemm.body, load, depth.line.axes().end()[-2]).value()};
    }
    const int count = blocking.atom.elements();
    std::vector<Emitter> vectors;
    for (int64_t first = 0; first < blocking.width; first += blocking.lanes) {
      const Expr positions =
          panel * blocking.width + first + floor_div(CodeBuilder::lane(blocking.lanes * count), count);
      vectors.push_back(of_group.at(columns.axes(), columns.first + positions,
                                    is_known_whole ? kNoReg : within(code, columns, positions, blocking.width)));
    }
    return Lines{[words, vectors](int vector, const Expr& step) { return words.whole(vectors[vector], step); }};
  };
}

void for_each_strip(CodeBuilder& code, const Blocking& blocking, const Gemm::Product& product, const Block& block,
                    const Depth& depth, const std::function<void(const Expr& strip, const StripReader& rows)>& visit) {
  StripWriter(code, blocking, product, block, depth).for_each_strip(visit);
}

}  // namespace fusile::cpu
