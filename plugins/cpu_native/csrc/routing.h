// Chooses each token's experts, as treadle.backend.Route defines it.
#pragma once

#include "runtime.h"

namespace treadle {

struct Router {
  int top_k;
  bool by_sigmoid, normalize;
  float epsilon;
  Floats bias, scales;  // for each expert, if any
};

// A row of `out` is the experts' numbers in ascending order, then their weights.
void route(Runtime&, const Router&, const Matrix& logits, const Matrix& out);

}  // namespace treadle
