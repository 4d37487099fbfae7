#pragma once

#include <cstdint>

namespace fusile {

/// Folds `value` into `seed`. Order matters, and the result is the same in every process.
constexpr uint64_t mix(uint64_t seed, uint64_t value) {
  uint64_t bits = (seed ^ (seed >> 29)) * 0x9e3779b97f4a7c15ULL + value + 1;
  bits = (bits ^ (bits >> 32)) * 0xd6e8feb86659fd93ULL;
  return bits ^ (bits >> 32);
}

}  // namespace fusile
