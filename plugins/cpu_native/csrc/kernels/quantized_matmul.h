// 4- and 8-bit weights times 8-bit activations. A group's sum is an exact integer and groups are
// added in order, so every tile shape gives the same bits.
#pragma once

#include "kernels/math.h"
#include "kernels/panel_walk.h"

namespace treadle {
namespace {

struct QuantizedGroup {
  int8_t codes[kGroupSize];
  float scale;
  int32_t start;
};

// 4-bit codes spread to a byte each, for when many tokens will use them.
struct alignas(kCacheLine) UnpackedBlock {
  static constexpr int kBias = Int4Block::kBias;
  uint8_t codes[kQuads][kPanelRows][4];
  float scales[kPanelRows];
};

template <class S, int Bias, int TileTokens>
void quantize_activations(const float* x, int groups, void* prepared) {
  using Floats = typename S::Floats;
  using Ints = typename S::Ints;
  constexpr int kVectors = kGroupSize / S::kLanes;
  auto* out = static_cast<QuantizedGroup*>(prepared);
  for (int g = 0; g < groups; g++, x += kGroupSize, out += TileTokens) {
    Floats values[kVectors];
    Ints largest{};
    TREADLE_UNROLL
    for (int v = 0; v < kVectors; v++) {
      values[v] = load<Floats>(x + v * S::kLanes);
      largest = greater(largest, magnitude_bits<S>(values[v]));
      if constexpr (S::kPairsSaturate && Bias == Int8Block::kBias) {
        // With neighbours that sum to at most 128, no pair of products passes 255 * 128. That
        // costs a fraction of a bit, and saves the sign trick's multiply in the inner loop.
        const auto neighbours = Floats(Vector<uint64_t, S::kLanes / 2>(values[v]) >> 32);
        largest = greater(largest, magnitude_bits<S>(values[v] + neighbours));
      }
    }
    const float bound = __builtin_bit_cast(float, reduce(largest, greater));
    const float factor = int8_factor(bound);
    Ints codes[kVectors];
    typename S::Words sum{};  // unsigned, since NaN's codes are arbitrary and may overflow
    TREADLE_UNROLL
    for (int v = 0; v < kVectors; v++) {
      codes[v] = round_to_ints<S>(values[v] * factor);
      sum += typename S::Words(codes[v]);
    }
    S::store_bytes(out->codes, codes);
    out->scale = bound * (1.f / 127);
    out->start = S::template start<Bias>(int16_t(reduce(sum, plus)));
  }
}

template <class S, class Block>
TREADLE_INLINE typename S::Ints load_codes(const Block& block, int quad, int row) {
  using Ints = typename S::Ints;
  if constexpr (std::is_same_v<Block, Int4Block>) {
    const auto both = load<typename S::Words>(block.codes[quad / 2][row]);
    return Ints((quad % 2 ? both >> 4 : both) & 0x0f0f0f0f);
  } else {
    return load<Ints>(block.codes[quad][row]);
  }
}

template <class S, class Block>
TREADLE_INLINE typename S::Floats load_scales(const Block& block, int row) {
  if constexpr (std::is_same_v<Block, UnpackedBlock>) {
    return load<typename S::Floats>(block.scales + row);
  } else {
    return S::load_float16(block.scales + row);
  }
}

template <class S>
TREADLE_INLINE typename S::Floats add_group(typename S::Floats total, typename S::Ints sums,
                                            typename S::Floats row_scales, float token_scale) {
  return S::fma(__builtin_convertvector(sums, typename S::Floats), row_scales * token_scale, total);
}

// `Stride` is the number of tokens in a prepared tile.
template <class S, int Stride = S::kIntTokens>
struct QuantizedTile {
  static constexpr int kTokens = Stride;

  template <class Block>
  static void run(const Block* blocks, int groups, const QuantizedGroup* x, int tokens, float* out,
                  Prefetcher& prefetcher) {
    constexpr int kMost =
        std::is_same_v<Block, Int4Block> ? S::kIntTokens : lesser(S::kIntTokens, S::kByteTokens);
    for (int t = 0; t < tokens; t += kMost) {
      with_constant<kMost>(tokens - t, [&]<int Tokens>() TREADLE_LAMBDA {
        constexpr int kVectors = tile_vectors<S>(Tokens, S::kIntSums);
        for (int row = 0; row < kPanelRows; row += kVectors * S::kLanes) {
          run_rows<Tokens, kVectors>(blocks, groups, row, x + t, out + t * kPanelRows + row,
                                     prefetcher);
        }
      });
    }
  }

  template <int Tokens, int Vectors, class Block>
  static TREADLE_INLINE void run_rows(const Block* block, int groups, int row,
                                      const QuantizedGroup* x, float* out, Prefetcher& shared) {
    using Floats = typename S::Floats;
    using Ints = typename S::Ints;
    Prefetcher prefetcher = shared;
    for (const Block* end = block + groups; block < end; block++, x += Stride) {
      prefetcher.step();
      Ints sums[Tokens][Vectors];
      for_tile<Tokens, Vectors>([&](int t, int v)
                                    TREADLE_LAMBDA { sums[t][v] = S::splat_word(&x[t].start); });
      TREADLE_UNROLL
      for (int quad = 0; quad < kQuads; quad++) {
        for_outer_product<Tokens, Vectors>(
            [&](int t) TREADLE_LAMBDA { return S::splat_word(x[t].codes + 4 * quad); },
            [&](int v) TREADLE_LAMBDA {
              const Ints codes = load_codes<S>(*block, quad, row + v * S::kLanes);
              return Tokens > 1 ? S::in_register(codes) : codes;
            },
            [&](int t, int v, Ints activations, Ints codes) TREADLE_LAMBDA {
              sums[t][v] = S::template dot<Block::kBias>(sums[t][v], codes, activations);
            });
      }
      Floats scales[Vectors];
      TREADLE_UNROLL
      for (int v = 0; v < Vectors; v++) scales[v] = load_scales<S>(*block, row + v * S::kLanes);
      for_tile<Tokens, Vectors>([&](int t, int v) TREADLE_LAMBDA {
        auto* total = reinterpret_cast<Floats*>(out + t * kPanelRows) + v;
        *total = add_group<S>(*total, S::template finish<Block::kBias>(sums[t][v]), scales[v],
                              x[t].scale);
      });
    }
    shared = prefetcher;
  }
};

template <class S>
TREADLE_INLINE void unpack(const Int4Block* blocks, int count, UnpackedBlock* out) {
  for (int g = 0; g < count; g++) {
    for_tile<kQuads, kPanelRows / S::kLanes>([&](int quad, int v) TREADLE_LAMBDA {
      store(out[g].codes[quad][v * S::kLanes], load_codes<S>(blocks[g], quad, v * S::kLanes));
    });
    for (int row = 0; row < kPanelRows; row += S::kLanes) {
      store(out[g].scales + row, load_scales<S>(blocks[g], row));
    }
  }
}

// From `UnpackFrom` tokens on, 4-bit codes are unpacked once instead of in every tile.
template <class S, class Block, class Tile, int UnpackFrom>
void multiply_quantized(const void* panel, int groups, const void* prepared, int tokens,
                        float* out) {
  constexpr int kChunk = 16;
  const int passes = (tokens * (kPanelRows / S::kLanes) + S::kIntSums - 1) / S::kIntSums;
  __builtin_memset(out, 0, tokens * kPanelRows * sizeof(float));
  for_each_chunk<kChunk>(
      static_cast<const Block*>(panel), groups, passes,
      [&](const Block* blocks, int first, int count, Prefetcher& prefetcher) TREADLE_LAMBDA {
        const auto* x = static_cast<const QuantizedGroup*>(prepared) + first * Tile::kTokens;
        if constexpr (std::is_same_v<Block, Int4Block>) {
          if (tokens >= UnpackFrom) {
            UnpackedBlock unpacked[kChunk];
            unpack<S>(blocks, count, unpacked);
            return for_each_token_tile<Tile>(unpacked, count, x, groups, tokens, out, prefetcher);
          }
        }
        for_each_token_tile<Tile>(blocks, count, x, groups, tokens, out, prefetcher);
      });
}

template <class S, class Block>
constexpr MatmulKernel quantized_matmul() {
  return {S::kIntTokens, sizeof(QuantizedGroup),
          quantize_activations<S, Block::kBias, S::kIntTokens>,
          multiply_quantized<S, Block, QuantizedTile<S>, 2 * S::kIntTokens + 1>};
}

}  // namespace
}  // namespace treadle
