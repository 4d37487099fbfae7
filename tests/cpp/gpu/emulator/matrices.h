#pragma once

// The part of device.h that has the tensor cores and asynchronous copies, with the layouts of the PTX manual.

static float widen_half(bool is_brain, unsigned short bits) {
  return is_brain ? __uint_as_float(unsigned{bits} << 16) : widen_float16(bits);
}

/// What each thread brings to an instruction of its warp. It may be one ahead of others that have yet to read that.
static struct {
  unsigned count;
  unsigned words[2][6];
} offers[1024];

template <class... Words>
static void offer(Words... given) {
  auto& [count, words] = offers[current->number];
  unsigned* word = words[++count % 2];
  ((*word++ = given), ...);
}

static unsigned offered(unsigned lane, unsigned word) {
  return offers[current->number / 32 * 32 + lane].words[offers[current->number].count % 2][word];
}

#define IN_WARP(then, ...)  \
  offer(__VA_ARGS__);       \
  __shfl_xor_sync(0, 0, 1); \
  then

static unsigned short fragment(unsigned group, unsigned word, unsigned k) {
  return offered(4 * group + k % 8 / 2, word) >> k % 2 * 16;
}

static unsigned short offered_left(unsigned row, unsigned k) { return fragment(row % 8, row / 8 + k / 8 * 2, k); }

/// The i-th sum of m16n8k16, given the factors by row or column, and by step.
static float multiplied(bool is_brain, double sum, unsigned i, const auto& left, const auto& right) {
  const unsigned lane = current->number % 32;
  for (unsigned k = 0; k < 16; ++k)
    sum += double{widen_half(is_brain, left(lane / 4 + i / 2 * 8, k))} *
           widen_half(is_brain, right(lane % 4 * 2 + i % 2, k));
  return sum;
}

static void finish_mma(bool is_brain, auto&... sums) {
  unsigned i = 0;
  const auto right = [](unsigned column, unsigned k) { return fragment(column, 4 + k / 8, k); };
  ((sums = multiplied(is_brain, sums, i++, offered_left, right)), ...);
}

#define mma_bf16(c0, c1, c2, c3, ...) IN_WARP(finish_mma(true, c0, c1, c2, c3), __VA_ARGS__)
#define mma_f16(c0, c1, c2, c3, ...) IN_WARP(finish_mma(false, c0, c1, c2, c3), __VA_ARGS__)

static unsigned tf32(float x) { return x != x ? 0x7fffe000 : (__float_as_uint(x) + 0x1000) & ~0x1fff; }
static void offer_tf32(auto... factors) { offer(tf32(factors)...); }

/// m16n8k8, in which a word holds one step.
static void finish_tf32(auto&... sums) {
  const unsigned lane = current->number % 32;
  const auto multiply = [&](double sum, unsigned i) {
    for (unsigned k = 0; k < 8; ++k)
      sum += double{__uint_as_float(offered(lane / 4 * 4 + k % 4, i / 2 + k / 4 * 2))} *
             __uint_as_float(offered((lane % 4 * 2 + i % 2) * 4 + k % 4, 4 + k / 4));
    return sum;
  };
  unsigned i = 0;
  ((sums = multiply(sums, i++)), ...);
}

#define mma_f32(c0, c1, c2, c3, ...) \
  offer_tf32(__VA_ARGS__);           \
  __shfl_xor_sync(0, 0, 1);          \
  finish_tf32(c0, c1, c2, c3)

static unsigned __cvta_generic_to_shared(const void* address) {
  const auto offset = static_cast<const unsigned char*>(address) - dynamic_shared();
  if (offset % 16 != 0) __assertfail("a misaligned address in shared memory", "", 0, "", 1);
  return offset;
}

static unsigned short shared_half(unsigned address) {
  return *reinterpret_cast<const unsigned short*>(dynamic_shared() + address);
}

static void finish_ldmatrix(unsigned (&words)[4], bool transposes) {
  const unsigned lane = current->number % 32;
  for (unsigned matrix = 0; matrix < 4; ++matrix) {
    const auto at = [&](unsigned row, unsigned column) -> unsigned {
      return shared_half(offered(8 * matrix + (transposes ? column : row), 0) + 2 * (transposes ? row : column));
    };
    words[matrix] = at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16;
  }
}

#define load_matrices(words, row) IN_WARP(finish_ldmatrix(words, false), __cvta_generic_to_shared(row))
#define load_matrices_transposed(words, row) IN_WARP(finish_ldmatrix(words, true), __cvta_generic_to_shared(row))

static unsigned short described(unsigned long long descriptor, unsigned row, unsigned column) {
  const auto field = [&](int bit) -> unsigned { return (descriptor >> bit & 0x3fff) * 16; };
  const unsigned row_bytes = 256 >> (descriptor >> 62), byte = 2 * column;
  const unsigned address =
      field(0) + byte / row_bytes * field(16) + row / 8 * field(32) + row % 8 * row_bytes + byte % row_bytes;
  return shared_half(address ^ address / 128 % (row_bytes / 16) * 16);
}

static void offer(unsigned* words) { offer(words[0], words[1], words[2], words[3]); }
static auto group_factor(unsigned*, bool, unsigned) { return offered_left; }
static auto group_factor(unsigned long long descriptor, bool transposes, unsigned first) {
  return [=](unsigned own, unsigned k) {
    return transposes ? described(descriptor, k, first + own) : described(descriptor, first + own, k);
  };
}

template <int N, template <bool, bool, bool> class Way, bool kAdds, bool kLeft, bool kRight>
static void finish_wgmma(bool is_brain, float (&sums)[N], auto left, unsigned long long right,
                         Way<kAdds, kLeft, kRight>) {
  for (unsigned i = 0; i < N; ++i) {
    sums[i] = multiplied(is_brain, kAdds ? sums[i] : 0, i % 4, group_factor(left, kLeft, current->number / 32 % 4 * 16),
                         group_factor(right, kRight, i / 4 * 8));
  }
}

#define WGMMA(is_brain, sums, left, ...) IN_WARP(finish_wgmma(is_brain, sums, left, __VA_ARGS__), left)
#define wgmma_bf16(...) WGMMA(true, __VA_ARGS__)
#define wgmma_f16(...) WGMMA(false, __VA_ARGS__)
#define pin(registers)
#define wgmma_fence()
#define wgmma_commit()
template <int kPending>
static void wgmma_wait() {}

/// A copy spoils its target at once, and arrives as late as it may.
static struct {
  struct {
    void* to;
    const void* from;
    unsigned group;
  } waiting[256];
  unsigned first, end, groups;
} copies[1024];

template <bool kIsReread>
static void start_copy(void* to, const void* from, bool exists) {
  static constexpr char kZeros[16]{};
  auto& [waiting, first, end, groups] = copies[current->number];
  __cvta_generic_to_shared(to);
  if (reinterpret_cast<std::size_t>(from) % 16 != 0 || end - first == 256) __assertfail("a bad copy", "", 0, "", 1);
  __builtin_memset(to, 0xff, 16);
  waiting[end++ % 256] = {to, exists ? from : kZeros, groups};
}

template <int kPending>
static void await_copies() {
  auto& [waiting, first, end, groups] = copies[current->number];
  for (++groups; first != end && waiting[first % 256].group + kPending < groups; ++first)
    __builtin_memcpy(waiting[first % 256].to, waiting[first % 256].from, 16);
}
