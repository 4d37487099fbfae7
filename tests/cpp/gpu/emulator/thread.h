#pragma once

#include <coroutine>

/// What the blocks of an emulated cluster can see of each other.
struct EmulatedPeer {
  unsigned char* dynamic_shared = nullptr;
  bool has_exited = false;
};

/// One thread of an emulated block, as the kernel and the scheduler both see it. A kernel that waits for other threads
/// is a coroutine, so a block runs on one host thread in an order that is the same every time.
struct EmulatedThread {
  enum class State { Finished, AtBarrier, AtClusterBarrier, AtShuffle };

  unsigned block = 0;
  unsigned number = 0;
  const EmulatedPeer* cluster = nullptr;
  unsigned rank = 0;  ///< of its block in the cluster
  State state = State::Finished;
  std::coroutine_handle<> rest = {};
  unsigned shuffle_mask = 0;
  unsigned long long sent = 0;
  unsigned long long received = 0;
  const char* failed_assertion = nullptr;
};

/// Runs a thread until it finishes or first waits.
using EmulatedEntry = void(EmulatedThread* thread, void** arguments);
