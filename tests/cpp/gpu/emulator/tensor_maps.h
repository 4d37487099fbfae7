#pragma once

// The part of device.h that has the tensor memory accelerator. A copy spoils its target at once, and arrives when a
// thread first waits for it.

struct TensorMap {
  const unsigned short* tensor;
  struct {
    int box;
    int size;
    long long stride;
  } dims[5];
};

static void expect(bool holds, const char* message) {
  if (!holds) __assertfail(message, "", 0, "", 1);
}

template <class... Numbers>
static void make_tensor_map(void* place, int* /*draft*/, const unsigned short* tensor, Numbers... numbers) {
  const long long all[]{numbers...};
  TensorMap map{tensor, {{1, 1}, {1, 1}, {1, 1}, {1, 1}, {1, 1}}};
  for (unsigned dim = 0; dim < sizeof...(numbers) / 3; ++dim) {
    const auto& [box, size, stride] = map.dims[dim] = {int(all[3 * dim]), int(all[3 * dim + 1]), all[3 * dim + 2]};
    expect(size > 0 && box <= 256 && (dim == 0 ? box == 64 && stride == 1 : stride % 8 == 0), "a bad tensor map");
  }
  expect(reinterpret_cast<std::size_t>(tensor) % 16 == 0, "a misaligned tensor");
  __builtin_memcpy(place, &map, sizeof map);
}

/// By the place of the counter, which is in one cache line with the others.
static struct {
  unsigned expected, started, rounds;
  struct {
    unsigned to;
    TensorMap map;
    int corner[5];
  } waiting[8];
} boxes[8];

static auto& boxes_of(const long long* counter) { return boxes[reinterpret_cast<std::size_t>(counter) / 8 % 8]; }

static void expect_boxes(long long* counter, unsigned count) { boxes_of(counter) = {count}; }

static void start_box_copy(void* to, const void* map, long long* counter, int bytes, auto... corner) {
  auto& [expected, started, rounds, waiting] = boxes_of(counter);
  expect(started < expected, "a box is copied over one that was not awaited");
  auto& copy = waiting[started++] = {__cvta_generic_to_shared(to), {}, {int(corner)...}};
  __builtin_memcpy(&copy.map, map, sizeof copy.map);
  expect(copy.to % 1024 == 0 && bytes == 128 * copy.map.dims[1].box, "a bad box");
  __builtin_memset(to, 0xff, bytes);
}

static void await_boxes(long long* counter, unsigned parity) {
  auto& [expected, started, rounds, waiting] = boxes_of(counter);
  if (rounds % 2 != parity) return;
  expect(started == expected, "a thread waits for boxes that never come");
  for (++rounds; started > 0; --started) {
    const auto& [to, map, corner] = waiting[started - 1];
    for (int element = 0; element < 64 * map.dims[1].box; ++element) {
      bool is_inside = true;
      long long offset = 0;
      for (int dim = 0; dim < 5; ++dim) {
        const int at = corner[dim] + (dim == 0 ? element % 64 : dim == 1 ? element / 64 : 0);
        is_inside &= at >= 0 && at < map.dims[dim].size;
        offset += at * map.dims[dim].stride;
      }
      const unsigned address = to + 2 * element;
      *reinterpret_cast<unsigned short*>(dynamic_shared() + (address ^ address / 128 % 8 * 16)) =
          is_inside ? map.tensor[offset] : 0;
    }
  }
}
