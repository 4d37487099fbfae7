#include "backend/gpu/nvidia/intrinsics.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "support/error.h"

namespace fusile::gpu {
namespace {

constexpr const char* kPack = R"(template <class T, int N> struct alignas(N * sizeof(T)) Pack { T at[N]; };
)";

constexpr const char* kRoundBFloat16 = R"(__device__ inline unsigned round_bfloat16(float low, float high) {
#if __CUDA_ARCH__ >= 800
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  const auto round = [](float x) {
    const unsigned bits = __float_as_uint(x);
    return x != x ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
  };
  return round(low) | round(high) << 16;
#endif
}
)";

constexpr const char* kFmaBFloat16 = R"(__device__ inline unsigned fma_bf16(unsigned a, unsigned b, unsigned c) {
#if __CUDA_ARCH__ >= 800
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
#else
  const auto low = [](unsigned x) { return __uint_as_float(x << 16); };
  return round_bfloat16(fmaf(low(a), low(b), low(c)), fmaf(low(a >> 16), low(b >> 16), low(c >> 16)));
#endif
}
)";

constexpr const char* kFmaFloat16 = R"(#ifdef __CUDA_ARCH__
__device__ inline unsigned fma_f16(unsigned a, unsigned b, unsigned c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
#endif
)";

constexpr const char* kRoundFloat16 = R"(#ifdef __CUDA_ARCH__
__device__ inline unsigned round_float16(float low, float high) {
  unsigned pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
  asm("{.reg .f16 l, h; cvt.rn.f16.f32 l, %2; cvt.rn.f16.f32 h, %1; mov.b32 %0, {l, h};}"
      : "=r"(pair) : "f"(high), "f"(low));
#endif
  return pair;
}
#endif
)";

constexpr const char* kWidenFloat16 = R"(#ifdef __CUDA_ARCH__
__device__ inline float widen_float16(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}
#endif
)";

constexpr const char* kDynamicShared = R"(#ifdef __CUDA_ARCH__
__device__ inline unsigned char* dynamic_shared() {
  extern __shared__ __align__(1024) unsigned char supplied[];
  return supplied;
}
#endif
)";

/// The library's sine carries a slow path for huge angles, which takes NVRTC long to inline and the GPU long to call.
/// These reduce by pi in three parts, and call it for huge angles alone.
constexpr const char* kSineOfDifference =
    R"(__device__ inline float sine_of_difference(float a, float n, unsigned sign) {
  const float r = fmaf(n, 0x1.ee59dap-49f, fmaf(n, 0x1.777a5cp-24f, fmaf(n, -0x1.921fb6p+1f, a)));
  const float s = r * r;
  const float tail = fmaf(fmaf(fmaf(2.59974172e-06f, s, -0.000198069683f), s, 0.00833303202f), s, -0.166666582f);
  return __uint_as_float(__float_as_uint(fminf(fmaxf(fmaf(r * s, tail, r), -1), 1)) ^ sign);
}
)";

constexpr const char* kSine = R"(__device__ inline float sine(float x) {
  const float a = fabsf(x), rounded = fmaf(a, 0.318309886f, 0x1.8p23f);
  if (!(a <= 0x1p18f)) return call_sinf(x);
  return sine_of_difference(a, rounded - 0x1.8p23f, (__float_as_uint(x) & 1u << 31) ^ __float_as_uint(rounded) << 31);
}
)";

constexpr const char* kCosine = R"(__device__ inline float cosine(float x) {
  const float a = fabsf(x), rounded = fmaf(a, 0.318309886f, 0.5f) + 0x1.8p23f;
  if (!(a <= 0x1p18f)) return call_cosf(x);
  const float y = sine_of_difference(a, rounded - 0x1.8p23f - 0.5f, __float_as_uint(rounded) << 31);
  return a < 0x1p-12f ? 1 : y;
}
)";

/// Instructions that flush subnormals are a quarter of the code. The sigmoid scales its reciprocal so that it has none.
constexpr const char* kRough = R"(#ifdef __CUDA_ARCH__
__device__ inline float rough_exp(float x) {
  asm("ex2.approx.f32 %0, %1;" : "=f"(x) : "f"(x * 1.44269504f));
  return x;
}
__device__ inline float rough_sigmoid(float x) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * -1.44269504f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(fmaf(x, 0.25f, 0.25f)));
  return x * 0.25f;
}
#endif
)";

constexpr const char* kAwaitLaunch = R"(#ifdef __CUDA_ARCH__
__device__ inline void await_launch() { asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory"); }
#endif
)";

constexpr const char* kQuickExp2 = R"(#ifdef __CUDA_ARCH__
__device__ inline float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#endif
)";

/// `min_or_nan` or `max_or_nan`, which is one instruction for float32 since Ampere.
std::string extremum_helper(std::string_view name, char comparison) {
  return text("template <class T> __device__ inline T ", name, "_or_nan(T a, T b) { return a != a || a ", comparison,
              " b ? a : b; }\n#if __CUDA_ARCH__ >= 800\n__device__ inline float ", name,
              "_or_nan(float a, float b) {\n  asm(\"", name,
              ".NaN.f32 %0, %0, %1;\" : \"+f\"(a) : \"f\"(b));\n  return a;\n}\n#endif\n");
}

/// The operator that means the same in C++ for every dtype, or nothing.
std::string_view infix(ScalarOp op) {
  // clang-format off
  switch (op) {
    case ScalarOp::Div: return " / ";
    case ScalarOp::Eq: return " == ";
    case ScalarOp::Ne: return " != ";
    case ScalarOp::Lt: return " < ";
    case ScalarOp::Le: return " <= ";
    case ScalarOp::And: return " & ";
    case ScalarOp::Or: return " | ";
    case ScalarOp::Xor: return " ^ ";
    case ScalarOp::Shr: return " >> ";
    default: return {};
  }
  // clang-format on
}

/// What could overflow is computed without a sign.
std::string integer_operation(ScalarOp op, std::span<const std::string> operands, DType dtype) {
  const std::string& a = operands.front();
  const std::string& b = operands.back();
  const std::string wrapping = text(dtype == DType::Int64 ? "(unsigned long long)" : "(unsigned)", a);
  // clang-format off
  switch (op) {
    case ScalarOp::Neg: return text("-", wrapping);
    case ScalarOp::Abs: return text(a, " < 0 ? -", wrapping, " : ", a);
    case ScalarOp::Add: return text(wrapping, " + ", b);
    case ScalarOp::Sub: return text(wrapping, " - ", b);
    case ScalarOp::Mul: return text(wrapping, " * ", b);
    case ScalarOp::Shl: return text(wrapping, " << ", b);
    case ScalarOp::Rem: return text(a, " % ", b);
    case ScalarOp::Min: return text(a, " < ", b, " ? ", a, " : ", b);
    case ScalarOp::Max: return text(a, " > ", b, " ? ", a, " : ", b);
    case ScalarOp::Not: return text(dtype == DType::Bool ? "!" : "~", a);
    default: FUSILE_FAIL(info(op).name, " of ", dtype);
  }
  // clang-format on
}

std::string bitcast(const std::string& value, DType from, DType to) {
  if (from == to) return value;
  if (from == DType::Float32) return text("__float_as_uint(", value, ")");
  if (to == DType::Float32) return text("__uint_as_float(", value, ")");
  if (from == DType::Float64) return text("__double_as_longlong(", value, ")");
  if (to == DType::Float64) return text("__longlong_as_double(", value, ")");
  return value;
}

std::string integer_literal(int64_t value, DType dtype) {
  const char* suffix = dtype == DType::Int64 ? "ll" : "";
  // The most negative value has no literal of its own type.
  return value < 0 ? text("(", value + 1, suffix, " - 1)") : text(value, suffix);
}

std::string float_literal(double value, DType dtype) {
  const bool single = dtype == DType::Float32;
  if (!std::isfinite(value)) {
    return bitcast(text(to_bits(value, dtype), "ull"), single ? DType::Int32 : DType::Int64, dtype);
  }
  std::array<char, 32> digits{};
  const auto shortest = [&](auto number) {
    return std::string(digits.data(),
                       std::to_chars(digits.begin(), digits.end(), number, std::chars_format::scientific).ptr);
  };
  const std::string number = single ? shortest(static_cast<float>(value)) + "f" : shortest(value);
  return std::signbit(value) ? text("(", number, ")") : number;
}

}  // namespace

std::string register_type(DType dtype) {
  // clang-format off
  switch (dtype) {
    case DType::Bool: return "bool";
    case DType::Float8E4M3:
    case DType::Float8E5M2:
    case DType::UInt8: return "unsigned char";
    case DType::Int8: return "signed char";
    case DType::Int16: return "short";
    case DType::Int32: return "int";
    case DType::Int64: return "long long";
    case DType::Float16:
    case DType::BFloat16: return "unsigned short";
    case DType::Float32: return "float";
    case DType::Float64: return "double";
    case DType::Opaque: break;
  }
  // clang-format on
  FUSILE_FAIL("a kernel cannot hold ", dtype);
}

std::string memory_type(DType dtype) { return register_type(dtype == DType::Bool ? DType::UInt8 : dtype); }

std::string literal(Scalar value, DType dtype) {
  if (is_half(dtype)) return text(to_bits(value, dtype));
  if (is_float(dtype)) return float_literal(std::get<double>(value), dtype);
  if (dtype == DType::Bool) return std::get<int64_t>(value) != 0 ? "true" : "false";
  return integer_literal(std::get<int64_t>(value), dtype);
}

std::string Dialect::apply(ScalarOp op, std::span<const std::string> operands, DType dtype, DType result) {
  if (op == ScalarOp::Copy) return operands[0];
  if (op == ScalarOp::Cast) return cast(operands[0], dtype, result);
  if (op == ScalarOp::Bitcast) return bitcast(operands[0], dtype, result);
  if (op == ScalarOp::Select) return text(operands[0], " ? ", operands[1], " : ", operands[2]);
  if (!infix(op).empty()) return join(operands, infix(op));
  return is_float(dtype) ? float_operation(op, operands, dtype) : integer_operation(op, operands, dtype);
}

std::string Dialect::cast(const std::string& value, DType from, DType to) {
  if (from == to) return value;
  if (from == DType::BFloat16) return cast(text("__uint_as_float((unsigned)", value, " << 16)"), DType::Float32, to);
  if (from == DType::Float16) {
    need(kWidenFloat16);
    return cast(text("widen_float16(", value, ")"), DType::Float32, to);
  }
  if (is_half(to)) return round_pair(value, "0", from, to);
  if (to == DType::Bool) return text(value, " != 0");
  return text("(", register_type(to), ")", value);
}

std::string Dialect::round_pair(const std::string& low, const std::string& high, DType from, DType to) {
  const bool brain = to == DType::BFloat16;
  need(brain ? kRoundBFloat16 : kRoundFloat16);
  return text(brain ? "round_bfloat16(" : "round_float16(", cast(low, from, DType::Float32), ", ",
              cast(high, from, DType::Float32), ")");
}

std::string Dialect::fma_pair(const std::string& a, const std::string& b, const std::string& c, DType dtype) {
  if (dtype == DType::BFloat16) need(kRoundBFloat16);
  need(dtype == DType::BFloat16 ? kFmaBFloat16 : kFmaFloat16);
  return text("fma_", dtype, '(', a, ", ", b, ", ", c, ')');
}

std::string Dialect::float_operation(ScalarOp op, std::span<const std::string> operands, DType dtype) {
  const std::string suffix = dtype == DType::Float32 ? "f" : "";
  const auto call = [&](const std::string& function) { return text(function, "(", join(operands), ")"); };
  switch (op) {
    case ScalarOp::Neg:
      return text("-", operands[0]);
    case ScalarOp::Add:
      return join(operands, " + ");
    case ScalarOp::Sub:
      return join(operands, " - ");
    case ScalarOp::Mul:
      return join(operands, " * ");
    case ScalarOp::Min:
      need(extremum_helper("min", '<'));
      return call("min_or_nan");
    case ScalarOp::Max:
      need(extremum_helper("max", '>'));
      return call("max_or_nan");
    case ScalarOp::Abs:
      return call("fabs" + suffix);
    case ScalarOp::Sigmoid:
      return text("1 / (1 + ", float_operation(ScalarOp::Exp, std::array{text("-", operands[0])}, dtype), ")");
    case ScalarOp::ApproxExp:
    case ScalarOp::ApproxSigmoid:
      if (dtype != DType::Float32) return float_operation(precise(op), operands, dtype);
      need(kRough);
      return call(std::string(info(op).name));
    case ScalarOp::Sin:
    case ScalarOp::Cos: {
      const std::string library = out_of_line(text(info(op).name, suffix), 1, dtype);
      if (dtype != DType::Float32) return call(library);
      need(kSineOfDifference);
      need(op == ScalarOp::Sin ? kSine : kCosine);
      return call(op == ScalarOp::Sin ? "sine" : "cosine");
    }
    default:
      const std::string function = text(info(op).name, suffix);
      // Inlining those into every lane is not worth NVRTC's time.
      return call(is_long(op, dtype) ? out_of_line(function, info(op).arity, dtype) : function);
  }
}

std::string Dialect::out_of_line(const std::string& function, int arity, DType dtype) {
  const std::string type = register_type(dtype);
  std::string name = "call_" + function;
  need(text("__device__ __noinline__ ", type, " ", name, "(", type, " a", arity == 2 ? text(", ", type, " b") : "",
            ") { return ", function, arity == 2 ? "(a, b)" : "(a)", "; }\n"));
  return name;
}

std::string Dialect::pack_type(const std::string& element, int count) {
  need(kPack);
  return text("Pack<", element, ", ", count, ">");
}

std::string Dialect::dynamic_shared() {
  need(kDynamicShared);
  return "dynamic_shared()";
}

std::string Dialect::combine_atomically(ScalarOp op, const std::string& element, const std::string& value,
                                        DType dtype) {
  const bool is_long = byte_size(dtype) == 8;
  const std::string word = is_long ? "unsigned long long" : "unsigned";
  const std::string address = text("(", word, "*)&", element);
  if (op == ScalarOp::Add && is_float(dtype)) return text("atomicAdd(&", element, ", ", value, ");");
  if (op == ScalarOp::Add) return text("atomicAdd(", address, ", (", word, ")", value, ");");

  const DType bits = is_long ? DType::Int64 : DType::Int32;
  const auto as = [&](const std::string& operand, DType from, DType to) {
    const std::array cast{text("((", register_type(from), ")(", operand, "))")};
    return from == to ? cast[0] : text("(", apply(ScalarOp::Bitcast, cast, from, to), ")");
  };
  const std::string combined = as(apply(op, std::array{as("seen", bits, dtype), value}, dtype, dtype), dtype, bits);
  return text("for (", word, " seen = *", address, ", found; (found = atomicCAS(", address, ", seen, (", word, ")",
              combined, ")) != seen;) seen = found;");
}

std::string Dialect::await_launch() {
  need(kAwaitLaunch);
  return "await_launch();";
}

std::string Dialect::quick_exp2(const std::string& x) {
  need(kQuickExp2);
  return text("quick_exp2(", x, ')');
}

std::string Dialect::fail(const std::string& message) {
  need(R"(__device__ __noinline__ void fail(const char* message) { __assertfail(message, "fusile", 0, "kernel", 1); }
)");
  return text("fail(\"", message, "\");");
}

void Dialect::need(std::string definition) {
  if (std::ranges::find(helpers_, definition) == helpers_.end()) helpers_.push_back(std::move(definition));
}

std::string Dialect::helpers() const { return join(helpers_, ""); }

}  // namespace fusile::gpu
