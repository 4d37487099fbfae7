#include "reference/tensor.h"

#include <algorithm>
#include <cstring>
#include <new>
#include <numeric>
#include <utility>

#include "support/error.h"

namespace fusile::reference {

Numbers evaluate(const Shape& shape, std::span<const int64_t> symbols) {
  Numbers numbers;
  for (const Expr& entry : shape) numbers.push_back(fusile::evaluate(entry, symbols));
  return numbers;
}

int64_t dot(const Numbers& index, const Numbers& strides) {
  return std::inner_product(index.begin(), index.end(), strides.begin(), int64_t{0});
}

void for_each_index(const Numbers& sizes, const std::function<void(const Numbers&)>& visit) {
  const int64_t count = std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies());
  Numbers index(sizes.size());
  for (int64_t position = 0; position < count; ++position) {
    visit(index);
    for (size_t d = sizes.size(); d-- > 0 && ++index[d] == sizes[d];) index[d] = 0;
  }
}

Tensor Tensor::allocate(DType dtype, Numbers sizes, Numbers strides, int64_t offset) {
  static constexpr std::align_val_t kAlignment{64};
  Tensor tensor{dtype, std::move(sizes), std::move(strides), nullptr};
  const size_t before = offset * byte_size(dtype);
  void* memory = ::operator new(before + tensor.bytes().size(), kAlignment);
  tensor.owner = {memory, [](void* block) { ::operator delete(block, kAlignment); }};
  tensor.data = static_cast<std::byte*>(memory) + before;
  std::ranges::fill(tensor.bytes(), kUnwritten);
  return tensor;
}

std::span<std::byte> Tensor::bytes() const {
  const Expr span = span_of({sizes.begin(), sizes.end()}, {strides.begin(), strides.end()});
  return {data, static_cast<size_t>(span.hint() * byte_size(dtype))};
}

Scalar Tensor::get(const Numbers& index) const {
  uint64_t bits = 0;
  std::memcpy(&bits, data + dot(index, strides) * byte_size(dtype), byte_size(dtype));
  return from_bits(bits, dtype);
}

void Tensor::set(const Numbers& index, Scalar value) const {
  const uint64_t bits = to_bits(convert(value, dtype), dtype);
  std::memcpy(data + dot(index, strides) * byte_size(dtype), &bits, byte_size(dtype));
}

const Element& Values::at(const Numbers& index) const {
  int64_t position = 0;
  for (size_t d = 0; d < sizes.size(); ++d) {
    FUSILE_CHECK(index[d] >= 0 && index[d] < sizes[d], "[", join(index), "] in [", join(sizes), "]");
    position = position * sizes[d] + index[d];
  }
  return elements[position];
}

Values values_of(const Tensor& tensor) {
  Values values{tensor.dtype, tensor.sizes};
  for_each_index(tensor.sizes, [&](const Numbers& index) { values.elements.push_back({tensor.get(index)}); });
  return values;
}

std::string mismatch(const Values& expected, const Tensor& actual) {
  if (expected.dtype != actual.dtype || expected.sizes != actual.sizes) {
    return text(actual.dtype, "[", join(actual.sizes), "] should be ", expected.dtype, "[", join(expected.sizes), "]");
  }
  std::string examples;
  int wrong = 0;
  for_each_index(actual.sizes, [&](const Numbers& index) {
    const Element& element = expected.at(index);
    if (element.admits(actual.get(index)) || ++wrong > 4) return;
    examples += text("\n  [", join(index), "] is ", to_text(actual.get(index), actual.dtype), ", not ",
                     to_text(element.value, actual.dtype), " within ", to_text(element.error, DType::Float64));
  });
  return wrong == 0 ? "" : text(wrong, " of ", expected.elements.size(), " elements are wrong:", examples);
}

}  // namespace fusile::reference
