#include "thread_pool.h"

#include <stdexcept>

namespace treadle {
namespace {

// After a short spin, yields: the thread that is being waited for may need this very core.
template <class Condition>
void spin_while(Condition waiting) {
  for (unsigned spins = 1; waiting(); spins++) {
    if (spins % 256 == 0) std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
}

}  // namespace

ThreadPool::ThreadPool(int threads) {
  if (threads < 1) throw std::invalid_argument("a thread pool needs at least one thread");
  shares_ = std::vector<Share>(threads);
  try {
    for (int thread = 1; thread < threads; thread++) {
      workers_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  {
    const std::lock_guard lock(sleep_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

int ThreadPool::Share::take(bool from_front) {
  uint64_t seen = range.load(std::memory_order_relaxed);
  while (uint32_t(seen) < seen >> 32) {
    const uint64_t left = from_front ? seen + 1 : seen - (uint64_t{1} << 32);
    if (range.compare_exchange_weak(seen, left, std::memory_order_acquire)) {
      return from_front ? int(uint32_t(seen)) : int(left >> 32);
    }
  }
  return -1;
}

void ThreadPool::run_shared(int tasks, Call call, const void* job) {
  call_ = call;
  job_ = job;
  unfinished_.store(tasks, std::memory_order_relaxed);
  const uint64_t count = threads();
  for (uint64_t thread = 0; thread < count; thread++) {
    const uint64_t begin = tasks * thread / count, end = tasks * (thread + 1) / count;
    shares_[thread].range.store(end << 32 | begin, std::memory_order_release);
  }
  jobs_++;
  if (sleepers_ > 0) {
    // Taking the lock waits out a thread that has decided to sleep but is not yet asleep.
    sleep_.lock();
    sleep_.unlock();
    wake_.notify_all();
  }
  work(0);
  spin_while([&] { return unfinished_.load(std::memory_order_acquire) > 0; });
}

// The job is read only after a task is taken, and cannot change until that task is counted.
void ThreadPool::work(int thread) {
  int done = 0;
  for (int distance = 0; distance < threads(); distance++) {
    Share& share = shares_[(thread + distance) % threads()];
    for (int task; (task = share.take(distance == 0)) >= 0; done++) call_(job_, task);
  }
  if (done > 0) unfinished_.fetch_sub(done, std::memory_order_release);
}

void ThreadPool::serve(int thread) {
  for (uint32_t seen = 0; !stopping_;) {
    spin_while([&] { return jobs_ == seen && busy_; });
    if (jobs_ == seen) {
      std::unique_lock lock(sleep_);
      sleepers_++;
      wake_.wait(lock, [&] { return jobs_ != seen || stopping_; });
      sleepers_--;
    }
    seen = jobs_;
    work(thread);
  }
}

}  // namespace treadle
