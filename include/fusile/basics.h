#pragma once

#include <compare>
#include <cstdint>
#include <stdexcept>

#define FUSILE_EXPORT __attribute__((visibility("default")))

namespace fusile {

/// The 8-bit floats can be moved and cast to other types, and nothing else. Opaque is anything that only PyTorch
/// handles, such as a complex tensor or a Python object.
enum class DType : uint8_t {
  Bool,
  UInt8,
  Int8,
  Int16,
  Int32,
  Int64,
  Float16,
  BFloat16,
  Float32,
  Float64,
  Float8E4M3,
  Float8E5M2,
  Opaque
};

struct Device {
  enum class Kind : uint8_t { Cpu, Cuda };
  Kind kind = Kind::Cpu;
  int index = 0;

  auto operator<=>(const Device&) const = default;
};

/// A failure that the caller caused or can act on.
class FUSILE_EXPORT Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A tensor held an index outside the dimension that it selects from.
class FUSILE_EXPORT IndexError : public Error {
 public:
  using Error::Error;
};

/// A bug in Fusile.
class FUSILE_EXPORT InternalError : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

}  // namespace fusile
