#include "ops/locks.h"

#include <pthread.h>

#include <array>

namespace fxq::ops {
namespace {

// Never destroyed: tensors and models may outlive static objects.
auto& mutexes = *new std::array<std::mutex, size_t(Lock::kCount)>;

void lock_all() {
  for (std::mutex& mutex : mutexes) mutex.lock();
}

void unlock_all() {
  for (std::mutex& mutex : mutexes) mutex.unlock();
}

[[maybe_unused]] const int registered = pthread_atfork(lock_all, unlock_all, unlock_all);

}  // namespace

std::mutex& mutex_of(Lock lock) { return mutexes[size_t(lock)]; }

}  // namespace fxq::ops
