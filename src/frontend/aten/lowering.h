#pragma once

#include <complex>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include <map>
#include "graph/builder.h"

namespace fusile::aten {

/// What tracing recorded about a tensor.
struct TensorMeta {
  DType dtype;
  Device device;
  Shape sizes;
  Strided layout;  ///< the offset counts from the start of the storage
  /// Then `dtype` is that of the real part, and the layout counts pairs.
  bool is_complex = false;
};

struct Tensor {
  ValueId value;
  TensorMeta meta;
  /// The tensor that owns the storage which this one views, with its layout there: itself if it is no view.
  ValueId base;
  Strided base_layout;
  bool views_input = false;
  /// It stands for a Python float that is only known when the program runs.
  bool is_number = false;
  /// For such a number: its bits without the sign, which are in the order of the magnitudes.
  Expr magnitude_bits = 0;
};

/// The real part and the imaginary one.
struct ComplexTensor {
  std::array<ValueId, 2> parts;
  TensorMeta meta;
};

/// An argument of an operator. An int or SymInt is an Expr. A dtype is a DType, a device a Device, and a layout or
/// memory format its name as a string ("torch.strided", "torch.channels_last"). Only `lower_complex` is given complex
/// ones.
struct Argument {
  using List = std::vector<Argument>;
  std::variant<std::monostate, bool, Expr, double, std::string, DType, Device, Tensor, List, ComplexTensor,
               std::complex<double>>
      value;
};

/// What eager's behaviour depends on, besides an operator's arguments.
struct Settings {
  bool deterministic = false;            ///< under `torch.use_deterministic_algorithms`
  DType default_float = DType::Float32;  ///< what a Python float promotes an integer tensor to
  bool float8_saturates = false;         ///< this differs between releases of PyTorch
  bool clamp_saturates = false;          ///< so does this: whether a bound that no element can pass may be out of range
  int int4_block = 0;                    ///< the features that the CPU's packed int4 weights keep together, if known
  bool divides_by_reciprocal = true;     ///< on a GPU, by a number, as all but one `_foreach_` operator do
  bool allows_tf32 = false;              ///< in a GPU's matrix products
  std::shared_ptr<const DotLibrary> library = {};  ///< the fallback of matrix products and convolutions
};

/// One call of an ATen operator. No tensor in it is Opaque.
struct Operator {
  std::string name;                 ///< with its overload, as in "add.Tensor" or "relu.default"
  std::vector<Argument> arguments;  ///< all of them, in the schema's order, defaults filled in
  std::vector<TensorMeta> results;  ///< flattened, if it returns a tuple or a list
  Settings settings = {};
};

/// Whether `lower` knows the operator, for some arguments at least.
bool has_lowering(std::string_view name);

/// What a backward pass pays for computing an operator again, in place of loading its saved result.
enum class Recomputation : uint8_t {
  Cheap,
  Costly,   ///< it fuses, but takes several passes or much work
  Unfused,  ///< its operands must be in memory
};
std::map<std::string, Recomputation> lowered_operators();

/// Adds the primitives that compute `call` as eager does on its device, and returns one value for each result, with
/// that result's dtype and sizes. Returns nothing if these arguments must be left to ATen.
std::optional<std::vector<ValueId>> lower(GraphBuilder& graph, const Operator& call);

}  // namespace fusile::aten
