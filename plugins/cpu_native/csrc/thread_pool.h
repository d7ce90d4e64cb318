// Threads that spin between the ops of a step and sleep between steps.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace treadle {

// Each thread starts on its own run of tasks, which keeps its reads sequential, and then steals
// from the ends of the others'. A job ends when its tasks do, so it never waits for a thread that
// is slow, descheduled or still asleep.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  // Holds the pool for one caller, and keeps its threads awake meanwhile.
  class Session {
   public:
    explicit Session(ThreadPool& pool) : pool_(pool), lock_(pool.caller_) { pool_.busy_ = true; }
    ~Session() { pool_.busy_ = false; }

   private:
    ThreadPool& pool_;
    std::lock_guard<std::mutex> lock_;
  };

  int threads() const { return int(shares_.size()); }

  // Calls body(task) for each task below `tasks`, and returns when all are done. It must not throw.
  template <class Body>
  void run(int tasks, const Body& body) {
    if (tasks <= 1 || threads() == 1) {
      for (int task = 0; task < tasks; task++) body(task);
      return;
    }
    run_shared(
        tasks, [](const void* job, int task) { (*static_cast<const Body*>(job))(task); }, &body);
  }

 private:
  using Call = void (*)(const void* job, int task);
  static constexpr int kApart = 128;  // some CPUs fetch cache lines in pairs

  struct alignas(kApart) Share {
    std::atomic<uint64_t> range{0};  // the next task, and above it the end
    int take(bool from_front);
  };

  void run_shared(int tasks, Call call, const void* job);
  void work(int thread);
  void serve(int thread);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  std::mutex caller_, sleep_;
  std::condition_variable wake_;

  alignas(kApart) std::atomic<uint32_t> jobs_{0};
  std::atomic<bool> busy_{false}, stopping_{false};
  std::atomic<int> sleepers_{0};
  Call call_ = nullptr;
  const void* job_ = nullptr;

  alignas(kApart) std::atomic<int> unfinished_{0};
};

}  // namespace treadle
