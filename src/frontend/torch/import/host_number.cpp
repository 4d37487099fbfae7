#include "frontend/torch/import/host_number.h"

#include <bit>
#include <cstring>

#include "frontend/aten/value.h"

namespace fusile::torch {
namespace {

/// Each size is `2 * piece + 1` for a piece of this many bits. Being small and odd whatever the number, it neither
/// rules out 32-bit indices nor calls for another variant of the kernel.
constexpr int kPieceBits = 22;
constexpr int64_t kPieceMask = (int64_t{1} << kPieceBits) - 1;

class NumberReader final : public LibraryCall {
 public:
  NumberReader(DType dtype, std::vector<int> size_ids) : dtype_(dtype), size_ids_(std::move(size_ids)) {}

  Traits traits() const override { return {.result_count = 0}; }

  void run(Host& host, std::span<const Handle> operands, std::span<Handle> /*results*/,
           std::span<int64_t> sizes) const override {
    uint64_t bits = read_bits(host, operands[0]);
    for (const int id : size_ids_) {
      sizes[id] = 2 * static_cast<int64_t>(bits & kPieceMask) + 1;
      bits >>= kPieceBits;
    }
  }

 private:
  uint64_t read_bits(Host& host, const Handle& number) const {
    if (dtype_ == DType::Opaque) {
      const nb::gil_scoped_acquire gil;
      return std::bit_cast<uint64_t>(nb::cast<double>(nb::handle(static_cast<PyObject*>(number.get()))));
    }
    static_assert(std::endian::native == std::endian::little);
    uint64_t bits = 0;
    std::memcpy(&bits, host.data(number, false), byte_size(dtype_));
    return bits;
  }

  DType dtype_;
  std::vector<int> size_ids_;
};

}  // namespace

PassedNumber pass_as_parameters(GraphBuilder& graph, Symbols& symbols, ValueId number, Device device) {
  const DType held = graph[number].dtype;
  const DType dtype = held == DType::Opaque ? DType::Float64 : held;
  op::Call read{.name = "read a number", .operand_strides = {Shape()}};
  Shape sizes;
  for (int shift = 0; shift < 8 * byte_size(dtype); shift += kPieceBits) {
    read.sizes_bound.push_back(sizes.emplace_back(symbols.add_size({1, 2 * kPieceMask + 1}, 1)).id());
  }
  read.callee = std::make_shared<NumberReader>(held, read.sizes_bound);
  graph.call(std::move(read), {number});

  const auto piece = [&](int k) {
    return aten::Value(graph, graph.iota(floor_div(sizes[k], 2), device, {})).to(integer_as_wide_as(dtype));
  };
  aten::Value bits = piece(0);
  for (int k = 1; k < std::ssize(sizes); ++k) bits = bits | aten::apply(ScalarOp::Shl, {piece(k), k * kPieceBits});
  const ValueId value = (dtype == DType::Bool ? bits.to(dtype) : bits.bitcast(dtype)).id();
  if (held != DType::Opaque) return {value, 0};
  const Expr top = mod(floor_div(sizes[2], 2), int64_t{1} << (63 - 2 * kPieceBits));
  return {value, (top * (kPieceMask + 1) + floor_div(sizes[1], 2)) * (kPieceMask + 1) + floor_div(sizes[0], 2)};
}

}  // namespace fusile::torch
