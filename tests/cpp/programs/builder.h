#pragma once

#include "graph/builder.h"

namespace fusile {

/// For graphs on one device, with contiguous inputs and outputs.
class Builder : public GraphBuilder {
 public:
  explicit Builder(Device device) : device_(device) {}

  Device device() const { return device_; }
  ValueId input(DType dtype, const Shape& sizes) {
    return GraphBuilder::input(inputs_++, dtype, device_, sizes, contiguous_strides(sizes));
  }
  void output(ValueId value) {
    const Shape strides = contiguous_strides((*this)[value].sizes);
    signature().outputs.push_back({value, static_cast<int>(signature().outputs.size()), {strides, 0}});
  }
  ValueId times(ValueId left, ValueId right) {
    const ValueId factor = cast(broadcast(right, Shape((*this)[left].sizes)), DType::Float32);
    return apply(ScalarOp::Mul, {cast(left, DType::Float32), factor});
  }

 private:
  Device device_;
  int inputs_ = 0;
};

}  // namespace fusile
