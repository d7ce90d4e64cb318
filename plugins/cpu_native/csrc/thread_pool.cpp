#include "thread_pool.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <stdexcept>

namespace treadle {
namespace {

constexpr int64_t kNever = 0, kAlways = INT64_MAX;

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

int64_t now() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Where the part with this index starts. It rounds up, so that the first part is never empty.
uint64_t cut(uint64_t count, int index, int parts) { return (count * index + parts - 1) / parts; }

int own_id() {
#ifdef __linux__
  return syscall(SYS_gettid);
#else
  return 0;
#endif
}

}  // namespace

ThreadPool::ThreadPool(const std::vector<int>& node_threads) : nodes_(node_threads.size()) {
  if (node_threads.empty() || std::ranges::min(node_threads) < 1) {
    throw std::invalid_argument("a thread pool needs at least one thread on each node");
  }
  int threads = 0;
  for (int node = 0; node < nodes(); node++) {
    nodes_[node].first_thread = threads;
    threads += nodes_[node].threads = node_threads[node];
  }
  shares_ = std::vector<Share>(threads);
  worker_ids_.resize(threads - 1);
  try {
    for (int node = 0; node < nodes(); node++) {
      for (int member = node == 0; member < node_threads[node]; member++) {
        workers_.emplace_back([this, node, member] { serve(node, member); });
      }
    }
  } catch (...) {
    stop();
    throw;
  }
  spin_while([&] { return started_ < threads - 1; });
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  {
    const std::lock_guard lock(sleep_);
    stopping_ = true;
    awake_until_ = kNever;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

ThreadPool::Session::Session(ThreadPool& pool) : pool_(pool), lock_(pool.caller_) {
  pool_.awake_until_ = kAlways;
}

ThreadPool::Session::~Session() {
  const int64_t linger = pool_.linger_;
  pool_.awake_until_ = linger > 0 ? now() + linger : kNever;
}

ThreadPool::Range ThreadPool::share_of(int node, int count) const {
  if (nodes() == 1) return {0, count};
  const Node& own = nodes_[node];
  const int begin = cut(count, own.first_thread, threads());
  return {begin, int(cut(count, own.first_thread + own.threads, threads())) - begin};
}

ThreadPool::Range ThreadPool::share_with(int index, int count) const {
  for (int node = 0;; node++) {
    if (const Range share = share_of(node, count); index < share.begin + share.size) return share;
  }
}

void ThreadPool::expect(int node, const char* data, size_t panel_bytes, int panels) {
  nodes_[node].next_data.store(uintptr_t(data), std::memory_order_relaxed);
  nodes_[node].next_panel_bytes.store(panel_bytes, std::memory_order_relaxed);
  nodes_[node].next_panels.store(panels, std::memory_order_relaxed);
}

// Taking tasks stalls a core's loads, so the owner takes a few at once while many are left.
ThreadPool::Range ThreadPool::Share::take(bool from_front) {
  uint64_t seen = range.load(std::memory_order_relaxed);
  while (uint32_t(seen) < seen >> 32) {
    const int count = from_front ? std::clamp(int((seen >> 32) - uint32_t(seen)) / 8, 1, 8) : 1;
    const uint64_t left = from_front ? seen + count : seen - (uint64_t{1} << 32);
    if (range.compare_exchange_weak(seen, left, std::memory_order_acquire)) {
      return {from_front ? int(uint32_t(seen)) : int(left >> 32), count};
    }
  }
  return {0, 0};
}

void ThreadPool::run_shared(int parts, int count, Call call, const void* job) {
  call_ = call;
  job_ = job;
  count_ = count;
  counts_.fork_joins++;
  counts_.tasks += parts * count;
  for (int node = 0; node < nodes(); node++) {
    const int tasks = parts * share_of(node, count).size, members = nodes_[node].threads;
    Share* share = &shares_[nodes_[node].first_thread];
    uint64_t begin = 0;
    for (int member = 0; member < members; member++, share++) {
      const uint64_t end = cut(tasks, member + 1, members);
      if (end == begin) continue;  // the last job left it empty
      share->unfinished.store(end - begin, std::memory_order_relaxed);
      share->range.store(end << 32 | begin, std::memory_order_release);
      begin = end;
    }
  }
  jobs_++;
  if (sleepers_ > 0) {
    // Taking the lock waits out a thread that has decided to sleep but is not yet asleep.
    sleep_.lock();
    sleep_.unlock();
    wake_.notify_all();
  }
  work(0, 0);
  for (const Share& share : shares_) {
    spin_while([&] { return share.unfinished.load(std::memory_order_acquire) > 0; });
  }
}

// The job is read only after a task is taken, and cannot change until that task is counted.
bool ThreadPool::drain(int node, int member, bool from_front) {
  Share& share = shares_[nodes_[node].first_thread + member];
  int done = 0;
  for (Range taken; (taken = share.take(from_front)).size > 0; done += taken.size) {
    const Range own = share_of(node, count_);
    for (int task = taken.begin; task < taken.begin + taken.size; task++) {
      call_(job_, task / own.size, own.begin + task % own.size);
    }
  }
  if (done > 0) share.unfinished.fetch_sub(done, std::memory_order_release);
  return done > 0;
}

// If every thread looked at every share, a job would cost the square of their number. So only a
// node's first thread does, and the others look 1, 2, 4, 8 and so on places ahead.
void ThreadPool::work(int node, int member) {
  const int members = nodes_[node].threads;
  if (!drain(node, member, true) && member > 0) return;
  for (int distance = 1; distance < members; distance += member == 0 ? 1 : distance) {
    drain(node, (member + distance) % members, false);
  }
}

void ThreadPool::prefetch(const Node& node, int member, uint32_t seen) const {
  constexpr uintptr_t kMost = 128 << 10, kLine = 64;  // well within a second-level cache
  const uintptr_t panels = node.next_panels, bytes = node.next_panel_bytes;
  const uintptr_t first = cut(panels, member, node.threads);
  const uintptr_t size = std::min(kMost, (cut(panels, member + 1, node.threads) - first) * bytes);
  const uintptr_t start = node.next_data + first * bytes;
  for (uintptr_t at = 0; at < size && jobs_.load(std::memory_order_relaxed) == seen; at += kLine) {
    __builtin_prefetch(reinterpret_cast<const char*>(start + at), 0, 2);
  }
}

bool ThreadPool::stays_awake() const {
  const int64_t until = awake_until_;
  return until == kAlways || (until != kNever && now() < until);
}

void ThreadPool::serve(int node, int member) {
  worker_ids_[nodes_[node].first_thread + member - 1] = own_id();
  started_++;
  for (uint32_t seen = 0; !stopping_;) {
    spin_while([&] { return jobs_ == seen && stays_awake(); });
    if (jobs_ == seen) {
      std::unique_lock lock(sleep_);
      sleepers_++;
      wake_.wait(lock, [&] { return jobs_ != seen || stopping_; });
      sleepers_--;
    }
    seen = jobs_;
    work(node, member);
    prefetch(nodes_[node], member, seen);
  }
}

}  // namespace treadle
