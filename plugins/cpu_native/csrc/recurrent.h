// The ops that keep a state for each sequence, over all threads.
#pragma once

#include "runtime.h"

namespace treadle {

// As treadle.backend.Batch defines them. An op has the columns of `rows` from its own `state` on.
struct States {
  Matrix rows;
  Indexes starts;   // [sequences + 1]
  Indexes sources;  // [sequences]: a row, or -1 for zeros
  Indexes targets;  // [tokens]: a row, or -1 for none
};

constexpr int kMostTaps = 64;

struct Convolution {
  Floats taps;  // [size][columns], where the last row is for the present token
  int size;
  Floats bias;
  Function function;
  int64_t state;  // the last size - 1 rows of the input
};

void causal_conv(Runtime&, const Convolution&, const States&, const Matrix& x, const Matrix& out);

struct DeltaRule {
  int key_heads, key_size, value_size;
  Floats rates, bias;  // for each value head
  int64_t state;       // each head's matrix, in strips
};

// `mixed` has the queries, keys and values side by side.
void delta_rule(Runtime&, const DeltaRule&, const States&, const Matrix& mixed, const Matrix& a,
                const Matrix& b, const Matrix& out);

}  // namespace treadle
