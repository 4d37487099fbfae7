#include "backend/cpu/schedules/matmul/packing.h"

#include <numeric>

#include "backend/cpu/schedules/transpose/reorder.h"
#include "runtime/cpu/kernel.h"

namespace fusile::cpu {
namespace {

/// The mask of positions in a vector, of which `multiple` divides the number that are visited.
Reg within(CodeBuilder& code, const Span& span, const Expr& positions, int64_t multiple) {
  const Expr& extent = span.dimension->extent;
  return exact_div(extent, multiple) ? kNoReg : code.less(span.first + positions, extent);
}

void for_each_group(CodeBuilder& code, const Emitter& outer, const Depth& depth,
                    const std::function<void(const Expr& group, const Emitter& of_group)>& visit) {
  const auto one = [&](const Expr& group) { visit(group, outer.at(depth.groups.axes(), depth.groups.first + group)); };
  code.loop(0, depth.groups.used, one, 1, depth.groups.block());
}

StripReader read_rows_in_place(const Blocking& blocking, const Gemm::Factor& factor, const Block& block,
                               const Depth& depth, const Expr& strip) {
  const int64_t height = blocking.how.height;
  std::vector<Emitter> rows;
  for (int row = 0; row < height; ++row)
    rows.push_back(block.outer.clamped(block.rows.axes(), block.rows.first + strip * height + row, height));
  return [&, rows](const Expr& group) {
    std::vector<Emitter> of_group;
    for (const Emitter& row : rows) of_group.push_back(row.at(depth.groups.axes(), depth.groups.first + group));
    return [&, of_group](int row, const Expr& step) {
      return of_group[row].at(depth.line.axes(), depth.line.first + step).value(factor.value);
    };
  };
}

/// One strip, as [row][group][step].
StripReader pack_rows_along(CodeBuilder& code, const Blocking& blocking, const Gemm::Factor& factor, const Block& block,
                            const Depth& depth, const Expr& strip) {
  const int64_t height = blocking.how.height;
  // With a line more, the rows fall into different sets of the cache.
  const int64_t pitch = depth.block() + kCacheLineBytes / sizeof(float);
  const int buffer = local_floats(code, height * pitch);
  code.loop(0, height, [&](const Expr& row) {
    const Emitter of_row = block.outer.clamped(block.rows.axes(), block.rows.first + strip * height + row, height);
    for_each_group(code, of_row, depth, [&](const Expr& group, const Emitter& of_group) {
      const auto copy = [&](const Expr& vector) {
        const Expr steps = vector * blocking.lanes + CodeBuilder::lane(blocking.lanes);
        const Reg mask = within(code, depth.line, steps, blocking.lanes);
        code.store(buffer, row * pitch + group * depth.line.block() + steps,
                   of_group.at(depth.line.axes(), depth.line.first + steps, mask).value(factor.value));
      };
      code.loop(0, ceil_div(depth.line.used, blocking.lanes), copy, 1, depth.line.block() / blocking.lanes);
    });
  });
  return [=, &code, line = depth.line.block()](const Expr& group) {
    return [=, &code](int row, const Expr& step) { return code.load(buffer, row * pitch + group * line + step); };
  };
}

/// So many positions of `span` from `first` on, as [step][position].
void pack_across(CodeBuilder& code, int lanes, const Gemm::Factor& factor, const Emitter& of_group, const Span& span,
                 const Expr& first, int64_t count, const Span& line, const Panels& to) {
  std::vector<Emitter> vectors;
  for (int64_t i = 0; i < count; i += lanes) {
    const Expr positions = first + i + CodeBuilder::lane(lanes);
    vectors.push_back(of_group.at(span.axes(), span.first + positions,
                                  span.block() % count == 0
                                      ? within(code, span, positions, count)
                                      : code.less(span.first + positions, span.dimension->extent)));
  }
  const auto copy = [&](const Expr& step) {
    for (int64_t i = 0; i < std::ssize(vectors); ++i) {
      code.store(to.buffer, to.start + step * count + i * lanes + CodeBuilder::lane(lanes),
                 vectors[i].at(line.axes(), line.first + step).value(factor.value));
    }
  };
  code.loop(0, line.used, copy, 1, line.block());
}

}  // namespace

bool can_read_in_place(const Gemm& gemm, int side) {
  const int64_t stride = hinted_stride(gemm.body, gemm.factor(side).load, gemm.line.back());
  const bool has_taps_between = !gemm.groups.empty() && stride == gemm.count(gemm.groups).hint();
  return gemm.is_plain(side) && (gemm.factor(side).runs_along_line || stride == 1 || has_taps_between);
}

void pack_columns(CodeBuilder& code, const Blocking& blocking, const Gemm::Factor& factor, const Emitter& outer,
                  const Span& columns, const Depth& depth, const Panels& panels) {
  const int64_t width = blocking.width;
  const Span& line = depth.line;
  const Expr used_panels = ceil_div(columns.used, width);
  for_each_group(code, outer, depth, [&](const Expr& group, const Emitter& of_group) {
    const Expr start = panels.start + group * columns.block() * line.block();
    if (!factor.runs_along_line) {
      const auto pack_panel = [&](const Expr& panel) {
        pack_across(code, blocking.lanes, factor, of_group, columns, panel * width, width, line,
                    {panels.buffer, start + panel * width * line.block()});
      };
      return code.loop(0, used_panels, pack_panel, 1, columns.block() / width);
    }
    const auto read = [&](const Expr& panel, const Expr& column, const Expr& steps) {
      const Emitter of_column = of_group.clamped(columns.axes(), columns.first + panel * width + column, width);
      const Reg mask = within(code, line, steps, blocking.lanes);
      return code.widen(of_column.at(line.axes(), line.first + steps, mask).value(factor.value), blocking.lanes);
    };
    emit_reorder(code, read, panels.buffer,
                 {columns.block() / width, width, line.block(), 1, used_panels, width, line.used, start},
                 blocking.lanes);
  });
}

PanelReader read_panels(CodeBuilder& code, const Blocking& blocking, const Panels& panels) {
  return [&code, &blocking, panels](const Expr& panel, const Expr& group) {
    const Expr start = panels.start + (group * blocking.columns.block + panel * blocking.width) * blocking.line.block;
    return [=, &code, &blocking](int vector, const Expr& step) {
      return code.load(panels.buffer,
                       start + step * blocking.width + vector * blocking.lanes + CodeBuilder::lane(blocking.lanes));
    };
  };
}

PanelReader read_columns_in_place(CodeBuilder& code, const Blocking& blocking, const Gemm::Factor& factor,
                                  const Block& block, const Depth& depth) {
  return [&](const Expr& panel, const Expr& group) {
    const Emitter of_group = block.outer.at(depth.groups.axes(), depth.groups.first + group);
    std::vector<Emitter> vectors;
    for (int64_t first = 0; first < blocking.width; first += blocking.lanes) {
      const Expr positions = panel * blocking.width + first + CodeBuilder::lane(blocking.lanes);
      vectors.push_back(of_group.at(block.columns.axes(), block.columns.first + positions,
                                    within(code, block.columns, positions, blocking.width)));
    }
    return [&, vectors](int vector, const Expr& step) {
      return vectors[vector].at(depth.line.axes(), depth.line.first + step).value(factor.value);
    };
  };
}

void for_each_strip(CodeBuilder& code, const Blocking& blocking, const Gemm::Factor& factor, const Block& block,
                    const Depth& depth, const std::function<void(const Expr& strip, const StripReader& rows)>& visit) {
  const int64_t height = blocking.how.height;
  const Expr strips = ceil_div(block.rows.used, height);
  const int64_t most_strips = block.rows.block() / height;
  const bool lies_well = can_read_in_place(blocking.gemm, blocking.of_rows);
  if (lies_well || factor.runs_along_line) {
    const auto one = [&](const Expr& strip) {
      visit(strip, lies_well ? read_rows_in_place(blocking, factor, block, depth, strip)
                             : pack_rows_along(code, blocking, factor, block, depth, strip));
    };
    return code.loop(0, strips, one, 1, most_strips);
  }

  // Vectors run across the rows, so a band of strips is packed at once.
  const int64_t band = std::min(std::lcm<int64_t>(height, blocking.lanes) / height, most_strips);
  const int64_t pitch = round_up(band * height, blocking.lanes);
  const int buffer = local_floats(code, depth.block() * pitch);
  const auto one_band = [&](const Expr& number) {
    for_each_group(code, block.outer, depth, [&](const Expr& group, const Emitter& of_group) {
      pack_across(code, blocking.lanes, factor, of_group, block.rows, number * band * height, pitch, depth.line,
                  {buffer, group * depth.line.block() * pitch});
    });
    const auto one_strip = [&](const Expr& strip) {
      visit(number * band + strip, [&](const Expr& group) {
        return [&, group](int row, const Expr& step) {
          return code.load(buffer, (group * depth.line.block() + step) * pitch + strip * height + row);
        };
      });
    };
    code.loop(0, min(band, strips - number * band), one_strip, 1, band);
  };
  code.loop(0, ceil_div(strips, band), one_band, 1, divide_up(most_strips, band));
}

}  // namespace fusile::cpu
