#include "model/gpu/allocator.h"

#include <algorithm>
#include <mutex>
#include <utility>
#include <vector>

#include "runtime/gpu/streams.h"

namespace fusile::model {
namespace {

/// Only a wait for the whole device shows that other streams are done with a block, so such blocks are freed together.
constexpr size_t kMostDoubtfulBlocks = 64;
constexpr int64_t kMostDoubtfulBytes = 256 << 20;

}  // namespace

/// It lasts as long as any block does.
struct Allocator::Heap {
  Heap(const std::shared_ptr<const gpu::Context>& context, int device_index) : pool(context, device_index) {}

  void release_all() {
    std::unique_lock lock(mutex);
    std::vector<std::unique_ptr<Block>> blocks = std::exchange(dropped, {});
    lock.unlock();
    try {
      gpu::wait_for_device();
    } catch (const Error&) {
      // Another thread may be capturing a graph, so a later call tries again.
      lock.lock();
      std::ranges::move(blocks, std::back_inserter(dropped));
      throw;
    }
    for (const auto& block : blocks) gpu::MemoryPool::release(block->data, nullptr);
    gpu::wait_for_stream(nullptr);
  }

  gpu::MemoryPool pool;
  std::mutex mutex;
  std::vector<std::unique_ptr<Block>> dropped;
};

Allocator::Allocator(const std::shared_ptr<const gpu::Context>& context, int device_index) {
  const auto release = [](void* own) { std::unique_ptr<Heap>(static_cast<Heap*>(own))->release_all(); };
  heap_ = std::static_pointer_cast<Heap>(gpu::owned(context, new Heap(context, device_index), release));
}

std::shared_ptr<Allocator::Block> Allocator::allocate(int64_t bytes, const CallStream& stream) {
  return {new Block{heap_->pool.allocate(bytes, stream.handle), bytes}, [heap = heap_](Block* block) {
            const std::lock_guard lock(heap->mutex);
            heap->dropped.emplace_back(block);
          }};
}

std::shared_ptr<Allocator::Block> Allocator::allocate_result(int64_t bytes, const CallStream& stream) {
  std::shared_ptr<Block> block = allocate(bytes, stream);
  block->stream = stream.id;
  return block;
}

void Allocator::collect(const CallStream& stream) {
  std::unique_lock lock(heap_->mutex);
  int64_t doubtful_bytes = 0;
  for (std::unique_ptr<Block>& block : heap_->dropped) {
    if (block->has_left_stream || block->stream.value_or(stream.id) != stream.id) {
      doubtful_bytes += block->bytes;
    } else {
      gpu::MemoryPool::release(std::exchange(block->data, nullptr), stream.handle);
    }
  }
  std::erase_if(heap_->dropped, [](const auto& block) { return block->data == nullptr; });
  if (heap_->dropped.size() <= kMostDoubtfulBlocks && doubtful_bytes <= kMostDoubtfulBytes) return;
  lock.unlock();
  heap_->release_all();
}

void Allocator::release_all() {
  heap_->release_all();
  heap_->pool.trim();
}

}  // namespace fusile::model
