// Draws a token from a row of logits, without sorting the vocabulary.
#pragma once

#include <span>

#include "kernel_table.h"

namespace treadle {

// As treadle.backend.Draws defines it.
struct Draw {
  float temperature;
  int top_k;
  float top_p, min_p;
  double uniform;
};

// Returns -1 if the logits are not usable.
int draw_token(const KernelTable&, std::span<const float> logits, const Draw&);

}  // namespace treadle
