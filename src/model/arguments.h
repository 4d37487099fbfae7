#pragma once

#include "fusile/model.h"
#include "model/manifest.h"
#include "runtime/host.h"

namespace fusile::model {

/// Checks all that a program assumes of its inputs, and gives the open sizes. Throws Error, which names what is wrong.
std::vector<int64_t> check_inputs(const Entry& entry, std::span<const Array> inputs);

/// An input that has passed those checks, laid out as kernels read it. It is a copy if the caller's is not.
class LaidOut {
 public:
  LaidOut(Host& host, const Input& wanted, const Array& given);

  void* data() const { return copy_ ? copy_data_ : given_.data; }
  /// Brings what the program has written to a copy back to the caller.
  void copy_back() const;

 private:
  const Array& given_;
  Handle copy_;
  void* copy_data_ = nullptr;
  std::vector<int64_t> given_strides_;
  std::vector<int64_t> strides_;
};

std::vector<int64_t> row_major_strides(std::span<const int64_t> sizes);

}  // namespace fusile::model
