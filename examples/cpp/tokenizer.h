// Byte-pair encoding, for a vocabulary whose tokens are numbered in the order that they were merged.

#pragma once

#include <cstdint>
#include <regex>
#include <string>
#include <unordered_map>
#include <vector>

class Tokenizer {
 public:
  /// Token `i` is the letters from `ends[i - 1]` up to `ends[i]`.
  Tokenizer(const char* letters, const int64_t* ends, int64_t count) {
    for (int64_t token = 0, start = 0; token < count; start = ends[token++])
      tokens_.emplace(words_.emplace_back(letters + start, letters + ends[token]), token);
  }

  const std::string& text_of(int64_t token) const { return words_.at(token); }
  int64_t token_of(const std::string& word) const { return tokens_.at(word); }

  /// No token spans two words or two digits. Any byte outside ASCII counts as a letter here.
  void encode(const std::string& text, std::vector<int64_t>& tokens) const {
    static const std::regex kWord(
        R"('(s|t|re|ve|m|ll|d)| ?[^\s\d[:punct:]]{1,99}|\d| ?[[:punct:]]{1,99}|\s{1,99}(?![^\s\d])|\s)");
    for (std::sregex_iterator word(text.begin(), text.end(), kWord), end; word != end; ++word) {
      for (const std::string& piece : merged(word->str())) {
        if (tokens_.contains(piece)) tokens.push_back(token_of(piece));
      }
    }
  }

 private:
  std::vector<std::string> merged(const std::string& word) const {
    std::vector<std::string> pieces;
    for (const char letter : word) pieces.emplace_back(1, letter);
    while (true) {
      std::pair<int64_t, size_t> first{words_.size(), 0};
      for (size_t at = 1; at < pieces.size(); ++at) {
        const auto found = tokens_.find(pieces[at - 1] + pieces[at]);
        if (found != tokens_.end()) first = std::min(first, {found->second, at});
      }
      if (first.second == 0) return pieces;
      pieces[first.second - 1] += pieces[first.second];
      pieces.erase(pieces.begin() + static_cast<ptrdiff_t>(first.second));
    }
  }

  std::vector<std::string> words_;
  std::unordered_map<std::string, int64_t> tokens_;
};
