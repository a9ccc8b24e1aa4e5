#include "workers.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <thread>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace normjax {
namespace {

#if defined(__x86_64__)
constexpr uint64_t kFlushBits = 0x8040;
uint64_t FloatMode() { return _mm_getcsr(); }
void SetFloatMode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
void Pause() { _mm_pause(); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushBits = 1 << 24;
uint64_t FloatMode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void SetFloatMode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
void Pause() { asm volatile("yield"); }
#else
constexpr uint64_t kFlushBits = 0;
uint64_t FloatMode() { return 0; }
void SetFloatMode(uint64_t) {}
void Pause() {}
#endif

// Each thread starts on a share of its own, so it streams through adjacent memory and meets the
// same data in consecutive passes. Then it helps with the others' shares.
class Job {
 public:
  Job(Index tasks, Index shares, void (*task)(const void*, Index), const void* context)
      : tasks_(tasks), shares_(shares), task_(task), context_(context), taken_(new Count[shares]) {}

  void Work(Index first_share) {
    Index finished = 0;
    for (Index step = 0; step < shares_; ++step) {
      const Index share = (first_share + step) % shares_;
      const Index begin = tasks_ * share / shares_, end = tasks_ * (share + 1) / shares_;
      for (Index i; (i = begin + taken_[share].value.fetch_add(1)) < end; ++finished) {
        task_(context_, i);
      }
    }
    finished_.value.fetch_add(finished);
  }

  // Only tasks that are running remain, never a queued one, so this cannot deadlock.
  void Wait() const {
    for (Index spins = 0; finished_.value.load() < tasks_; ++spins) {
      spins < 1000 ? Pause() : std::this_thread::yield();
    }
  }

 private:
  struct alignas(64) Count {
    std::atomic<Index> value{0};
  };
  const Index tasks_, shares_;
  void (*const task_)(const void*, Index);
  const void* const context_;
  const std::unique_ptr<Count[]> taken_;
  Count finished_;
};

void Run(const Workers& workers, Index tasks, void (*task)(const void*, Index),
         const void* context) {
  const Index shares = std::min(tasks, workers.threads);
  // Shared, because a pool thread may start after the others have finished everything.
  std::shared_ptr<Job> job;
  try {
    job = std::make_shared<Job>(tasks, shares, task, context);
    for (Index share = 1; share < shares; ++share) {
      static_cast<xla::ffi::ThreadPool*>(workers.pool)->Schedule([job, share] {
        FlushSubnormals flush;
        job->Work(share);
      });
    }
  } catch (...) {
    // Threads that are already queued hold `context`, so this one must stay and do what is left.
    if (!job) {
      for (Index i = 0; i < tasks; ++i) task(context, i);
      return;
    }
  }
  job->Work(0);
  job->Wait();
}

}  // namespace

Workers WorkersOn(xla::ffi::ThreadPool& pool) {
  return {std::max<Index>(pool.num_threads(), 1), &pool, Run};
}

FlushSubnormals::FlushSubnormals() : saved_(FloatMode()) { SetFloatMode(saved_ | kFlushBits); }
FlushSubnormals::~FlushSubnormals() { SetFloatMode(saved_); }

}  // namespace normjax
