// Threefry-2x32 with 20 rounds, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011). Unlike
// Philox, it needs no wide multiplication, which vector units are slow at.

#include "kernel/code/threefry.h"

#include <array>

namespace fusile {

Reg threefry(CodeBuilder& code, std::span<const Reg> operands) {
  using enum ScalarOp;
  constexpr std::array kRotations{13, 15, 26, 6, 17, 29, 16, 24};
  constexpr int kRounds = 20;
  const auto number = [&](int64_t value) { return code.constant(value, {DType::Int32}); };
  const auto add = [&](Reg left, Reg right) { return code.apply(Add, {left, right}); };
  const auto rotate = [&](Reg x, int count) {
    // The mask drops the copies of the sign.
    const Reg low = code.apply(And, {code.apply(Shr, {x, number(32 - count)}), number((int64_t{1} << count) - 1)});
    return code.apply(Or, {code.apply(Shl, {x, number(count)}), low});
  };

  const std::array key{operands[0], operands[1],
                       code.apply(Xor, {code.apply(Xor, {operands[0], operands[1]}), number(0x1BD11BDA)})};
  Reg first = add(operands[2], key[0]);
  Reg second = key[1];
  for (int round = 1; round <= kRounds; ++round) {
    first = add(first, second);
    second = code.apply(Xor, {rotate(second, kRotations[(round - 1) % kRotations.size()]), first});
    if (round % 4 != 0) continue;
    const int injection = round / 4;
    first = add(first, key[injection % 3]);
    second = add(second, add(key[(injection + 1) % 3], number(injection)));
  }
  return first;
}

}  // namespace fusile
