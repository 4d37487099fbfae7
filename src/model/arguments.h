#pragma once

#include "fusile/model.h"
#include "model/manifest.h"
#include "runtime/host.h"

namespace fusile::model {

/// Checks all that a program assumes of its inputs, and gives the open sizes. Throws Error, which names what is wrong.
std::vector<int64_t> check_inputs(const Entry& entry, std::span<const Array> inputs, Device device);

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

/// Whether kernels can read an input that has passed the checks where it lies.
bool lies_as_wanted(const Input& wanted, const Array& given);
/// A copy of such an input of the CPU's, laid out as they read it.
std::shared_ptr<void> packed_on_host(const Input& wanted, const Array& given);

/// Takes the program's checks off the end of its results, and throws Error for one that does not hold.
std::vector<Array> checked_outputs(const Entry& entry, std::vector<Array> results,
                                   const std::function<bool(const Array&)>& holds);

/// Of its elements. Throws Error if its dtype or its sizes make no sense.
int64_t checked_bytes(const Array& array);
/// Uninitialised, and aligned for any dtype.
std::shared_ptr<void> host_bytes(int64_t bytes);

std::vector<int64_t> strides_of(const Array& array);
std::vector<int64_t> strides_in_order(std::span<const int64_t> sizes, std::span<const int> order);
std::vector<int64_t> row_major_strides(std::span<const int64_t> sizes);

}  // namespace fusile::model
