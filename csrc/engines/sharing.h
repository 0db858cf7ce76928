// Shares the items of one call among torch's threads.
#pragma once

#include <ATen/Parallel.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "engines/support.h"

namespace fxq::engines {

// Below `least` work for each, waking a thread costs more than it saves.
inline int64_t threads_for(double work, double least) {
  if (work < 2 * least || at::in_parallel_region()) return 1;
  return int64_t(std::min<double>(work / least, at::get_num_threads()));
}

// Each thread starts on a run of its own, so that from layer to layer it keeps reading what its
// own cache holds. It then helps with the others', so that a slow or shared core holds nobody up.
class Items {
 public:
  Items(int64_t count, int64_t threads) : runs_(std::min(threads, kMostRuns)) {
    for (int64_t i = 0; i < runs_; ++i) {
      run_[i].next.store(count * i / runs_, std::memory_order_relaxed);
      run_[i].end = count * (i + 1) / runs_;
    }
  }

  template <typename Visit>
  void work(int64_t thread, Visit visit) {
    for (int64_t i = 0; i < runs_; ++i) {
      Run& run = run_[(thread + i) % runs_];
      for (int64_t item; (item = run.next.fetch_add(1, std::memory_order_relaxed)) < run.end;) {
        visit(item);
      }
    }
  }

 private:
  static constexpr int64_t kMostRuns = 64;
  struct alignas(64) Run {
    std::atomic<int64_t> next;
    int64_t end;
  };

  int64_t runs_;
  Run run_[kMostRuns];
};

// Each thread works with a copy of `visit`, which may therefore remember things.
template <typename Visit>
void share(int64_t count, int64_t threads, Visit visit) {
  threads = std::min(threads, count);
  if (threads <= 1) {
    for (int64_t item = 0; item < count; ++item) visit(item);
    return;
  }
  Items items(count, threads);
  at::parallel_for(0, threads, 1, [&](int64_t thread, int64_t) { items.work(thread, visit); });
}

// Whether each thread should take rows of its own through a linear layer, and read all its weights.
// Activations then stay with one core, which matters more while the weights come from a shared
// cache.
inline bool splits_by_rows(int64_t rows, int64_t weights, int64_t threads) {
  return rows >= 8 * threads && weights <= 1 << 20;
}

// Rows cut into pieces of nearly one size.
struct Pieces {
  int64_t rows;
  int64_t count;

  int64_t first(int64_t piece) const {
    return rows / count * piece + std::min(piece, rows % count);
  }
  int64_t size(int64_t piece) const { return rows / count + (piece < rows % count); }
};

// Of at most `most` rows each, and as many for each of `threads`.
inline Pieces pieces_of(int64_t rows, int64_t most, int64_t threads = 1) {
  return {rows, std::min(rows, round_up(divide_up(rows, most), threads))};
}

}  // namespace fxq::engines
