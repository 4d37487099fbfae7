// cuBLAS takes matrices by columns, so to it a matrix by rows is the transpose. It is asked for `right^T @ left^T`.

#include "runtime/gpu/blas.h"

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <mutex>

#include "runtime/gpu/library.h"
#include "runtime/gpu/memory.h"

namespace fusile::gpu {
namespace {

/// What NVIDIA recommends from Hopper on.
constexpr uint64_t kWorkspaceBytes = 32 << 20;

// From cublasLt.h and library_types.h.
enum BlasType { kFloat32 = 0, kFloat64 = 1, kFloat16 = 2, kBFloat16 = 14 };
enum BlasPrecision { kInFloat32 = 68, kInFloat64 = 70, kInTf32 = 77 };
enum LayoutAttribute { kBatchCount = 5, kBatchStride = 6 };
enum OperationAttribute { kTransposesFirst = 3, kTransposesSecond = 4, kEpilogue = 7, kBias = 8 };
enum PreferenceAttribute { kMostWorkspace = 1, kReductions = 3, kFirstAlignment = 5 };
constexpr uint32_t kAddsBias = 4;
/// Where the depth is split, the parts are not rounded to the result's dtype.
constexpr uint32_t kReducesUnrounded = 2;

/// cublasLtMatmulHeuristicResult_t
struct BlasChoice {
  std::array<uint64_t, 8> algorithm;
  size_t workspace_bytes;
  int status;
  float waves;
  std::array<int, 4> reserved;
};

struct Blas {
  using Setter = int(void* object, int attribute, const void* value, size_t bytes);

  Library library{{"libcublasLt.so.13", "libcublasLt.so.12"},
                  "cuBLAS comes with CUDA builds of PyTorch; otherwise put its folder on LD_LIBRARY_PATH."};
  const char* (*describe)(int status) = library["cublasLtGetStatusString"];
  int (*create)(void** handle) = library["cublasLtCreate"];
  int (*create_layout)(void** layout, int type, uint64_t rows, uint64_t columns,
                       int64_t pitch) = library["cublasLtMatrixLayoutCreate"];
  int (*destroy_layout)(void* layout) = library["cublasLtMatrixLayoutDestroy"];
  Setter* set_layout = library["cublasLtMatrixLayoutSetAttribute"];
  int (*create_operation)(void** operation, int precision, int scale_type) = library["cublasLtMatmulDescCreate"];
  int (*destroy_operation)(void* operation) = library["cublasLtMatmulDescDestroy"];
  Setter* set_operation = library["cublasLtMatmulDescSetAttribute"];
  int (*create_preference)(void** preference) = library["cublasLtMatmulPreferenceCreate"];
  int (*destroy_preference)(void* preference) = library["cublasLtMatmulPreferenceDestroy"];
  Setter* set_preference = library["cublasLtMatmulPreferenceSetAttribute"];
  int (*choose)(void* handle, void* operation, void* first, void* second, void* addend, void* result, void* preference,
                int wanted, BlasChoice* choices, int* found) = library["cublasLtMatmulAlgoGetHeuristic"];
  int (*multiply)(void* handle, void* operation, const void* alpha, const void* first, void* first_layout,
                  const void* second, void* second_layout, const void* beta, const void* addend, void* addend_layout,
                  void* result, void* result_layout, const void* algorithm, void* workspace, size_t workspace_bytes,
                  void* stream) = library["cublasLtMatmul"];
};

const Blas& blas() {
  static const Blas functions;
  return functions;
}

void check_blas(int status) {
  if (status != 0) throw Error(text("cuBLAS failed: ", blas().describe(status)));
}

/// One serves all threads of a device. None is destroyed: at exit, the driver may have shut down first.
void* blas_handle() {
  static std::mutex mutex;
  static auto* const handles = new std::map<int, void*>;
  const int device = current_device();
  const std::lock_guard lock(mutex);
  void*& handle = (*handles)[device];
  if (handle == nullptr) check_blas(blas().create(&handle));
  return handle;
}

class Descriptor {
 public:
  Descriptor(const auto& create, int (*destroy)(void*), Blas::Setter* setter, auto... arguments)
      : object_(nullptr, destroy), setter_(setter) {
    void* object = nullptr;
    check_blas(create(&object, arguments...));
    object_.reset(object);
  }

  void* get() const { return object_.get(); }
  void set(int attribute, auto value) const { check_blas(setter_(get(), attribute, &value, sizeof(value))); }

 private:
  std::unique_ptr<void, int (*)(void*)> object_;
  Blas::Setter* setter_;
};

/// A batch of matrices, each of so many contiguous lines.
struct Matrices {
  void* data;
  bool is_by_columns;
  int64_t lines;
  int64_t length;
  int64_t pitch;
  int64_t count = 1;
  int64_t batch_stride = 0;
};

Matrices matrices_of(Host& host, const Handle& tensor) {
  const auto [dtype, sizes, strides] = host.geometry(tensor);
  const auto along = [&, sizes = sizes, strides = strides](int inner, int outer) -> std::optional<Matrices> {
    const int64_t length = sizes.end()[inner];
    const int64_t lines = sizes.end()[outer];
    const int64_t pitch = lines == 1 ? length : strides.end()[outer];
    if ((length != 1 && strides.end()[inner] != 1) || pitch < length) return {};
    return Matrices{host.data(tensor, false), inner == -2, lines, length, pitch};
  };
  std::optional<Matrices> found = along(-1, -2);
  if (!found) found = along(-2, -1);
  FUSILE_CHECK(found && sizes.size() <= 3, "sizes ", join(sizes), " and strides ", join(strides));
  if (sizes.size() == 3) std::tie(found->count, found->batch_stride) = std::pair(sizes[0], strides[0]);
  return *found;
}

/// A product with no depth is one of a column and a row of zeros.
Matrices zeros_for(Host& host, Device device, int64_t length, int64_t count, bool is_by_columns) {
  const int64_t bytes = length * byte_size(DType::Float64);
  void* zeros = host.scratch(device, bytes);
  queue_zeros(zeros, bytes, host.stream(device));
  return {zeros, is_by_columns, 1, length, length, count};
}

Descriptor layout_of(const Matrices& matrices, DType dtype) {
  const int type = dtype == DType::Float16    ? kFloat16
                   : dtype == DType::BFloat16 ? kBFloat16
                   : dtype == DType::Float32  ? kFloat32
                                              : kFloat64;
  Descriptor layout(blas().create_layout, blas().destroy_layout, blas().set_layout, type, matrices.length,
                    matrices.lines, matrices.pitch);
  if (matrices.count == 1) return layout;
  require(matrices.count <= std::numeric_limits<int32_t>::max(), "cuBLAS takes no batch of ", matrices.count);
  layout.set(kBatchCount, static_cast<int32_t>(matrices.count));
  layout.set(kBatchStride, matrices.batch_stride);
  return layout;
}

/// `addresses` are those of the two factors, the addend and the result.
Descriptor preference_for(const std::array<uintptr_t, 4>& addresses) {
  Descriptor preference(blas().create_preference, blas().destroy_preference, blas().set_preference);
  preference.set(kMostWorkspace, kWorkspaceBytes);
  preference.set(kReductions, kReducesUnrounded);
  for (int k = 0; k < std::ssize(addresses); ++k)
    preference.set(kFirstAlignment + k, uint32_t{1} << std::countr_zero(addresses[k] | kAlignment));
  return preference;
}

}  // namespace

void open_blas() { blas_handle(); }

void BlasProduct::run(Host& host, std::span<const Handle> operands, std::span<Handle> results,
                      std::span<int64_t> /*sizes*/) const {
  const Geometry geometry = host.geometry(results[0]);
  if (std::ranges::count(geometry.sizes, 0) > 0) return;
  void* const stream = host.stream(form_.device);
  void* const workspace = host.scratch(form_.device, kWorkspaceBytes);
  const Matrices result = matrices_of(host, results[0]);
  const bool has_depth = host.geometry(operands[0]).sizes.back() > 0;
  const Matrices first =
      has_depth ? matrices_of(host, operands[1]) : zeros_for(host, form_.device, result.length, result.count, false);
  const Matrices second =
      has_depth ? matrices_of(host, operands[0]) : zeros_for(host, form_.device, result.lines, result.count, true);
  const bool has_addend = operands.size() > 2 && host.geometry(operands[2]).sizes.size() > 1;
  void* const bias = operands.size() > 2 && !has_addend ? host.data(operands[2], false) : nullptr;
  const Matrices addend = has_addend ? matrices_of(host, operands[2]) : result;
  FUSILE_CHECK(!result.is_by_columns && !addend.is_by_columns);

  const bool is_double = geometry.dtype == DType::Float64;
  const BlasPrecision precision = is_double ? kInFloat64 : form_.allows_tf32 ? kInTf32 : kInFloat32;
  const Descriptor operation(blas().create_operation, blas().destroy_operation, blas().set_operation, precision,
                             is_double ? kFloat64 : kFloat32);
  operation.set(kTransposesFirst, int32_t{first.is_by_columns});
  operation.set(kTransposesSecond, int32_t{second.is_by_columns});
  if (bias != nullptr) {
    operation.set(kEpilogue, kAddsBias);
    operation.set(kBias, bias);
  }
  const std::array layouts{layout_of(first, geometry.dtype), layout_of(second, geometry.dtype),
                           layout_of(addend, geometry.dtype), layout_of(result, geometry.dtype)};
  const auto bits = [](const void* address) { return reinterpret_cast<uintptr_t>(address); };
  const Descriptor preference =
      preference_for({bits(first.data), bits(second.data), bits(addend.data), bits(result.data) | bits(bias)});

  void* const handle = blas_handle();
  BlasChoice choice{};
  int found = 0;
  check_blas(blas().choose(handle, operation.get(), layouts[0].get(), layouts[1].get(), layouts[2].get(),
                           layouts[3].get(), preference.get(), 1, &choice, &found));
  if (found == 0)
    throw Error(text("cuBLAS has no kernel for a product of ", geometry.dtype, '[', join(geometry.sizes), ']'));
  const std::array wide{form_.alpha, has_addend ? form_.beta : 0};
  const std::array narrow{static_cast<float>(wide[0]), static_cast<float>(wide[1])};
  const auto scale = [&](int k) { return is_double ? static_cast<const void*>(&wide[k]) : &narrow[k]; };
  check_blas(blas().multiply(handle, operation.get(), scale(0), first.data, layouts[0].get(), second.data,
                             layouts[1].get(), scale(1), addend.data, layouts[2].get(), result.data, layouts[3].get(),
                             &choice.algorithm, workspace, kWorkspaceBytes, stream));
}

}  // namespace fusile::gpu
