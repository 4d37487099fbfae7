#pragma once

#include "backend/gpu/gpu_info.h"
#include "backend/gpu/schedules/pointwise.h"
#include "backend/gpu/schedules/scan.h"
#include "kernel/patterns/accesses.h"

namespace fusile::gpu {

constexpr int kBlockThreads = 128;
constexpr int kMaxUnroll = 4;
/// What each thread should be waiting for, to cover the latency of memory.
constexpr int kBytesInFlight = 32;

/// The least power of two that is at least `value`, but no more than `limit`.
int power_of_two(int64_t value, int limit);

/// The lanes that fill the widest access, unless that would leave most of the device without a thread.
int most_lanes(const Body& body, const GpuInfo& gpu);

/// The accesses that need a gather or narrow accesses, if vectors of `lanes` run along `axes`.
std::vector<Access> narrow_accesses(const Body& body, const Assumptions& assumptions, std::span<const int> axes,
                                    int lanes);

/// Up to `most` lanes along `axes`: enough to fill the widest access, if much of the traffic can use it.
int widest_lanes(const Body& body, const Assumptions& assumptions, std::span<const int> axes, int most);

/// How many steps a thread must load at once to be waiting for so many bytes, up to `most`.
int steps_in_flight(const Body& body, int lanes, int bytes, int most);

/// The threads of a block, if `threads` in all share the body's work: more than usual where each moves few bytes.
int block_threads(const Body& body, int64_t threads, const GpuInfo& gpu);

/// For a body with neither a reduction nor a scan, whatever its layouts.
Pointwise choose_untiled(const Body& body, const Assumptions& assumptions, const GpuInfo& gpu);
/// `how` with the `column_axes` that spare the most loads, which is 0 if none would be spared.
Pointwise by_columns(const Body& body, Pointwise how);

/// `how` with no more lanes than the body allows: those of a scatter's vector must not meet in one element.
Pointwise made_legal(Pointwise how, const Body& body);

Scan choose_scan(const Body& body, const Assumptions& assumptions, const GpuInfo& gpu);

}  // namespace fusile::gpu
