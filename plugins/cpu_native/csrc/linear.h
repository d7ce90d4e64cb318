// Matmul over all threads, with the ops that follow it done while its result is still in cache.
#pragma once

#include <optional>

#include "adapters.h"

namespace treadle {

// In this order.
struct AfterMatmul {
  std::span<const float> bias;
  std::optional<Function> gate;  // needs each half of the weight to be whole panels
  Matrix residual;
  std::optional<Function> activation = {};
  const LowRankProducts* adapters = nullptr;  // except these, which are added before the gate
};

void linear(Runtime&, const Matrix& x, const PackedWeight&, const AfterMatmul&, const Matrix& out);

// Tells the threads what they will read first in that matmul.
void expect_linear(Runtime&, const PackedWeight&, bool gated, int tokens);

}  // namespace treadle
