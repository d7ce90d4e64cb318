// The order in which every matmul walks a panel: a chunk small enough for the first-level cache
// meets all the tokens, while the next chunk is fetched from memory.
#pragma once

#include "kernels/simd.h"

namespace treadle {
namespace {

// Most cores draw more from memory as two sequential streams than as one. This maps a window's
// lines, in order, onto the two halves of the next window, in turn.
TREADLE_INLINE uintptr_t in_two_streams(uintptr_t address) {
  constexpr uintptr_t kWindow = 32 << 10;
  const uintptr_t line = address % kWindow / kCacheLine;
  return (address / kWindow + 1) * kWindow + line % 2 * (kWindow / 2) + line / 2 * kCacheLine;
}

// Asks for a run of memory a few lines at a time, so that the requests overlap the arithmetic.
struct Prefetcher {
  uintptr_t next, end;
  int bytes_per_step;
  Streaming streaming;
  const ResultRows* results = nullptr;  // in a panel's last chunk

  TREADLE_INLINE void fetch_results(int first, int tokens) const {
    for (int i = 0; results && i < 2; i++) {
      for (int t = first; results->firsts[i] && t < first + tokens; t++) {
        const float* row = results->firsts[i] + t * results->strides[i];
        __builtin_prefetch(row, 1, 2), __builtin_prefetch(row + kPanelRows / 2, 1, 2);
      }
    }
  }

  TREADLE_INLINE void step() {
    const uintptr_t stop = lesser(next + bytes_per_step, end);
    if (streaming == Streaming::kHardware) {
      // It follows only loads that rise, which a tile's own need not.
      for (; next < stop; next += kCacheLine) *reinterpret_cast<const volatile char*>(next);
    } else if (streaming == Streaming::kTwoStreams) {
      for (; next < stop; next += kCacheLine) {
        __builtin_prefetch(reinterpret_cast<char*>(in_two_streams(next)), 0, 2);
      }
    }
    for (; next < stop; next += kCacheLine) __builtin_prefetch(reinterpret_cast<char*>(next), 0, 3);
  }
};

constexpr int kWholePanel = __INT_MAX__;  // as the size of a chunk

// Calls body(blocks, first_block, count, prefetcher) for each chunk. The body makes about `passes`
// passes over the chunk, and steps the prefetcher once for each group of each pass.
template <int ChunkBlocks, class Block, class Body>
TREADLE_INLINE void for_each_chunk(const Panel& panel, int passes, Body body) {
  const auto* blocks = static_cast<const Block*>(panel.data);
  constexpr int kLines = sizeof(Block) / kCacheLine;
  const int steps = passes * Block::kGroups;
  // With a single pass, memory is the limit.
  Streaming streaming = passes == 1 ? panel.tuning.streaming : Streaming::kOneStream;
  // A block of several groups is not read in order, and the hardware loses track of it.
  if (streaming == Streaming::kHardware && Block::kGroups > 1) streaming = Streaming::kTwoStreams;
  const size_t distance = passes > 1                           ? ChunkBlocks * sizeof(Block)
                          : streaming == Streaming::kOneStream ? 4 << 10
                                                               : 0;
  for (int first = 0; first < panel.blocks; first += ChunkBlocks) {
    const int count = lesser(ChunkBlocks, panel.blocks - first);
    // Panels lie end to end, so past this one is the one that this thread is likely to take next.
    const uintptr_t ahead = uintptr_t(blocks + first) + distance;
    Prefetcher prefetcher{ahead, ahead + count * sizeof(Block),
                          (kLines + steps - 1) / steps * kCacheLine, streaming};
    if (first + count == panel.blocks) prefetcher.results = panel.results;
    body(blocks + first, first, count, prefetcher);
  }
}

// Runs Tile::run(blocks, count, activations, tokens, out, prefetcher) for each tile of tokens.
template <class Tile, class Block, class Group>
TREADLE_INLINE void for_each_token_tile(const Block* blocks, int count, const Group* activations,
                                        int groups, int tokens, float* out,
                                        Prefetcher& prefetcher) {
  for (int token = 0; token < tokens; token += Tile::kTokens) {
    const int size = lesser(Tile::kTokens, tokens - token);
    prefetcher.fetch_results(token, size);
    Tile::run(blocks, count, activations + size_t(token) * groups, size, out + token * kPanelRows,
              prefetcher);
  }
}

}  // namespace
}  // namespace treadle
