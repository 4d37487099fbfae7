#include "support/fork.h"

#include <pthread.h>

#include <vector>

namespace fusile {
namespace {

struct Locks {
  std::shared_mutex long_work;
  std::mutex registration;
  std::vector<std::mutex*> registered;
};

Locks& locks();

void take_all() {
  locks().long_work.lock();
  locks().registration.lock();
  for (std::mutex* mutex : locks().registered) mutex->lock();
}

void release_short_ones() {
  for (std::mutex* mutex : locks().registered) mutex->unlock();
  locks().registration.unlock();
}

void release_in_parent() {
  release_short_ones();
  locks().long_work.unlock();
}

void release_in_child() {
  release_short_ones();
  // It knows its writer by a thread id, which the child does not have.
  std::construct_at(&locks().long_work);
}

Locks& locks() {
  static Locks* const instance = [] {
    pthread_atfork(take_all, release_in_parent, release_in_child);
    return new Locks;
  }();
  return *instance;
}

}  // namespace

std::shared_lock<std::shared_mutex> delay_fork() { return std::shared_lock(locks().long_work); }

ForkSafeMutex::ForkSafeMutex() {
  const std::lock_guard lock(locks().registration);
  locks().registered.push_back(this);
}

}  // namespace fusile
