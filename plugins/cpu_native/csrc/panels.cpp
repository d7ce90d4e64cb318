#include "panels.h"

namespace treadle {

Panels::Panels(const ThreadPool& pool, std::span<Arena> arenas, int count, size_t panel_bytes)
    : count_(count), panel_bytes_(panel_bytes) {
  const int half = count / halves();
  Shares shares{{}, std::vector<char*>(pool.nodes() > 1 ? count : 0)};
  for (int node = 0; node < pool.nodes(); node++) {
    const auto [begin, size] = pool.share_of(node, half);
    shares.nodes.push_back(arenas[node].allocate(halves() * size * panel_bytes));
    for (int i = 0; pool.nodes() > 1 && i < halves() * size; i++) {
      shares.panels[i / size * half + begin + i % size] =
          shares.nodes[node].get() + i * panel_bytes;
    }
  }
  if (pool.nodes() == 1) start_ = shares.nodes[0].get();
  shares_ = std::make_shared<const Shares>(std::move(shares));
}

void Panels::expect(ThreadPool& pool, bool paired, int pieces) const {
  // A weight may be multiplied by another runtime than the one that packed it.
  for (int node = 0; node < std::min<int>(pool.nodes(), shares_->nodes.size()); node++) {
    const int panels = (paired ? 1 : halves()) * pool.share_of(node, count_ / halves()).size;
    pool.expect(node, shares_->nodes[node].get(), panel_bytes_ / pieces, panels * pieces);
  }
}

}  // namespace treadle
