// Threads that spin between the ops of a step, and sleep when there are no steps.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace treadle {

constexpr int kApart = 128;  // some CPUs fetch cache lines in pairs

// A count that tasks add to, kept apart so that neighbours do not contend.
struct alignas(kApart) TaskCount : std::atomic<int> {};

// Each thread starts on its own run of tasks, which keeps its reads sequential, and then steals
// from the ends of a few others'. A job ends when its tasks do, so it does not wait for a thread
// that is slow, descheduled or still asleep.
//
// Threads are grouped in NUMA nodes, and never steal from another node. The caller is the first
// thread of the first node.
class ThreadPool {
 public:
  // How many threads each node has.
  explicit ThreadPool(const std::vector<int>& node_threads);
  ~ThreadPool();

  // Holds the pool for one caller, and keeps its threads awake meanwhile.
  class Session {
   public:
    explicit Session(ThreadPool&);
    ~Session();

   private:
    ThreadPool& pool_;
    std::lock_guard<std::mutex> lock_;
  };

  struct Range {
    int begin, size;
  };

  // Since the pool was made. Only jobs that were shared between threads count.
  struct Counts {
    int64_t fork_joins = 0, tasks = 0;
  };

  int threads() const { return int(shares_.size()); }
  int nodes() const { return int(nodes_.size()); }
  Counts counts() const { return counts_; }
  // The system's ids of all the threads but the caller, node by node. Zeros where it has none.
  const std::vector<int>& worker_ids() const { return worker_ids_; }
  // The part of `count` things that falls to a node, in proportion to its threads.
  Range share_of(int node, int count) const;
  // The part that has this index.
  Range share_with(int index, int count) const;

  // Threads spin for this long after a session, so that the next need not wake them.
  void linger(std::chrono::nanoseconds time) { linger_ = time.count(); }

  // Says where a node's next matmul lies. A thread that runs out of tasks prefetches the start of
  // its own run of those panels, so that memory is busy while the threads wait for each other.
  void expect(int node, const char* data, size_t panel_bytes, int panels);

  // Calls body(part, index) for each part and each index below `count`, on a thread of the node
  // whose share has that index, and returns when all are done. It must not throw.
  template <class Body>
  void run_by_node(int parts, int count, const Body& body) {
    if (parts * count > 1 && threads() > 1) {
      const Call call = [](const void* job, int part, int index) {
        (*static_cast<const Body*>(job))(part, index);
      };
      return run_shared(parts, count, call, &body);
    }
    for (int task = 0; task < parts * count; task++) body(task / count, task % count);
  }

  // Calls body(task) for each task below `tasks`.
  template <class Body>
  void run(int tasks, const Body& body) {
    run_by_node(1, tasks, [&](int, int task) { body(task); });
  }

  // The same for tasks that make one pass over this many floats in all. The caller does a few
  // microseconds of those alone, as a fork-join costs as much, and more with more threads.
  template <class Body>
  void run_light(int tasks, int64_t floats, const Body& body) {
    if (floats > 2048 * std::min(threads(), 10)) return run(tasks, body);
    for (int task = 0; task < tasks; task++) body(task);
  }

 private:
  using Call = void (*)(const void* job, int part, int index);

  // No counter is common to all the threads, as they would have to queue for it.
  struct alignas(kApart) Share {
    std::atomic<uint64_t> range{0};  // the next task, and above it the end
    std::atomic<int> unfinished{0};
    Range take(bool from_front);
  };

  struct alignas(kApart) Node {
    int first_thread = 0, threads = 0;
    // A mix of old and new values does no harm, since they are only prefetched.
    std::atomic<uintptr_t> next_data{0}, next_panel_bytes{0}, next_panels{0};
  };

  void run_shared(int parts, int count, Call call, const void* job);
  bool drain(int node, int member, bool from_front);
  void work(int node, int member);
  void prefetch(const Node&, int member, uint32_t seen) const;
  bool stays_awake() const;
  void serve(int node, int member);
  void stop();

  std::vector<Node> nodes_;
  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  std::vector<int> worker_ids_;

  alignas(kApart) std::mutex caller_, sleep_;
  std::condition_variable wake_;
  std::atomic<int> started_{0};
  std::atomic<int64_t> linger_{0};
  Counts counts_;

  alignas(kApart) std::atomic<uint32_t> jobs_{0};
  std::atomic<int64_t> awake_until_{0};
  std::atomic<bool> stopping_{false};
  std::atomic<int> sleepers_{0};
  Call call_ = nullptr;
  const void* job_ = nullptr;
  int count_ = 0;
};

}  // namespace treadle
