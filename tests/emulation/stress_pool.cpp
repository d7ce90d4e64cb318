// For ThreadSanitizer: jobs of every size, from two callers, with the pool asleep and awake. Tasks
// share plain memory, so any ordering that the pool fails to give is reported as a race.
#include <chrono>
#include <cstdio>
#include <map>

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
      pool.expect(0, reinterpret_cast<char*>(before.data()), sizeof(int), tasks);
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

// No thread ever runs the tasks of two nodes, and every task is run once.
bool keeps_to_nodes(treadle::ThreadPool& pool) {
  const treadle::ThreadPool::Session session(pool);
  std::map<std::thread::id, int> node_of;
  bool right = true;
  for (int count = 2; count < 40; count++) {
    const int parts = 1 + count % 3;
    std::vector<std::vector<std::thread::id>> ran_on(parts * count);
    pool.run_by_node(parts, count, [&](int part, int index) {
      std::this_thread::yield();
      ran_on[part * count + index].push_back(std::this_thread::get_id());
    });
    for (int task = 0; task < parts * count; task++) {
      int node = pool.nodes() - 1;
      while (task % count < pool.share_of(node, count).begin) node--;
      right &=
          ran_on[task].size() == 1 && node_of.emplace(ran_on[task][0], node).first->second == node;
    }
  }
  return right;
}

}  // namespace

int main() {
  int failures = 0;
  const std::vector<int> layouts[] = {{1}, {2}, {3}, {8}, {1, 1}, {3, 1, 5}};
  for (const std::vector<int>& threads : layouts) {
    const treadle::ThreadPool never_used(threads);
    treadle::ThreadPool pool(threads);
    if (pool.threads() % 2) pool.linger(std::chrono::milliseconds(1));
    failures += !keeps_to_nodes(pool);
    bool other_right = false;
    std::thread other([&] { other_right = run_steps(pool); });
    failures += !run_steps(pool);
    other.join();
    failures += !other_right;
  }
  std::printf("the thread pool had %d failures\n", failures);
  return failures != 0;
}
