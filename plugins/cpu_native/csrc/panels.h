// The memory of a weight's panels, and which NUMA node holds and multiplies each of them.
#pragma once

#include "runtime.h"

namespace treadle {

// A node has the same share of each half of the panels, if their number is even. So where the
// halves are a gate and what it gates, it has both panels of a pair.
class Panels {
 public:
  Panels() = default;
  Panels(Runtime& runtime, int count, size_t panel_bytes)
      : Panels(runtime.pool, runtime.arenas, count, panel_bytes) {}
  Panels(const ThreadPool&, std::span<Arena> arenas, int count, size_t panel_bytes);

  size_t bytes() const { return count_ * panel_bytes_; }

  // Whether each of many threads reads so little that no prefetch gains a lead within its run.
  bool has_short_runs(const ThreadPool& pool) const {
    return pool.threads() > 2 && bytes() < pool.threads() * (size_t{256} << 10);
  }

  char* operator[](int panel) const {
    return start_ ? start_ + panel * panel_bytes_ : shares_->panels[panel];
  }

  // Calls body(slice, panel) for each slice and panel, on the node that holds the panel. If
  // `paired`, that is only for the first half of the panels.
  template <class Body>
  void for_each(ThreadPool& pool, int slices, bool paired, const Body& body) const {
    const int half = count_ / halves(), parts = paired ? 1 : halves();
    pool.run_by_node(slices * parts, half,
                     [&](int part, int index) { body(part / parts, part % parts * half + index); });
  }

  // Calls body(piece, panel) likewise, but in the order in which a panel's pieces lie in memory.
  template <class Body>
  void for_each_piece(ThreadPool& pool, int pieces, const Body& body) const {
    const int half = count_ / halves();
    pool.run_by_node(pieces * halves(), half, [&](int part, int index) {
      const auto [begin, size] = pool.share_with(index, half);
      const int place = part * size + index - begin, own = place / pieces;
      body(place % pieces, own / size * half + begin + own % size);
    });
  }

  // Tells the pool that they are about to be walked so.
  void expect(ThreadPool&, bool paired, int pieces) const;

 private:
  struct Shares {
    std::vector<Bytes> nodes;
    std::vector<char*> panels;  // if there are several nodes
  };

  int halves() const { return count_ % 2 ? 1 : 2; }

  int count_ = 0;
  size_t panel_bytes_ = 0;
  char* start_ = nullptr;  // if there is one node
  std::shared_ptr<const Shares> shares_;
};

}  // namespace treadle
