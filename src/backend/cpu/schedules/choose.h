#pragma once

#include <vector>

#include "backend/cpu/schedules/knobs.h"
#include "kernel/patterns/accesses.h"

namespace fusile::cpu {

/// What one core does in a second, roughly, on data that is in the second-level cache (Zen 5).
constexpr double kBytesPerSecond = 100e9;
constexpr double kInstructionsPerSecond = 6e9;
constexpr int kCacheLineBytes = 64;

/// Whether the access reads more than stays in a core's own caches.
bool is_large_load(const Access& access);

/// The least number of points that is worth a thread.
int64_t grain_of(const Body& body, int64_t lanes);

/// Whether lines that start anywhere are long enough to stream, which is very slow for part of a cache line.
bool has_rare_ends(int64_t line_length, int element_bytes);

/// Whether stores should bypass the caches, when one launch runs so many copies of the body.
bool streams(const Body& body, int64_t line_length, int copies = 1);

/// How far ahead loads should be prefetched, likewise.
int64_t prefetch_distance(const Body& body, int64_t line_length, int copies = 1);

/// The schedule that is likely the fastest with vectors of `lanes` float32 values. It depends on the body's shape
/// alone, never on the number of threads, so neither do the kernel's results.
Knobs choose_knobs(const Body& body, int lanes);

/// The same for a reduction whose vectors are to run along its kept axes, or along its rows.
Knobs reduction_knobs(const Body& body, int lanes, bool across);

/// Schedules that reach every path of the lowering even when the body is small.
std::vector<Knobs> spread_of_knobs(const Body& body);

}  // namespace fusile::cpu
