// A few activations in a row are huge, and would leave the rest of their group only a few levels of
// int8. Beside 8-bit weights that is most of the error, so these few are multiplied in float.
#pragma once

#include "kernels/integer_blocks.h"

namespace treadle {
namespace {

template <class S>
void take_outliers(float* x, int count, Outliers& taken) {
  typename S::Floats squares{};
  for_each_vector<S>(count, [&](auto read, auto) { squares = S::fma(read(x), read(x), squares); });
  const float limit = kOutlierRatio * __builtin_sqrtf(reduce(squares, plus) / count);
  taken.count = 0;
  for (int group = 0; group < count; group += kGroupSize) {
    typename S::Ints over{};
    TREADLE_UNROLL
    for (int i = 0; i < kGroupSize; i += S::kLanes) {
      const auto values = load<typename S::Floats>(x + group + i);
      over |= typename S::Floats(magnitude_bits<S>(values)) > limit;
    }
    if (reduce(over, plus) == 0) continue;
    for (int i = group; i < group + kGroupSize && taken.count < Outliers::kMost; i++) {
      if (__builtin_fabsf(x[i]) <= limit) continue;
      taken.items[taken.count++] = {i, x[i]};
      x[i] = 0;
    }
  }
}

template <class S>
void add_outliers(const Int8Block* blocks, const Outliers& taken, float* out) {
  using Floats = typename S::Floats;
  constexpr int kVectors = kPanelRows / S::kLanes;
  Floats totals[kVectors];
  TREADLE_UNROLL
  for (int v = 0; v < kVectors; v++) totals[v] = load<Floats>(out + v * S::kLanes);
  for (int i = 0; i < taken.count; i++) {
    const unsigned column = taken.items[i].column;
    const Int8Block& block = blocks[column / kGroupSize];
    TREADLE_UNROLL
    for (int v = 0; v < kVectors; v++) {
      const auto quad = load_codes<S>(block, 0, column % kGroupSize / 4, v * S::kLanes);
      const auto codes = (quad >> int(column % 4 * 8) & 255) - Int8Block::kBias;
      const Floats scales = load_factors<S>(block, 0, v * S::kLanes).scales * taken.items[i].value;
      totals[v] = S::fma(__builtin_convertvector(codes, Floats), scales, totals[v]);
    }
  }
  TREADLE_UNROLL
  for (int v = 0; v < kVectors; v++) store(out + v * S::kLanes, totals[v]);
}

}  // namespace
}  // namespace treadle
