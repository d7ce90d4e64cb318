#include "work.h"

#include <set>

namespace treadle {

Work matmul_work(const PackedWeight& weight, int tokens) {
  return {tokens ? double(weight.memory().bytes()) : 0,
          double(tokens) * weight.rows * weight.columns};
}

Work experts_work(std::span<const PackedWeight> each, const Matrix& routes) {
  const int top_k = routes.columns / 2;
  std::set<float> used;
  for (int token = 0; token < routes.rows; token++) {
    used.insert(routes.row(token), routes.row(token) + top_k);
  }
  Work work;
  for (const PackedWeight& weight : each) {
    const Work one = matmul_work(weight, routes.rows * top_k);
    work.bytes += one.bytes * used.size();
    work.products += one.products;
  }
  return work;
}

Work attention_work(const KvCache& cache, const Sequences& sequences, int window,
                    int query_columns) {
  const auto seen_from = [&](int position) {
    return window ? std::min(window, position + 1) : position + 1;
  };
  Work work;
  for (const int position : sequences.positions) {
    work.products += 2. * seen_from(position) * query_columns;
  }
  for (size_t i = 0; i + 1 < sequences.starts.size(); i++) {
    const int first = sequences.starts[i], count = sequences.starts[i + 1] - first;
    const double keys = count ? seen_from(sequences.positions[first]) + count - 1 : 0;
    work.bytes += keys * cache.block_stride() / kBlockTokens;
  }
  return work;
}

Work delta_rule_work(const States& states, double floats) {
  const auto kept = [](int32_t row) { return row >= 0; };
  const auto rows =
      std::ranges::count_if(states.sources, kept) + std::ranges::count_if(states.targets, kept);
  // A token reads the state by its key, adds to it, and reads it by its query.
  return {rows * floats * sizeof(float), 3 * floats * states.targets.size()};
}

}  // namespace treadle
