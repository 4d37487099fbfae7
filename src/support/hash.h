#pragma once

#include <cstdint>
#include <string>

namespace fusile {

/// Folds `value` into `seed`. Order matters, and the result is the same in every process.
constexpr uint64_t mix(uint64_t seed, uint64_t value) {
  uint64_t bits = (seed ^ (seed >> 29)) * 0x9e3779b97f4a7c15ULL + value + 1;
  bits = (bits ^ (bits >> 32)) * 0xd6e8feb86659fd93ULL;
  return bits ^ (bits >> 32);
}

constexpr size_t kFingerprintLength = 16;

/// Hexadecimal digits that stand for `bytes`. They change with any one byte. Users' files hold them, so they are the
/// same in every release.
inline std::string fingerprint(std::string_view bytes) {
  uint64_t bits = bytes.size();
  for (const unsigned char byte : bytes) bits = mix(bits, byte);
  std::string digits;
  for (; digits.size() < kFingerprintLength; bits >>= 4) digits += "0123456789abcdef"[bits & 15];
  return digits;
}

}  // namespace fusile
