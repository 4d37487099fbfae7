#pragma once

#include <map>

#include "backend/gpu/nvidia/intrinsics.h"
#include "kernel/code/code.h"

namespace fusile::gpu {

/// A GPU thread has no vector registers, so a register is one C++ name or literal for each lane.
using Lanes = std::vector<std::string>;

/// Spells operations on four bytes or two 16-bit floats at once, where that gives the same bits. Expanding a 4-bit
/// weight so takes half the instructions:
///
///     word >> 4 & 0x0f0f0f0f                 four codes
///     byte_perm(that, 0x43434343)            two of them in bfloat16, whose low bits count in ones from 128 on
///     (that - 136) * scale                   each step rounded once, which through float32 comes to the same
///
/// The printer still names each lane, and NVRTC drops those that nothing uses.
class PackedLanes {
 public:
  PackedLanes(const Code& code, const std::vector<Lanes>& registers, Dialect& dialect)
      : code_(code), registers_(registers), dialect_(dialect) {}

  /// The next word of a load of bytes.
  void add_word(Reg load, std::string word) { bytes_[load].words.push_back(std::move(word)); }
  /// Follows bytes, and bit fields of int32, through a mask or a shift.
  void follow(Reg apply);

  /// For a cast: a lane as float32, or two as the halves of an `unsigned`. Nothing if there is no shortcut.
  std::optional<std::string> widened(Reg value, int lane) const;
  std::optional<std::string> pair(Reg value, DType to, int lane) const;

 private:
  struct Bytes {
    Lanes words;
    int64_t mask = 0xff;  ///< the bits of each that may be set
  };

  /// `words >> shift & mask`
  struct Field {
    Reg words;
    int64_t shift = 0;
    int64_t mask = -1;
  };

  const Instruction& at(Reg reg) const { return code_.instructions[reg]; }
  /// Of `value - minus`.
  std::optional<std::string> integer_pair(Reg value, DType to, int lane, int64_t minus = 0) const;
  /// A float32 operand that is known to be exact in `dtype`.
  std::optional<std::string> narrow_pair(Reg reg, DType dtype, int lane) const;

  const Code& code_;
  const std::vector<Lanes>& registers_;
  Dialect& dialect_;
  std::map<Reg, Bytes> bytes_;
  std::map<Reg, Field> fields_;
};

}  // namespace fusile::gpu
