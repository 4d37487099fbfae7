#pragma once

#include <mutex>
#include <shared_mutex>

// A child of `fork` has one thread, so a lock that any other thread held would stay locked there for ever.
namespace fusile {

/// Makes `fork` wait while it is held. For long work, and for work in libraries that have locks of their own. The
/// holder must never wait for the thread that forks, and so must not take Python's GIL.
std::shared_lock<std::shared_mutex> delay_fork();

/// A mutex for short work, which `fork` takes and releases. It is never destroyed, nor held while another is taken.
class ForkSafeMutex : public std::mutex {
 public:
  ForkSafeMutex();
};

}  // namespace fusile
