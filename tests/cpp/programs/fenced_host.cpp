#include "programs/fenced_host.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "reference/tensor.h"
#include "support/error.h"

namespace fusile {
namespace {

size_t page_bytes() { return sysconf(_SC_PAGESIZE); }

}  // namespace

FencedBlock::FencedBlock(size_t bytes, Side side) {
  const size_t open_bytes = (bytes + page_bytes() - 1) / page_bytes() * page_bytes();
  void* mapping = mmap(nullptr, open_bytes + 2 * page_bytes(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  FUSILE_CHECK(mapping != MAP_FAILED);
  pages_ = {static_cast<std::byte*>(mapping) + page_bytes(), open_bytes};
  FUSILE_CHECK(open_bytes == 0 || mprotect(pages_.data(), open_bytes, PROT_READ | PROT_WRITE) == 0);
  std::ranges::fill(pages_, reference::Tensor::kUnwritten);
  bytes_ = side == Side::Front ? pages_.first(bytes) : pages_.last(bytes);
}

FencedBlock::~FencedBlock() { munmap(pages_.data() - page_bytes(), pages_.size() + 2 * page_bytes()); }

bool FencedBlock::is_intact() const {
  const std::span room =
      bytes_.data() == pages_.data() ? pages_.subspan(bytes_.size()) : pages_.first(pages_.size() - bytes_.size());
  return std::ranges::count(room, reference::Tensor::kUnwritten) == room.size();
}

Handle FencedHost::allocate(Device /*device*/, const Geometry& geometry) {
  const Expr elements =
      span_of({geometry.sizes.begin(), geometry.sizes.end()}, {geometry.strides.begin(), geometry.strides.end()});
  return wrap(blocks_.emplace_back(elements.hint() * byte_size(geometry.dtype), side_).bytes().data(), geometry);
}

}  // namespace fusile
