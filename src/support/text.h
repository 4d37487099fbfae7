#pragma once

#include <concepts>
#include <string>
#include <string_view>

namespace fusile {

inline std::string to_text(std::string_view text) { return std::string(text); }
inline std::string to_text(char letter) { return {letter}; }
std::string to_text(std::integral auto number) { return std::to_string(number); }

/// The parts, one after another. A type takes part by declaring `to_text` in its namespace.
std::string text(const auto&... parts) {
  std::string result;
  ((result += to_text(parts)), ...);
  return result;
}

std::string join(const auto& items, std::string_view separator = ", ") {
  std::string result;
  std::string_view before;
  for (const auto& item : items) {
    result += before;
    result += to_text(item);
    before = separator;
  }
  return result;
}

}  // namespace fusile
