#pragma once

#include <cstddef>
#include <deque>
#include <span>

#include "runtime/plain_host.h"

namespace fusile {

/// Memory between two pages that fault when touched: sanitizers do not see into generated code.
class FencedBlock {
 public:
  /// The block touches the first fence and is aligned, or touches the last and is aligned to its size only.
  enum class Side : uint8_t { Front, Back };

  FencedBlock(size_t bytes, Side side);
  FencedBlock(const FencedBlock&) = delete;
  FencedBlock& operator=(const FencedBlock&) = delete;
  ~FencedBlock();

  std::span<std::byte> bytes() const { return bytes_; }
  /// Whether the room between the block and its further fence is as it was.
  bool is_intact() const;

 private:
  std::span<std::byte> pages_;
  std::span<std::byte> bytes_;
};

/// A host that puts the tensors of every device in fenced blocks, and keeps the blocks until it dies.
class FencedHost final : public Host {
 public:
  explicit FencedHost(int threads = 1, FencedBlock::Side side = FencedBlock::Side::Front)
      : plain_(threads), side_(side) {}

  const std::deque<FencedBlock>& blocks() const { return blocks_; }

  Handle allocate(Device device, const Geometry& geometry) override;
  Handle wrap(void* data, const Geometry& geometry) override { return plain_.wrap(data, geometry); }
  Handle view(const Handle& tensor, const Geometry& geometry, int64_t byte_offset) override {
    return plain_.view(tensor, geometry, byte_offset);
  }
  Handle share(const Handle& value, DType dtype) override { return plain_.share(value, dtype); }
  Geometry geometry(const Handle& tensor) override { return plain_.geometry(tensor); }
  void* data(const Handle& tensor, bool for_writing) override { return plain_.data(tensor, for_writing); }
  void copy(const Handle& to, const Handle& from) override { plain_.copy(to, from); }

  int thread_count() override { return plain_.thread_count(); }
  void parallel_for(int64_t count, const std::function<void(int64_t, int64_t)>& work) override {
    plain_.parallel_for(count, work);
  }
  void* stream(Device /*device*/) override { return nullptr; }

 private:
  PlainHost plain_;
  FencedBlock::Side side_;
  std::deque<FencedBlock> blocks_;
};

}  // namespace fusile
