#pragma once

// What NVRTC would supply, for compiling generated CUDA as host C++. It includes next to nothing, to compile quickly.

#include <utility>

#include "thread.h"

#define __global__
#define __device__
#define __shared__ static
#define __noinline__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(x, y, z)
#define blockIdx (Coordinate{current->block})
#define threadIdx (Coordinate{current->number})
#define __syncthreads() \
  co_await Barrier { EmulatedThread::State::AtBarrier }
#define __cluster_barrier_arrive()
#define __cluster_barrier_wait() \
  co_await Barrier { EmulatedThread::State::AtClusterBarrier }
#define __shfl_xor_sync(members, value, mask) (co_await Shuffle<decltype(+(value))>{value, mask})

// Threads take turns, and only at barriers and shuffles, so any update is atomic.
template <class T>
T atomicAdd(T* element, T value) {
  const T old = *element;
  *element = old + value;
  return old;
}
template <class T>
T atomicCAS(T* element, T expected, T value) {
  const T old = *element;
  if (old == expected) *element = value;
  return old;
}

#define UNARY(name)                \
  extern "C" float name##f(float); \
  extern "C" double name(double);
#define BINARY(name)                      \
  extern "C" float name##f(float, float); \
  extern "C" double name(double, double);
// clang-format off
UNARY(fabs) UNARY(sqrt) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log)
UNARY(log2) UNARY(log10) UNARY(log1p) UNARY(erf) UNARY(erfc) UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos)
UNARY(atan) UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
BINARY(fmod) BINARY(pow) BINARY(atan2) BINARY(fmin) BINARY(fmax)
extern "C" float fmaf(float, float, float);
extern "C" double fma(double, double, double);
// clang-format on

static float rsqrtf(float x) { return 1 / sqrtf(x); }
static double rsqrt(double x) { return 1 / sqrt(x); }

static unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
static float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
static long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
static double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }

static int __popc(unsigned x) { return __builtin_popcount(x); }
static unsigned __byte_perm(unsigned low, unsigned high, unsigned choices) {
  const unsigned long long bytes = low | static_cast<unsigned long long>(high) << 32;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (choices >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

// The generated source has these only as PTX.
static float rough_exp(float x) { return exp2f(x * 1.44269504F); }
static float quick_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
static float rough_sigmoid(float x) { return 1 / (1 + rough_exp(-x)); }
static float widen_float16(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
static unsigned round_float16(float low, float high) {
  const auto round = [](float x) -> unsigned { return __builtin_bit_cast(unsigned short, static_cast<_Float16>(x)); };
  return round(low) | round(high) << 16;
}
static unsigned fma_f16(unsigned a, unsigned b, unsigned c) {
  const auto at = [&](int bit) { return widen_float16(a >> bit) * widen_float16(b >> bit) + widen_float16(c >> bit); };
  return round_float16(at(0), at(16));
}

struct Coordinate {
  unsigned x;
};
static EmulatedThread* current;

/// Ends the thread that throws it.
struct Stop {};

[[noreturn]] static void __assertfail(const char* message, const char*, unsigned, const char*, unsigned) {
  current->failed_assertion = message;
  throw Stop{};
}

static unsigned char* dynamic_shared() { return current->cluster[current->rank].dynamic_shared; }

static void* __cluster_map_shared_rank(const void* own, unsigned rank) {
  if (current->cluster[rank].has_exited) __assertfail("a block reads from one that has exited", "", 0, "", 1);
  return current->cluster[rank].dynamic_shared + (static_cast<const unsigned char*>(own) - dynamic_shared());
}

/// Lets a kernel, which returns void, be a coroutine.
template <class... Parameters>
struct std::coroutine_traits<void, Parameters...> {
  struct promise_type {
    void get_return_object() {}
    std::suspend_never initial_suspend() { return {}; }
    std::suspend_never final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() {}
  };
};

struct Barrier : std::suspend_always {
  explicit Barrier(EmulatedThread::State waiting) : waiting(waiting) {}
  EmulatedThread::State waiting;
  EmulatedThread* thread = current;
  void await_suspend(std::coroutine_handle<> rest) {
    thread->state = waiting;
    thread->rest = rest;
  }
  void await_resume() { current = thread; }
};

template <class T>
struct Shuffle : std::suspend_always {
  Shuffle(T value, unsigned mask) {
    __builtin_memcpy(&thread->sent, &value, sizeof value);
    thread->shuffle_mask = mask;
  }
  EmulatedThread* thread = current;
  void await_suspend(std::coroutine_handle<> rest) {
    thread->state = EmulatedThread::State::AtShuffle;
    thread->rest = rest;
  }
  T await_resume() {
    current = thread;
    T value;
    __builtin_memcpy(&value, &thread->received, sizeof value);
    return value;
  }
};

// Kernels run one at a time.
static void await_launch() {}

#include "matrices.h"
#include "tensor_maps.h"

template <class... Parameters>
void start(void (*kernel)(Parameters...), EmulatedThread* thread, void** arguments) {
  current = thread;
  try {
    [&]<std::size_t... I>(std::index_sequence<I...>) { kernel(*static_cast<Parameters*>(arguments[I])...); }
    (std::index_sequence_for<Parameters...>{});
  } catch (Stop) {
  }
}
