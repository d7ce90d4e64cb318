// What the large ops cannot do without, for a profile.
#pragma once

#include "packed_weight.h"
#include "paged_attention.h"
#include "recurrent.h"

namespace treadle {

// Bytes are those of weights, cache and state, each counted once. Activations stay in the caches.
struct Work {
  double bytes = 0, products = 0;
};

Work matmul_work(const PackedWeight&, int tokens);
// `each` has the matrices of one expert.
Work experts_work(std::span<const PackedWeight> each, const Matrix& routes);
Work attention_work(const KvCache&, const Sequences&, int window, int query_columns);
// `floats` is the size of one sequence's state.
Work delta_rule_work(const States&, double floats);

}  // namespace treadle
