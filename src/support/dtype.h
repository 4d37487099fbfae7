#pragma once

#include <array>
#include <string>
#include <string_view>
#include <utility>

#include "fusile/basics.h"

namespace fusile {

/// The name and the bytes of each DType.
// clang-format off
inline constexpr auto kDTypes = std::to_array<std::pair<std::string_view, int>>({
    {"bool", 1}, {"u8", 1}, {"i8", 1}, {"i16", 2}, {"i32", 4}, {"i64", 8},
    {"f16", 2}, {"bf16", 2}, {"f32", 4}, {"f64", 8}, {"e4m3", 1}, {"e5m2", 1}, {"opaque", 0},
});
// clang-format on

constexpr int byte_size(DType dtype) { return kDTypes[static_cast<int>(dtype)].second; }
inline std::string to_text(DType dtype) { return std::string(kDTypes[static_cast<int>(dtype)].first); }

/// The device whose memory the process can address, and whose work is done when a launch returns.
constexpr Device kHost{};

inline std::string to_text(Device device) { return device == kHost ? "cpu" : "cuda:" + std::to_string(device.index); }

}  // namespace fusile
