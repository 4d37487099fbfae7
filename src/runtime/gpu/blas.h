#pragma once

#include "runtime/host.h"

namespace fusile::gpu {

/// Opens cuBLAS for the current context's device, which the first product would do otherwise. Throws Error.
void open_blas();

/// `alpha * left @ right + beta * addend` by cuBLAS, summed in float32 or float64. The operands are matrices or batches
/// of them, whose rows or columns are contiguous. The result's rows are. An addend is optional, and is either laid out
/// as the result is, or is a vector with an element for each column, for which `beta` must be 1.
class BlasProduct final : public LibraryCall {
 public:
  struct Form {
    Device device;
    double alpha = 1;
    double beta = 1;
    bool allows_tf32 = false;
  };

  explicit BlasProduct(const Form& form) : form_(form) {}

  const Form& form() const { return form_; }
  Traits traits() const override { return {.fills_result = true}; }
  void run(Host& host, std::span<const Handle> operands, std::span<Handle> results,
           std::span<int64_t> sizes) const override;

 private:
  Form form_;
};

}  // namespace fusile::gpu
