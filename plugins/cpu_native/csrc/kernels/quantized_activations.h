// Activations rounded to int8, with a scale for each 32 of a token.
#pragma once

#include "kernels/math.h"

namespace treadle {
namespace {

template <int Columns, bool HasSum>
struct QuantizedGroup {
  int8_t codes[Columns];
  float scale;
  int32_t start;
};

template <int Columns>
struct QuantizedGroup<Columns, true> : QuantizedGroup<Columns, false> {
  float sum;  // of the rounded values, which the weights' offsets multiply
};

// What meets one group of a block.
template <class Block>
using GroupFor = QuantizedGroup<Block::kGroupColumns, Block::kHasOffsets>;

template <class S, class Block>
TREADLE_INLINE void summarize(const typename S::Ints* codes, float scale, GroupFor<Block>& out) {
  typename S::Words sums{};  // unsigned, since NaN's codes are arbitrary and may overflow
  TREADLE_UNROLL
  for (int v = 0; v < Block::kGroupColumns / S::kLanes; v++) sums += typename S::Words(codes[v]);
  auto by_place = reduce_to_four(sums, plus);
  by_place += decltype(by_place){by_place[1], by_place[0], by_place[3], by_place[2]};
  const int16_t low = by_place[0], high = by_place[2];
  out.scale = scale;
  out.start = S::template start<Block::kWide>(-Block::kBias * low, -Block::kBias * high);
  if constexpr (Block::kHasOffsets) out.sum = scale * (low + high);
}

template <class S, class Block, int TileTokens>
void quantize_activations(const float* x, int groups, void* tile, int token) {
  using Floats = typename S::Floats;
  constexpr int kVectors = kGroupSize / S::kLanes, kParts = kGroupSize / Block::kGroupColumns;
  auto* out = static_cast<GroupFor<Block>*>(tile) + token;
  for (int g = 0; g < groups; g++, x += kGroupSize) {
    Floats values[kVectors];
    typename S::Ints largest{};
    TREADLE_UNROLL
    for (int v = 0; v < kVectors; v++) {
      values[v] = load<Floats>(x + v * S::kLanes);
      largest = greater(largest, int8_bounds<S, (S::kPairsSaturate && Block::kWide)>(values[v]));
    }
    const float bound = __builtin_bit_cast(float, reduce(largest, greater));
    const float factor = int8_factor(bound);
    typename S::Ints codes[kVectors];
    TREADLE_UNROLL
    for (int v = 0; v < kVectors; v++) codes[v] = round_to_ints<S>(values[v] * factor);
    int8_t bytes[kGroupSize];
    S::store_bytes(kParts == 1 ? out->codes : bytes, codes);
    TREADLE_UNROLL
    for (int part = 0; part < kParts; part++, out += TileTokens) {
      if (kParts > 1)
        __builtin_memcpy(out->codes, bytes + part * sizeof out->codes, sizeof out->codes);
      summarize<S, Block>(codes + part * kVectors / kParts, bound * (1.f / 127), *out);
    }
  }
}

}  // namespace
}  // namespace treadle
