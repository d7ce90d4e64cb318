// Rotated weights times 8-bit activations. A whole row is one exact integer sum, so every tile
// shape gives the same bits, and the inner loop holds nothing but dot products.
#pragma once

#include "kernels/integer_blocks.h"
#include "kernels/panel_walk.h"
#include "kernels/rotated_activations.h"

namespace treadle {
namespace {

using RotatedBytes = RotatedBlock<8>;

// Codes are multiplied as bytes with a bias of 128, which NEON counts on. So six bits are shifted.
template <class Block>
constexpr int kCodeShift = Block::kBits == 6 ? 2 : 0;

template <class S, class Block>
TREADLE_INLINE typename S::Ints load_code_bytes(const Block& block, int group, int quad, int row) {
  const auto codes = typename S::Words(load_codes<S>(block, group, quad, row));
  return typename S::Ints(codes << kCodeShift<Block>);
}

template <class S, class Block>
TREADLE_INLINE void unpack_rotated(const Block& block, RotatedBytes& out) {
  for (int group = 0; group < Block::kGroups; group++) {
    TREADLE_UNROLL
    for (int row = 0; row < kPanelRows; row += S::kLanes) {
      typename S::Ints codes[Block::kQuads];
      TREADLE_UNROLL
      for (int q = 0; q < Block::kQuads; q++) codes[q] = load_code_bytes<S>(block, group, q, row);
      TREADLE_UNROLL
      for (int q = 0; q < Block::kQuads; q++) store(out.codes[group][q][row], codes[q]);
    }
  }
}

// `Stride` is the number of tokens in a prepared tile. Until the end, `out` holds integer sums.
template <class S, int Stride = S::kIntTokens>
struct RotatedTile {
  static constexpr int kTokens = Stride;

  template <class Block>
  static __attribute__((noinline)) void run(const Block* blocks, int count, const RotatedLine* x,
                                            int tokens, float* out, Prefetcher& prefetcher) {
    with_constant<S::kIntTokens>(tokens, [&]<int Tokens>() TREADLE_LAMBDA {
      constexpr int kVectors = tile_vectors<S>(Tokens, S::kIntSums);
      for (int row = 0; row < kPanelRows; row += kVectors * S::kLanes) {
        run_rows<Tokens, kVectors>(blocks, count, row, x, out + row, prefetcher);
      }
    });
  }

  template <int Tokens, int Vectors, class Block>
  static TREADLE_INLINE void run_rows(const Block* blocks, int count, int row, const RotatedLine* x,
                                      float* out, Prefetcher& prefetcher) {
    using Ints = typename S::Ints;
    Prefetcher local = prefetcher;
    Ints sums[Tokens][Vectors];
    for_tile<Tokens, Vectors>([&](int t, int v) TREADLE_LAMBDA {
      sums[t][v] = load<Ints>(out + t * kPanelRows + v * S::kLanes);
    });
    _Pragma("GCC unroll 1") for (unsigned at = 0; at < unsigned(count) * Block::kGroups; at++) {
      const unsigned index = at / Block::kGroups, group = at % Block::kGroups;
      const auto* codes =
          reinterpret_cast<const int8_t*>(x + index * Stride) + group * Block::kGroupColumns;
      local.step();
      TREADLE_UNROLL
      for (int quad = 0; quad < Block::kQuads; quad++) {
        for_outer_product<Tokens, Vectors>(
            [&](int t) TREADLE_LAMBDA { return S::splat_word(codes + t * sizeof *x + 4 * quad); },
            [&](int v) TREADLE_LAMBDA {
              const Ints bytes =
                  load_code_bytes<S>(blocks[index], group, quad, row + v * S::kLanes);
              return Tokens > 1 ? S::in_register(bytes) : bytes;
            },
            [&](int t, int v, Ints activations, Ints bytes) TREADLE_LAMBDA {
              sums[t][v] = S::template dot<true>(sums[t][v], bytes, activations);
            });
      }
    }
    for_tile<Tokens, Vectors>([&](int t, int v) TREADLE_LAMBDA {
      store(out + t * kPanelRows + v * S::kLanes, sums[t][v]);
    });
    prefetcher = local;
  }
};

// From a panel's integer sums to floats, in place. The rows' scales are the caller's to apply.
template <class S, class Block, int TileTokens>
void scale_sums(const Panel& panel, const void* prepared, int tokens, float* out) {
  const auto* x = static_cast<const RotatedLine*>(prepared);
  for (int t = 0; t < tokens; t++) {
    const int within = t % TileTokens;
    const auto [scale, start] = x[size_t(t - within) * (panel.blocks + 1) + within].summary;
    TREADLE_UNROLL
    for (int v = 0; v < kPanelRows / S::kLanes; v++, out += S::kLanes) {
      const auto sums = typename S::Ints(load<typename S::Words>(out) + uint32_t(start));
      store(out, __builtin_convertvector(sums, typename S::Floats) *
                     (scale * (1.f / (1 << kCodeShift<Block>))));
    }
  }
}

// A rotated block is read in order, so for prefetching each of its groups counts as a block.
template <class Block>
struct GroupOf {
  static constexpr int kGroups = 1;
  char bytes[sizeof(Block) / Block::kGroups];
};

// Where several tiles of tokens meet them, short codes are unpacked once.
template <class S, class Block, class Tile>
void sum_blocks(const Panel& panel, int first_block, int block_count, const void* prepared,
                int tokens, float* out) {
  constexpr int kChunk = 512 / Block::kColumns;
  const auto* blocks = static_cast<const Block*>(panel.data) + first_block;
  Panel groups = panel;
  groups.data = blocks, groups.blocks = block_count * Block::kGroups;
  const auto* lines = static_cast<const RotatedLine*>(prepared) + first_block * Tile::kTokens;
  const int passes = (tokens * (kPanelRows / S::kLanes) + S::kIntSums - 1) / S::kIntSums;
  __builtin_memset(out, 0, tokens * kPanelRows * sizeof(float));
  for_each_chunk<kChunk * Block::kGroups, GroupOf<Block>>(
      groups, passes,
      [&](const auto*, int first, int count, Prefetcher& prefetcher) TREADLE_LAMBDA {
        first /= Block::kGroups, count /= Block::kGroups;
        const Block* chunk = blocks + first;
        const RotatedLine* x = lines + (1 + first) * Tile::kTokens;
        if constexpr (Block::kBits < 8) {
          const bool is_free = Block::kBits == 4 && S::kLanes == 16 && panel.tuning.packed_rotated;
          if (tokens > 2 * S::kIntTokens && !is_free) {
            alignas(kCacheLine) RotatedBytes unpacked[kChunk];
            for (int b = 0; b < count; b++) unpack_rotated<S>(chunk[b], unpacked[b]);
            return for_each_token_tile<Tile>(unpacked, count, x, panel.blocks + 1, tokens, out,
                                             prefetcher);
          }
        }
        for_each_token_tile<Tile>(chunk, count, x, panel.blocks + 1, tokens, out, prefetcher);
      });
}

template <class S, class Block, class Tile>
void multiply_rotated(const Panel& panel, const void* prepared, int tokens, float* out) {
  sum_blocks<S, Block, Tile>(panel, 0, panel.blocks, prepared, tokens, out);
  scale_sums<S, Block, Tile::kTokens>(panel, prepared, tokens, out);
}

template <class S, class Block, class Tile = RotatedTile<S>>
constexpr MatmulKernel rotated_matmul() {
  return {Tile::kTokens,
          kGroupSize,
          nullptr,
          multiply_rotated<S, Block, Tile>,
          rotate_activations<S, Tile::kTokens>,
          sum_blocks<S, Block, Tile>,
          scale_sums<S, Block, Tile::kTokens>};
}

}  // namespace
}  // namespace treadle
