// Floating-point weights. Columns are added in order, so every tile shape gives the same bits.
#pragma once

#include "kernels/math.h"
#include "kernels/panel_walk.h"

namespace treadle {
namespace {

// Column 2 * pair + odd of a block, in float32.
template <class S, class Block>
TREADLE_INLINE typename S::Floats load_column(const Block& block, int pair, int odd, int row) {
  using Floats = typename S::Floats;
  using Halves = typename S::Halves;
  if constexpr (std::is_same_v<Block, Fp32Block>) {
    return load<Floats>(block.values[2 * pair + odd][row]);
  } else if constexpr (std::is_same_v<Block, Fp16Block>) {
    return S::load_float16(block.values[2 * pair + odd][row]);
  } else if constexpr (std::is_same_v<Block, Bf16Block>) {
    const auto both = load<typename S::Words>(block.values[pair][row]);
    return Floats(odd ? both & 0xffff0000 : both << 16);
  } else {
    const auto both = load<Halves>(block.values[pair][row]);
    Halves halves = odd ? both : both << 8;
    if constexpr (Block::kExponentBits == 4) {
      halves = Halves(Vector<int16_t, S::kLanes>(halves) >> 1) & 0xbf80;
    } else if (odd) {
      halves &= 0xff00;
    }
    return S::load_float16(&halves);
  }
}

// How a dense tile multiplies: the activations' form, and one step along a block's columns.
template <class S>
struct FloatProducts {
  using Floats = typename S::Floats;
  struct Group {
    float values[kGroupSize];
  };

  static TREADLE_INLINE void convert(const float* x, Group* out) {
    __builtin_memcpy(out, x, sizeof(Group));
  }

  template <int Tokens, int Vectors, class Block>
  static TREADLE_INLINE void add_pair(Floats (&sums)[Tokens][Vectors], const Block& block, int pair,
                                      int row, const Group* x) {
    TREADLE_UNROLL
    for (int odd = 0; odd < 2; odd++) {
      add_outer_product<S>(
          sums, [&](int t) TREADLE_LAMBDA { return x[t].values[2 * pair + odd]; },
          [&](int v)
              TREADLE_LAMBDA { return load_column<S>(block, pair, odd, row + v * S::kLanes); });
    }
  }
};

template <class S, class Products>
struct DenseTile {
  static constexpr int kTokens = S::kFloatRows;

  template <class Block>
  static void run(const Block* blocks, int groups, const typename Products::Group* x, int tokens,
                  float* out, Prefetcher& prefetcher) {
    using Floats = typename S::Floats;
    with_constant<kTokens>(tokens, [&]<int Tokens>() TREADLE_LAMBDA {
      constexpr int kVectors = tile_vectors<S>(Tokens, S::kFloatSums);
      for (int row = 0; row < kPanelRows; row += kVectors * S::kLanes) {
        Floats sums[Tokens][kVectors];
        for_tile<Tokens, kVectors>([&](int t, int v) TREADLE_LAMBDA {
          sums[t][v] = load<Floats>(out + t * kPanelRows + row + v * S::kLanes);
        });
        for (int g = 0; g < groups; g++) {
          prefetcher.step();
          _Pragma("GCC unroll 1") for (int pair = 0; pair < kGroupSize / 2; pair++) {
            Products::add_pair(sums, blocks[g], pair, row, x + g * kTokens);
          }
        }
        for_tile<Tokens, kVectors>([&](int t, int v) TREADLE_LAMBDA {
          store(out + t * kPanelRows + row + v * S::kLanes, sums[t][v]);
        });
      }
    });
  }
};

template <class Products, int TileTokens>
void convert_activations(const float* x, int groups, void* tile, int token) {
  for (int g = 0; g < groups; g++) {
    Products::convert(x + g * kGroupSize,
                      static_cast<typename Products::Group*>(tile) + g * TileTokens + token);
  }
}

template <class Block, class Group, class Tile>
void multiply_dense(const Panel& panel, const void* prepared, int tokens, float* out) {
  __builtin_memset(out, 0, tokens * kPanelRows * sizeof(float));
  for_each_chunk<12288 / sizeof(Block), Block>(
      panel, (tokens + Tile::kTokens - 1) / Tile::kTokens,
      [&](const Block* blocks, int first, int count, Prefetcher& prefetcher) TREADLE_LAMBDA {
        const auto* x = static_cast<const Group*>(prepared) + first * Tile::kTokens;
        for_each_token_tile<Tile>(blocks, count, x, panel.blocks, tokens, out, prefetcher);
      });
}

template <class S, class Block, class Products = FloatProducts<S>>
constexpr MatmulKernel dense_matmul() {
  using Group = typename Products::Group;
  return {S::kFloatRows, sizeof(Group), convert_activations<Products, S::kFloatRows>,
          multiply_dense<Block, Group, DenseTile<S, Products>>};
}

}  // namespace
}  // namespace treadle
