// Integer weights times 8-bit activations. A group's sum is an exact integer and groups are added
// in order, so every tile shape gives the same bits.
#pragma once

#include "kernels/integer_blocks.h"
#include "kernels/quantized_activations.h"

namespace treadle {
namespace {

// The most tokens that read packed codes in place. Only sym_int4 has tiles of every size, since
// each takes long to compile.
constexpr int kPackedTokens = 2;

template <class S, class Group>
TREADLE_INLINE typename S::Floats add_group(typename S::Floats total, typename S::Ints sums,
                                            const RowFactors<S>& rows, const Group& x) {
  total = S::fma(__builtin_convertvector(sums, typename S::Floats), rows.scales * x.scale, total);
  if constexpr (requires { x.sum; }) total = S::fma(rows.offsets, S::splat(x.sum), total);
  return total;
}

// `Stride` is the number of tokens in a prepared tile.
template <class S, int Stride = S::kIntTokens>
struct QuantizedTile {
  static constexpr int kTokens = Stride;

  template <class Block>
  static __attribute__((noinline)) void run(const Block* blocks, int count,
                                            const GroupFor<Block>* x, int tokens, float* out,
                                            Prefetcher& prefetcher) {
    constexpr int kMost = std::is_same_v<Block, Int4Block> ? S::kIntTokens
                          : Block::kBits == 8              ? lesser(S::kIntTokens, S::kByteTokens)
                                                           : kPackedTokens;
    for (int t = 0; t < tokens; t += kMost) {
      with_constant<kMost>(tokens - t, [&]<int Tokens>() TREADLE_LAMBDA {
        constexpr int kVectors = tile_vectors<S>(Tokens, S::kIntSums);
        for (int row = 0; row < kPanelRows; row += kVectors * S::kLanes) {
          Prefetcher local = prefetcher;
          const auto* activations = x + t;
          for (const Block* block = blocks; block < blocks + count; block++) {
            _Pragma("GCC unroll 1") for (int g = 0; g < Block::kGroups;
                                         g++, activations += Stride) {
              local.step();
              run_group<Tokens, kVectors>(*block, g, row, activations, out + t * kPanelRows + row);
            }
          }
          prefetcher = local;
        }
      });
    }
  }

  template <int Tokens, int Vectors, class Block>
  static TREADLE_INLINE void run_group(const Block& block, int group, int row,
                                       const GroupFor<Block>* x, float* out) {
    using Ints = typename S::Ints;
    Ints sums[Tokens][Vectors];
    for_tile<Tokens, Vectors>([&](int t, int v)
                                  TREADLE_LAMBDA { sums[t][v] = S::splat_word(&x[t].start); });
    TREADLE_UNROLL
    for (int quad = 0; quad < Block::kQuads; quad++) {
      for_outer_product<Tokens, Vectors>(
          [&](int t) TREADLE_LAMBDA { return S::splat_word(x[t].codes + 4 * quad); },
          [&](int v) TREADLE_LAMBDA {
            const Ints codes = load_codes<S>(block, group, quad, row + v * S::kLanes);
            return Tokens > 1 ? S::in_register(codes) : codes;
          },
          [&](int t, int v, Ints activations, Ints codes) TREADLE_LAMBDA {
            sums[t][v] = S::template dot<Block::kWide>(sums[t][v], codes, activations);
          });
    }
    RowFactors<S> factors[Vectors];
    TREADLE_UNROLL
    for (int v = 0; v < Vectors; v++)
      factors[v] = load_factors<S>(block, group, row + v * S::kLanes);
    for_tile<Tokens, Vectors>([&](int t, int v) TREADLE_LAMBDA {
      auto* total = reinterpret_cast<typename S::Floats*>(out + t * kPanelRows) + v;
      *total = add_group<S>(*total, S::template finish<Block::kWide>(sums[t][v]), factors[v], x[t]);
    });
  }
};

// For more than a few tokens, or for sym_int4 more than `Int4Tokens`, short codes are unpacked once
// instead of in every tile.
template <class S, class Stored, class Tile, int Int4Tokens>
void multiply_quantized(const Panel& panel, const void* prepared, int tokens, float* out) {
  using Block = Expanded<Stored>;
  constexpr int kChunk = 512 / Block::kColumns;
  const int passes = (tokens * (kPanelRows / S::kLanes) + S::kIntSums - 1) / S::kIntSums;
  const int groups = panel.blocks * Block::kGroups;
  __builtin_memset(out, 0, tokens * kPanelRows * sizeof(float));
  if constexpr (!HasPatterns<Stored>) {
    // One token reads no weight twice, so chunks would only add calls.
    if (tokens == 1 && passes == 1) {
      return for_each_chunk<kWholePanel, Block>(
          panel, 1, [&](const Block* blocks, int, int count, Prefetcher& ahead) TREADLE_LAMBDA {
            Tile::run(blocks, count, static_cast<const GroupFor<Block>*>(prepared), 1, out, ahead);
          });
    }
  }
  for_each_expanded_chunk<S, kChunk, Stored>(
      panel, passes,
      [&](const Block* chunk, int first, int count, Prefetcher& prefetcher) TREADLE_LAMBDA {
        const auto* x =
            static_cast<const GroupFor<Block>*>(prepared) + first * Block::kGroups * Tile::kTokens;
        if constexpr (Block::kBits < 8) {
          const int int4_tokens = greater(Int4Tokens, panel.tuning.packed_tokens);
          if (tokens > (std::is_same_v<Block, Int4Block> ? int4_tokens : kPackedTokens)) {
            alignas(kCacheLine) Unpacked<Block> unpacked[kChunk * Block::kGroups];
            count *= Block::kGroups;
            for (int g = 0; g < count; g++) {
              unpack<S>(chunk[g / Block::kGroups], g % Block::kGroups, unpacked[g]);
            }
            return for_each_token_tile<Tile>(unpacked, count, x, groups, tokens, out, prefetcher);
          }
        }
        for_each_token_tile<Tile>(chunk, count, x, groups, tokens, out, prefetcher);
      });
}

template <class S, class Block, class Tile = QuantizedTile<S>, int Int4Tokens = 2 * S::kIntTokens>
constexpr MatmulKernel quantized_matmul() {
  return {Tile::kTokens, sizeof(GroupFor<Block>) * kGroupSize / Block::kGroupColumns,
          quantize_activations<S, Expanded<Block>, Tile::kTokens>,
          multiply_quantized<S, Block, Tile, Int4Tokens>};
}

}  // namespace
}  // namespace treadle
