// Builds graphs of tensor operations, compiles them, and runs them on the caller's memory. See docs/guide/cpp.md.
// Every function throws Error for arguments that make no sense.

#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "fusile/basics.h"
#include "fusile/model.h"

namespace fusile {

/// A number, or a size that `Builder::size` has left open. Only that builder can use an open size.
struct Size {
  Size(int64_t number) : value(number) {}  // NOLINT(google-explicit-constructor)

  int64_t value;  ///< for an open size, its position among those
  bool is_open = false;
};

/// A value in a Builder's graph. Operations on it add to that graph. A negative dimension counts from the end.
class FUSILE_EXPORT Tensor {
 public:
  DType dtype() const;
  int rank() const;

  Tensor to(DType dtype) const;
  /// These four move no data.
  Tensor reshape(const std::vector<Size>& sizes) const;
  Tensor broadcast(const std::vector<Size>& sizes) const;
  Tensor permute(const std::vector<int>& order) const;
  Tensor slice(int dim, int64_t start, int64_t stop, int64_t step = 1) const;
  /// With dimension `dim` replaced by the dimensions of `indices`. An index out of range makes a run throw IndexError
  /// on the CPU, and assert on a GPU.
  Tensor take(int dim, const Tensor& indices) const;

  /// The dimensions stay, with size 1.
  Tensor sum(const std::vector<int>& dims) const;
  Tensor mean(const std::vector<int>& dims) const;
  Tensor max(const std::vector<int>& dims) const;
  Tensor min(const std::vector<int>& dims) const;

  struct Impl;
  explicit Tensor(std::shared_ptr<const Impl> impl) : impl_(std::move(impl)) {}
  const Impl& impl() const { return *impl_; }

 private:
  std::shared_ptr<const Impl> impl_;
};

/// A tensor, or a number that takes the type of the tensor beside it. The number is a double, which is exact up to
/// 2^53.
struct Operand {
  Operand(Tensor given) : tensor(std::move(given)) {}  // NOLINT(google-explicit-constructor)
  Operand(double given) : number(given) {}             // NOLINT(google-explicit-constructor)

  std::optional<Tensor> tensor;
  double number = 0;
};

/// An elementwise operation by its name in docs/reference/graph-text.md, such as "exp", "max" or "select". The operands
/// are broadcast as in NumPy. They must have one type, but for the condition of "select", and the result is rounded to
/// it. "copy", "cast" and "bitcast" are not among them: see `Tensor::to`.
FUSILE_EXPORT Tensor elementwise(std::string_view operation, const std::vector<Operand>& operands);
FUSILE_EXPORT Tensor concatenate(const std::vector<Tensor>& pieces, int dim);
/// Of two float32 matrices. It is fast only on the CPU.
FUSILE_EXPORT Tensor matmul(const Tensor& left, const Tensor& right);

inline Tensor operator-(const Tensor& x) { return elementwise("neg", {x}); }
inline Tensor operator+(const Operand& x, const Operand& y) { return elementwise("add", {x, y}); }
inline Tensor operator-(const Operand& x, const Operand& y) { return elementwise("sub", {x, y}); }
inline Tensor operator*(const Operand& x, const Operand& y) { return elementwise("mul", {x, y}); }
inline Tensor operator/(const Operand& x, const Operand& y) { return elementwise("div", {x, y}); }
inline Tensor operator<(const Operand& x, const Operand& y) { return elementwise("lt", {x, y}); }
inline Tensor operator>(const Operand& x, const Operand& y) { return elementwise("lt", {y, x}); }

/// A graph under construction. One thread at a time may use it and its tensors.
class FUSILE_EXPORT Builder {
 public:
  Builder();

  /// A size, of zero or more, that each run gives anew. Kernels are tuned for the `typical` one.
  Size size(int64_t typical);
  /// The next input. Its strides are in elements, and row-major if there are none.
  Tensor input(DType dtype, const std::vector<Size>& sizes, const std::vector<int64_t>& strides = {});
  /// The next input, which must hold the same in every run of an Executable. What depends on weights alone is computed
  /// by the first run, which waits for it, and is kept.
  Tensor weight(DType dtype, const std::vector<Size>& sizes, const std::vector<int64_t>& strides = {});
  /// The next output, which is row-major.
  void output(const Tensor& tensor);

  /// The graph in the text form.
  std::string text() const;

  struct Impl;

 private:
  std::shared_ptr<Impl> impl_;
};

/// A compiled graph. Any number of threads may run it at once.
class FUSILE_EXPORT Executable {
 public:
  explicit Executable(const Builder& graph, Device device = {});
  /// From the text form, for the devices that it names unless one is given.
  explicit Executable(std::string_view text, std::optional<Device> device = {});

  /// Each pointer is to a tensor's first element, on the device. No output may overlap another. `sizes` are the values
  /// of the open sizes. On a GPU, it returns once the work is queued.
  void run(const std::vector<const void*>& inputs, const std::vector<void*>& outputs,
           const std::vector<int64_t>& sizes = {}, const Environment& environment = {}) const;

  int kernel_count() const;

 private:
  struct Impl;
  std::shared_ptr<const Impl> impl_;
};

}  // namespace fusile
