#include "backend/cpu/schedules/matmul/prefetching.h"

#include <algorithm>

#include "runtime/cpu/kernel.h"

namespace fusile::cpu {
namespace {

/// Each takes a register for its address. A trip over squares is long enough to reload some.
int64_t max_streams(const Blocking& blocking) { return blocking.atom.has_tiles ? 16 : 6; }

/// The strips that share the fetching of columns. Another call may have fewer rows, and must fetch them all too.
int64_t fetching_strips(const Blocking& blocking) {
  constexpr int64_t kFewStrips = 8;
  return blocking.rows.extent.constant() ? blocking.strips() : std::min(blocking.strips(), kFewStrips);
}

int64_t line_elements(const Body& body, const Access& access) {
  return kCacheLineBytes / byte_size(body.buffers[access.buffer].dtype);
}

}  // namespace

std::vector<Stream> fetch_factor(const Blocking& blocking, const Gemm::Factor& factor, bool gives_rows,
                                 const Block& block, const Depth& depth, const Tile& tile) {
  const Gemm& gemm = blocking.gemm;
  std::vector<Stream> streams;
  if (factor.load.offset.mentions(Role::Data)) return streams;
  const Span& span = gives_rows ? block.rows : block.columns;
  const Emitter of_group = block.outer.at(gemm.groups, depth.groups.first + tile.group);
  // Steps are elements here.
  const int64_t steps = blocking.trip() * blocking.atom.elements();
  const auto add = [&](const Expr& position, const Expr& step) {
    const auto offset = [&gemm, &factor, steps, place = of_group.at(span.axes(), span.first + position),
                         first = depth.line.first * blocking.atom.elements() + step](const Expr& trip) {
      return place.at(gemm.line, first + trip * steps).locate(factor.load.offset);
    };
    streams.push_back({factor.load.buffer, offset});
  };
  const int64_t strips = gives_rows ? blocking.strips() : fetching_strips(blocking);
  const int64_t tiles = strips * blocking.panels();
  const Expr number =
      gives_rows ? tile.strip * blocking.panels() + tile.panel : tile.panel * strips + min(tile.strip, strips - 1);
  if (typical_stride(gemm.body, factor.load, span.axes().back()) != static_cast<double>(factor.word)) {
    const int64_t share = std::min(divide_up(span.block(), tiles), max_streams(blocking));
    const Expr first = gives_rows ? tile.strip * blocking.how.height + tile.panel * share : number * share;
    // The taps of a filter lie between its steps.
    for (int64_t i = 0; i < share; ++i) add(first + i, mod(tile.group, steps));
    return streams;
  }
  const int64_t elements = line_elements(gemm.body, factor.load) / factor.word;
  const int64_t words = divide_up(steps, factor.word);
  const int64_t lines = divide_up(span.block(), elements);
  const int64_t share = std::min(divide_up(lines * words, tiles), max_streams(blocking));
  for (int64_t i = 0; i < share; ++i) {
    const auto [line, step] = divide(number * share + i, words);
    add(mod(line, lines) * elements, step * factor.word);
  }
  return streams;
}

std::vector<Stream> fetch_panels(const Blocking& blocking, const Panels& panels, const Tile& tile) {
  constexpr int64_t kElements = kCacheLineBytes / sizeof(float);
  const int64_t of_trip = blocking.trip() * blocking.width;
  const int64_t lines = divide_up(of_trip, kElements);
  const int64_t share = std::min(divide_up(lines, fetching_strips(blocking)), max_streams(blocking));
  const Expr start =
      panels.start + (tile.group * blocking.columns.block + tile.panel * blocking.width) * blocking.line.block;
  std::vector<Stream> streams;
  for (int64_t i = 0; i < share; ++i) {
    const Expr first = start + mod(tile.strip * share + i, lines) * kElements;
    streams.push_back({panels.buffer, [=](const Expr& trip) { return first + trip * of_trip; }});
  }
  return streams;
}

void prefetch_for_epilogue(CodeBuilder& code, const Blocking& blocking, const Block& block, const Expr& strip,
                           const Expr& panel) {
  const Body& body = blocking.gemm.body;
  const bool transposes = blocking.transposes_results();
  const Span& along = transposes ? block.rows : block.columns;
  const Span& across = transposes ? block.columns : block.rows;
  for (const Access& access : accesses(body)) {
    const bool is_large = access.bytes >= static_cast<double>(body.target->core_cache_bytes) / 2;
    if (!is_large || (access.axes & body.reduced_axes()) != 0 || access.offset.mentions(Role::Data)) continue;
    const int64_t elements = line_elements(body, access);
    const int64_t lines_along = divide_up(along.block(), elements);
    const int64_t lines = divide_up(lines_along * across.block(), blocking.strips() * blocking.panels());
    code.loop(0, lines, [&](const Expr& line) {
      const auto [number, part] = divide((strip * blocking.panels() + panel) * lines + line, lines_along);
      const Expr offset = block.outer.at(across.axes(), across.first + number)
                              .at(along.axes(), along.first + part * elements)
                              .locate(access.offset);
      code.append({ins::Prefetch{access.buffer}, {}, {code.index(offset)}});
    });
  }
}

}  // namespace fusile::cpu
