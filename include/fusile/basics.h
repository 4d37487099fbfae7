#pragma once

#include <compare>
#include <cstdint>
#include <functional>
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

/// What a run borrows from its caller. Whatever is left empty has a default.
struct Environment {
  /// For temporaries, aligned to 64 bytes. On a GPU, `release` is called while work on `stream` may still use the
  /// memory, so it must keep to the stream's order, as `cudaFreeAsync` does. Give both or neither.
  std::function<void*(Device device, size_t bytes)> allocate = {};
  std::function<void(Device device, void* memory)> release = {};

  /// How many threads a CPU kernel may use. By default, one for each core.
  int threads = 0;
  /// Calls `work(i)` once for each i in [0, count), in any order and on any threads, and returns when all have.
  std::function<void(int count, const std::function<void(int)>& work)> parallel_for = {};

  /// A `cudaStream_t` of the device's primary context.
  void* stream = nullptr;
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
