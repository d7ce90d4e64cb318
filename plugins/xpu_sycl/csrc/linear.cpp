// The ops that read weights.
#include "linear.h"

#include "slab.h"

namespace treadle {

// Beyond this, a pass over the codes for each tile of tokens costs more than unpacking them once.
constexpr int kMostPackedTokens = 48;

Error treadle_linear(Queue* queue, const Slab* slab, const View* input, const float* bias,
                     const View* residual, const View* out) {
  return guarded([&] {
    const Matrix x(input);
    if (!x.rows) return;
    const int first = slab->first_row;
    const Output output{Matrix(out, first), Matrix(residual, first), bias ? bias + first : nullptr};
    (x.rows <= kMostPackedTokens ? multiply_packed : multiply_unpacked)(*queue, *slab, x, output);
  });
}

Error treadle_embed(Queue* queue, const Slab* weight, const Batch* batch, int32_t by_position,
                    int32_t offset, const View* result) {
  return guarded([&] {
    const Slab slab = *weight;
    const Matrix out(result);
    const int32_t* indexes = by_position ? batch->positions : batch->tokens;
    for_each_cell(*queue, out.rows, ceil_div(slab.columns, kGroup), [=](int token, int group) {
      const int row = indexes[token] + offset - slab.first_row;
      if (row < 0 || row >= slab.rows) return;  // another slab has it
      float values[kGroup];
      read_group(slab, row, group, values);
#pragma unroll
      for (int j = 0; j < kGroup; ++j) {
        if (group * kGroup + j < slab.columns) out(token, group * kGroup + j) = values[j];
      }
    });
  });
}

}  // namespace treadle
