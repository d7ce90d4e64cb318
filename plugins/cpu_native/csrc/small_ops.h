// The ops between the matmuls, over all threads.
#pragma once

#include "runtime.h"

namespace treadle {

void rms_norm(Runtime&, const Matrix& x, std::span<const float> weight, float epsilon,
              const Matrix& out);

// For each position, its cosines and then its sines. All layers share them.
void rotary_table(Runtime&, Indexes positions, std::span<const float> frequencies,
                  const Matrix& out);
void rotary(Runtime&, const Matrix& x, const Matrix& table, const Matrix& out);

void gated_silu(Runtime&, const Matrix& x, const Matrix& out);
void add(Runtime&, const Matrix& a, const Matrix& b, const Matrix& out);
void select_rows(Runtime&, const Matrix& x, Indexes rows, const Matrix& out);

}  // namespace treadle
