#pragma once

#include <cstdint>
#include <memory>

namespace fusile {

/// Asks the system for huge pages under a large block that is about to be written, so that it faults less often.
void prefer_huge_pages(void* memory, int64_t bytes);

/// Frees all blocks that are not on loan.
void empty_pool();

/// Uninitialised CPU memory, aligned to 64 bytes, on loan from a pool that the whole process shares.
///
/// Fresh pages are written several times slower than used ones, so a block that is dropped is kept for the next
/// request of about its size. The pool holds little more than has been on loan at once, and frees a block that stays
/// idle for some seconds.
class PooledBlock {
 public:
  PooledBlock() = default;
  /// `data` is null if memory has run out. The caller then asks its host, which has its own way to fail.
  explicit PooledBlock(int64_t count, int element_bytes = 1);

  void* data() const { return memory_.get(); }

 private:
  struct GiveBack {
    int64_t bytes;
    void operator()(void* memory) const;
  };
  std::unique_ptr<void, GiveBack> memory_;
};

}  // namespace fusile
