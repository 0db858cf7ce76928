// Every process-wide lock. A fork waits for all of them, so the child finds none held.
#pragma once

#include <mutex>

namespace fxq::ops {

// A thread that holds one may take only later ones.
enum class Lock {
  // Ops run without the GIL, so two threads can calibrate one model. Reading the data is parallel;
  // only the short update of the state takes this.
  kObservers,
  kWeights,
  kRecycler,
  kCount,
};

std::mutex& mutex_of(Lock lock);

}  // namespace fxq::ops
