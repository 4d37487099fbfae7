#pragma once

#include "backend/cpu/cpu_info.h"
#include "backend/cpu/schedules/knobs.h"
#include "kernel/patterns/accesses.h"
#include "runtime/cpu/kernel.h"

namespace fusile::cpu {

/// Whether the access reads more than stays in a core's own caches.
bool is_large_load(const Body& body, const Access& access);

/// The least number of points that is worth a thread.
int64_t grain_of(const Body& body, int64_t lanes);

/// Whether lines that start anywhere are long enough to stream, which is very slow for part of a cache line.
bool has_rare_ends(int64_t line_length, int element_bytes);

/// Whether stores should bypass the caches, when one launch runs so many copies of the body.
bool streams(const Body& body, int64_t line_length, int copies = 1);

/// How far ahead loads should be prefetched, likewise.
int64_t prefetch_distance(const Body& body, int64_t line_length, int copies = 1);

/// The schedule that is likely the fastest with vectors of `lanes` float32 values. It depends on the body and
/// the machine, never on the number of threads, so neither do the kernel's results.
Knobs choose_knobs(const Body& body, int lanes);

/// The same for a reduction whose vectors are to run along its kept axes, or along its rows.
Knobs reduction_knobs(const Body& body, int lanes, bool across);

}  // namespace fusile::cpu
