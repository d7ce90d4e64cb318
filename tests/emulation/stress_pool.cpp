// For ThreadSanitizer: jobs of every size, from two callers, with the pool asleep and awake. Tasks
// share plain memory, so any ordering that the pool fails to give is reported as a race.
#include <chrono>
#include <cstdio>

#include "thread_pool.h"

namespace {

// Each job reads what other threads wrote in the job before it.
bool run_steps(treadle::ThreadPool& pool) {
  bool right = true;
  for (int step = 0; step < 150; step++) {
    if (step % 10 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(2));
    const treadle::ThreadPool::Session session(pool);
    const int tasks = step % 37;
    std::vector<int> before(tasks), after(tasks), runs(tasks);
    for (int job = 0; job < 8; job++) {
      pool.run(tasks, [&](int task) {
        if ((task + job) % 5 == 0) std::this_thread::yield();  // so that others steal
        after[task] = before[tasks - 1 - task] + 1;
        runs[task]++;
      });
      before.swap(after);
    }
    for (int task = 0; task < tasks; task++) right &= before[task] == 8 && runs[task] == 8;
  }
  return right;
}

}  // namespace

int main() {
  int failures = 0;
  for (const int threads : {1, 2, 3, 8}) {
    const treadle::ThreadPool never_used(threads);
    treadle::ThreadPool pool(threads);
    bool other_right = false;
    std::thread other([&] { other_right = run_steps(pool); });
    failures += !run_steps(pool);
    other.join();
    failures += !other_right;
  }
  std::printf("the thread pool had %d failures\n", failures);
  return failures != 0;
}
