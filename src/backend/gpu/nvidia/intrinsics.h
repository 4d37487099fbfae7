#pragma once

#include <span>
#include <string>
#include <vector>

#include "kernel/code/code.h"

// Scalars and their operations in CUDA C++. A 16-bit float is held as its bits.
namespace fusile::gpu {

std::string register_type(DType dtype);
/// The same, but a bool is a byte.
std::string memory_type(DType dtype);
std::string literal(Scalar value, DType dtype);

struct GroupOperands {
  std::string sums;
  int columns;
  bool adds;
  std::string left;   ///< an address, or an array of words
  std::string right;  ///< an address
};

/// Spells operations, and collects the helpers that they need. NVRTC gets no header, since its time is dear.
class Dialect {
 public:
  /// An expression that converts implicitly to the result. `dtype` is that of the last operand.
  std::string apply(ScalarOp op, std::span<const std::string> operands, DType dtype, DType result);
  /// Two values of dtype `from` rounded to the 16-bit float `to`, as the halves of an `unsigned`.
  std::string round_pair(const std::string& low, const std::string& high, DType from, DType to);
  /// `a * b + c`, rounded once, on pairs of 16-bit floats. Either the product or the sum must be exact.
  std::string fma_pair(const std::string& a, const std::string& b, const std::string& c, DType dtype);
  /// A type that is loaded and stored in one access, with members `at[0]` to `at[count - 1]`.
  std::string pack_type(const std::string& element, int count);
  /// An `unsigned char*` to the shared memory that the launch supplies, aligned for any buffer.
  std::string dynamic_shared();
  /// A statement that combines `value` into the lvalue `element`, which other threads may be updating too.
  std::string combine_atomically(ScalarOp op, const std::string& element, const std::string& value, DType dtype);
  /// The instructions of those names.
  std::string await_launch();
  std::string quick_exp2(const std::string& x);
  /// The same, in matrices.cpp. `mma` takes four float lvalues, and then PTX's A and B as words. Elsewhere those are
  /// arrays.
  std::string mma(DType dtype, std::span<const std::string> arguments);
  std::string load_matrices(const std::string& words, const std::string& address, bool transposes);
  std::vector<std::string> group_mma(const ins::GroupMma& how, DType dtype, const GroupOperands& operands);
  std::string await_mma(const std::string& sums, int pending);
  std::string start_copy(const std::string& to, const std::string& from, const std::string& mask, bool is_reread);
  std::string await_copies(int pending);
  /// Calls of the helpers in tensor_maps.cpp.
  std::string on_tensor_maps(std::string_view function, std::span<const std::string> arguments);
  std::string start_box_copy(std::span<const std::string> arguments, std::span<const std::string> corner);
  /// A statement that stops the kernel with a device-side assertion.
  std::string fail(const std::string& message);

  /// The definitions that the spelled text needs.
  std::string helpers() const;

 private:
  void need(std::string definition);
  std::string cast(const std::string& value, DType from, DType to);
  std::string float_operation(ScalarOp op, std::span<const std::string> operands, DType dtype);
  std::string out_of_line(const std::string& function, int arity, DType dtype);

  std::vector<std::string> helpers_;
};

}  // namespace fusile::gpu
