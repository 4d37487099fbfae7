#pragma once

#include <cstdint>
#include <initializer_list>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

namespace fusile::reference {

/// Seeded choices. It uses none of the standard distributions, which differ between libraries.
class Dice {
 public:
  explicit Dice(uint64_t seed) : engine_(seed) {}

  uint64_t bits() { return engine_(); }
  int below(size_t count) { return static_cast<int>(engine_() % count); }
  int between(int least, int most) { return least + below(most - least + 1); }
  bool one_in(int count) { return below(count) == 0; }

  template <class T>
  T pick(const std::vector<T>& choices) {
    return choices[below(choices.size())];
  }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }

  std::vector<int> permutation(size_t count) {
    std::vector<int> order(count);
    std::iota(order.begin(), order.end(), 0);
    for (size_t i = 1; i < count; ++i) std::swap(order[i], order[below(i + 1)]);
    return order;
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace fusile::reference
